"""Progress messages and bars, on standard error."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

BAR = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"


@dataclass(frozen=True)
class Progress:
    quiet: bool = False

    def say(self, line: str) -> None:
        if not self.quiet:
            print(line, file=sys.stderr, flush=True)

    def bar(self, title: str, total: int, items: Iterable[Any] | None = None) -> Any:
        # Redraw rarely when not on a terminal, because a log file keeps every redraw.
        seconds = 0.1 if sys.stderr.isatty() else 10
        return tqdm(items, title, total, bar_format=BAR, mininterval=seconds, disable=self.quiet)
