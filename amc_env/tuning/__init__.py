"""Gradient steps: the one training loop, and fine-tuning by distillation."""
