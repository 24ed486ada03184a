"""What each command does once its flags are read. The commands themselves import no PyTorch, so `--help` is quick."""
