"""Utilities that know nothing about pruning: devices, model copies, files, progress output."""
