"""The ways to store a frozen weight, a file for each.

A `Codec`, in `codec.py`, is how a run holds a weight. A `CheckpointFormat`, in `checkpoints/`, is how a
published model's files hold it. `registry.py` finds both.
"""
