"""Formatting numbers and tables for the terminal."""

from collections.abc import Sequence


def short_count(count: float) -> str:
    """For example, 125485696 becomes 125.49M."""
    for suffix, unit in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= unit:
            return f"{count / unit:.2f}{suffix}"
    return f"{count:.0f}"


def table(rows: Sequence[Sequence[str]], alignment: str) -> str:
    """Text in aligned columns. `alignment` has a "<" (left) or a ">" (right) for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, alignment, widths, strict=True)).rstrip()
        for row in rows
    )


def format_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape)) or "1"
