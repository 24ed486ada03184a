"""Pruning some submodules of a network, on the inputs that they get inside it."""
