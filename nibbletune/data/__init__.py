"""From the user's files to packed token batches: read, detect the shape, render, tokenize, split, pack."""
