class LoadError(ValueError):
    """A network, checkpoint or data set cannot be used. The message is one line: cause, then remedy."""
