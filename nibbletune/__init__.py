"""The mechanics behind finetune.py, export_hf_checkpoint.py and generate.py. Every module here is internal."""

__version__ = "0.1.0"
