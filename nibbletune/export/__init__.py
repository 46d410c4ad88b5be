"""Merging an adapter into its base, checking the result, and writing it as safetensors and GGUF."""
