"""Readers of published quantized checkpoints, a file for each. `checkpoint_format.py` says what one provides."""
