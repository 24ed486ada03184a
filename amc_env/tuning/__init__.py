"""Training by gradient descent: the shared training loop, and fine-tuning by distillation."""
