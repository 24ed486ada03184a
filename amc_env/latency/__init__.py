"""Latency: measuring it, remembering it, and predicting it from the widths."""
