"""Turning `--model` and `--weights` into a trained network."""
