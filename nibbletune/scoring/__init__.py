"""Metrics of generated answers: the built-in ones, and users' functions. They work on text, and need no model."""
