"""Each command's work. It is kept apart from the command's flags, so that `--help` does not import PyTorch."""
