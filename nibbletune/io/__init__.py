"""Errors, the console and its progress bars, the standard streams, and files that appear whole. No torch."""
