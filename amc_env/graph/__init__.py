"""Traces a network with `torch.export`, and finds its groups of channels and its blocks."""
