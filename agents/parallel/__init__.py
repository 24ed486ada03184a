"""Scoring episodes in parallel on Ray."""
