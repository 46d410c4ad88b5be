"""A base model as it is stored: its files, config, anatomy and tokenizer, and its weights one tensor at a time."""
