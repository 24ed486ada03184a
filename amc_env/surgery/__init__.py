"""Applies a plan to a network, so that its tensors become physically smaller."""
