"""Setting up a run, its objective, the memory plan, the loop and its checkpoints."""
