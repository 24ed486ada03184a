"""Pruning without a search: `prune` and `shrink`."""
