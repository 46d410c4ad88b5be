"""The training loop and what surrounds it: ranks, checkpoints, the memory plan, evaluation and reports."""
