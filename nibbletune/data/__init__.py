"""From the user's files to batches: readers, schema, chat format, truncation, cache, steps, packing."""
