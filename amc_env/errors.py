"""Exceptions and warnings about the user's input, as opposed to bugs, and helpers for their messages."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral

MEMORY_REMEDY = "free some, or use smaller inputs (--input-size, --max-length) or fewer --calibration-samples"


class InputError(ValueError):
    """The input cannot be used. The message is one line: the cause, then the remedy."""


class MaskShapeError(InputError):
    """A mask's shape matches neither its layer's output channels nor its weight."""


class EmptyMaskError(InputError):
    """A mask removes all of a layer's channels."""


class UnbalancedMaskError(InputError):
    """A mask keeps different numbers of channels in the groups of a grouped convolution."""


class MetricError(InputError):
    """The user's metric did not return a finite number."""


class OutOfMemoryError(InputError):
    """Even the smallest batch does not fit in the device's memory."""


class TraceError(InputError):
    """`torch.export` cannot trace the network."""


class NearChanceWarning(UserWarning):
    """The unpruned network scores near chance, or often predicts classes above the highest label. Check the data."""


class NotPromisedWarning(UserWarning):
    """`--max-drop` cannot be guaranteed: the validation samples are too few, or were probably trained on."""


class NotDistilledWarning(UserWarning):
    """The distillation failed, as it does if the network cannot be differentiated. The refitted network is kept."""


class UncountedWarning(UserWarning):
    """An operator that holds weights has no formula for its MACs, so the counts and the budget leave it out."""


class SuspectDataWarning(UserWarning):
    """The data can be used, but looks as if it were misread."""


class ChangedResultWarning(UserWarning):
    """The work goes on, but with less than was asked for, such as fewer samples when memory runs out."""


class UnusedLabelsWarning(RuntimeWarning):
    """The labels do not match the network's outputs, so fine-tuning uses only the teacher."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A "did you mean" hint with the closest name in `known`, or an empty string if none is close."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""


def check_choice(what: str, name: str, known: Iterable[str]) -> None:
    choices = list(known)
    if name not in choices:
        raise InputError(f"unknown {what} {name!r}{suggest(str(name), choices)}: use {', '.join(choices)}")


def check_whole_number(what: str, value: object, minimum: int, maximum: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        span = f"{minimum} or more" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise InputError(f"{what} is {value!r}: give a whole number, {span}")


def first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's CPU allocator raises a plain RuntimeError, whose text depends on the operating system."""
    texts = "out of memory", "can't allocate memory", "not enough memory", "bad_alloc"
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or (isinstance(error, RuntimeError) and any(text in str(error) for text in texts))
