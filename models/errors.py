class LoadError(ValueError):
    """A network, checkpoint or data set cannot be used. The message is one line: cause, then remedy."""


class SkippedImageWarning(UserWarning):
    """A file that is no readable image has been left out."""
