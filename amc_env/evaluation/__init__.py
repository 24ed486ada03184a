"""Scoring pruned networks: the task, the data splits and the evaluator."""
