"""How good a model is: held-out scores, generated answers, MMLU, and the report."""
