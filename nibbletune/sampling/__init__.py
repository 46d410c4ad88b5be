"""Generation. `sampler.py` goes from token ids to token ids, and `text.py` turns those into answers.

`batching.py` has the sampler's own loop, and `padded.py` the one through transformers, for models that ours cannot run.
"""
