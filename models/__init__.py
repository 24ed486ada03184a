"""Loading networks, checkpoints and data sets for the command line. Nothing here is public."""

__all__: list[str] = []
