"""Built-in networks, checkpoints and data sets. They serve the commands; nothing here is public."""

__all__: list[str] = []
