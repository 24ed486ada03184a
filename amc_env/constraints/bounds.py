"""Parsing `--bounds` and `--exclude`."""

from collections.abc import Iterable, Mapping, Sequence

from amc_env.errors import InputError

Bounds = Mapping[str, tuple[float, float]] | Sequence[str]


def parse_bounds(bounds: Bounds) -> dict[str, tuple[float, float]]:
    """Validate {pattern: (low, high)}, or parse strings of the form 'PATTERN=LOW:HIGH' into that."""
    try:
        if not isinstance(bounds, Mapping):
            texts = (text.rpartition("=") for text in as_patterns(bounds))
            bounds = {pattern: ratios.split(":") for pattern, _, ratios in texts}  # type: ignore[misc]
        parsed = {pattern: (float(low), float(high)) for pattern, (low, high) in bounds.items()}
    except (TypeError, ValueError):
        parsed = None
    if parsed is None or not all(name and 0 <= low <= high <= 1 and high for name, (low, high) in parsed.items()):
        raise InputError(
            "cannot read the bounds: give PATTERN=LOW:HIGH with 0 <= LOW <= HIGH <= 1 and HIGH above 0, "
            "as in conv*=0.25:1"
        )
    return parsed


def as_patterns(patterns: Iterable[str]) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)
