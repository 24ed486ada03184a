"""The commands. Their flags are public; their modules are not."""

__all__: list[str] = []
