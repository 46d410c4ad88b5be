"""Quantizing a merged model with data, for the GGUF files and for compressed-tensors alike."""
