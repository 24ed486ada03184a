"""A benchmark's table: printed as its rows arrive, and written into the docs."""

import re
import statistics
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

PAGE = "benchmarks.md"


def spread(values: Sequence[float], digits: int) -> str:
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{deviation}"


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
    """The page with `lines` under the comment that holds `name`. A row stays unless a new one has its first cell."""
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
