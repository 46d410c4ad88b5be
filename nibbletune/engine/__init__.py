"""A loaded model at work: forward and backward passes, the optimizer, and the check of the fast path."""
