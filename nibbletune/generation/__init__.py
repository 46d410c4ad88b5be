"""Answering prompts with a run, an export or a hub model."""
