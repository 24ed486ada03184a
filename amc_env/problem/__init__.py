"""Assembling a search problem from a network, its data and a budget."""
