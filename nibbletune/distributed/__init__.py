"""The ranks of a job: how they meet, how they end together, and how they share the weights."""
