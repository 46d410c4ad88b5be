"""The hardware: which device to use, its memory, copies to and from it, and compiled functions."""
