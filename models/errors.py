class LoadError(ValueError):
    """A network, checkpoint or data set cannot be used. The message is one line: cause, then remedy."""


class SkippedImageWarning(UserWarning):
    """An image file could not be decoded, and was skipped."""


class BitDepthWarning(UserWarning):
    """16-bit images use only a small part of their range."""
