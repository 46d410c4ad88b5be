"""Showing pictures to a model: its tower makes their features, which take the place of their tokens."""
