"""Sparse weights: a layer keeps its shape, and some of its weights become zero."""
