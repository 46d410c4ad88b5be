"""Generation. `sampler.py` goes from token ids to token ids, and `text.py` turns those into answers."""
