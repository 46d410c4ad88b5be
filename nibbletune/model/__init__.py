"""A base with its LoRA adapter: building it, loading it, and the adapter's own files."""
