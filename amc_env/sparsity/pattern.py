"""Sparsity patterns: which weights are kept or zeroed together, in a weight flattened to outputs x fan-in."""

import re
from dataclasses import dataclass

from amc_env.errors import InputError, check_choice

POOLINGS = ("fit", "mean", "max")
BLOCK = re.compile(r"(\d{1,5})\s*[x\u00d7*]\s*(\d{1,5})")
# Also matches what a spreadsheet makes of 2:4, which it reads as a time of day.
TWO_OF_FOUR = re.compile(r"0?2:0?4(:00)?( am)?")


@dataclass(frozen=True)
class Pattern:
    """Blocks of `rows` x `columns` weights or, if `is_two_of_four`, two of every four consecutive weights in a row.

    `pooling` says how a block is scored: see `block_scores`.
    """

    rows: int = 1
    columns: int = 1
    is_two_of_four: bool = False
    pooling: str = "fit"

    @classmethod
    def parse(cls, granularity: str, pooling: str = "fit") -> "Pattern | None":
        """The pattern for a granularity such as "4x4" or "2:4", or None for "channel"."""
        check_choice("pooling", pooling, POOLINGS)
        text = str(granularity).strip().lower()
        if text == "channel":
            if pooling != "fit":
                raise InputError(
                    "pooling applies only to blocks of weights: give --granularity HxW too, "
                    "or use --criterion to rank channels"
                )
            return None
        if TWO_OF_FOUR.fullmatch(text):
            return cls(is_two_of_four=True, pooling=pooling)
        if not (match := BLOCK.fullmatch(text)) or not int(match[1]) * int(match[2]):
            raise InputError(
                f"the granularity {granularity!r} is not valid: give channel, 2:4, or a block's height and width, "
                "each 1 or more, as in 1x1 or 4x4"
            )
        return cls(int(match[1]), int(match[2]), pooling=pooling)

    def __str__(self) -> str:
        return "2:4" if self.is_two_of_four else f"{self.rows}x{self.columns}"

    def grid(self, outputs: int, fan_in: int) -> tuple[int, int]:
        """The number of blocks along each axis, counting partial blocks at the edges."""
        return -(-outputs // self.rows), -(-fan_in // self.columns)
