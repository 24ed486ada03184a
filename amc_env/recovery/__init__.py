"""Ranking the channels, and recovering accuracy after pruning by least-squares refits."""
