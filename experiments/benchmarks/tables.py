"""Print a benchmark's Markdown table row by row, and write it into the docs."""

import re
import statistics
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

PAGE = "benchmarks.md"


def mean_and_std(values: Sequence[float], digits: int) -> str:
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):z.{digits}f}{deviation}"


def report(name: str, header: Sequence[str], rows: Iterable[Sequence[str]], docs: Path | None) -> None:
    print()
    lines = []
    for row in chain([header, ["---"] * len(header)], rows):
        lines.append(f"| {' | '.join(row)} |")
        print(lines[-1], flush=True)
    if docs:
        page = docs / PAGE
        page.write_text(with_table(page.read_text() if page.exists() else "", name, lines))


def with_table(page: str, name: str, lines: list[str]) -> str:
    """`page` with the table `lines` merged into the one under `<!-- name -->`, or appended if there is no such marker.

    A new row replaces the old row with the same first cell, and the other old rows stay. If the header differs, the
    whole table is replaced.
    """
    marker = f"<!-- {name} -->\n"
    before, found, rest = page.partition(marker)
    if not found:
        before = page + "\n" * bool(page)
    table = re.match(r"(\|.*\n)*", rest)
    assert table is not None
    old = table[0].splitlines()
    kept = old if old[:1] == lines[:1] else []
    merged = {line.split("|")[1]: line for line in (*kept, *lines)}
    return before + marker + "\n".join(merged.values()) + "\n" + rest[table.end() :]
