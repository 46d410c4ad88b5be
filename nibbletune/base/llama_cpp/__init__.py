"""GGUF files: where they hold a model's tensors and settings, and such a file as a base."""
