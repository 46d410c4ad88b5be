"""From the user's files to batches.

Start with `loading.py`, which leads from the options to a run's data sets, and `tokenization.py`, which leads from one
row to its tokens. `steps.py` then picks each step's examples, and `packing.py` lays them out as micro-batches.
"""
