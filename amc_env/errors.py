"""What goes wrong through a user's input, as opposed to a fault of ours."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral


class InputError(ValueError):
    """The input cannot be used. The message is one line: the cause, then the remedy."""


class MaskShapeError(InputError):
    """A mask fits neither its layer's output channels nor its weight."""


class EmptyMaskError(InputError):
    """A mask leaves a layer no channel."""


class UnbalancedMaskError(InputError):
    """A mask leaves the groups of a convolution unequal."""


class MetricError(InputError):
    """The user's metric gave no finite number."""


class NearChanceWarning(UserWarning):
    """The unpruned network is no better than guessing, so a search has nothing to preserve."""


class NotPromisedWarning(UserWarning):
    """An accuracy floor cannot be promised on these images."""


class UnusedLabelsWarning(RuntimeWarning):
    """The labels do not fit the network's outputs, so a fine-tuning goes by the teacher alone."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A "did you mean" for the nearest of `known`, or nothing where none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""


def check_choice(what: str, name: str, known: Iterable[str]) -> None:
    choices = list(known)
    if name not in choices:
        raise InputError(f"unknown {what} {name!r}{suggest(str(name), choices)}: use {', '.join(choices)}")


def check_whole_number(what: str, value: object, least: int, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{what} is {value!r}: give a whole number, {span}")


def first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
