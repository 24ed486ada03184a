"""Which weights go together, on a weight flattened to outputs x everything else."""

import re
from dataclasses import dataclass

from amc_env.errors import InputError, check_choice

POOLINGS = ("fit", "mean", "max")
BLOCK = re.compile(r"(\d{1,5})\s*[x\u00d7*]\s*(\d{1,5})")
# A spreadsheet takes 2:4 for a time of day.
TWO_OF_FOUR = re.compile(r"0?2:0?4(:00)?( am)?")


@dataclass(frozen=True)
class Pattern:
    """Blocks of `rows` x `columns` weights or, if `is_two_of_four`, two weights of every four in a row."""

    rows: int = 1
    columns: int = 1
    is_two_of_four: bool = False
    pooling: str = "fit"

    @classmethod
    def parse(cls, granularity: str, pooling: str = "fit") -> "Pattern | None":
        """None for whole channels."""
        check_choice("pooling", pooling, POOLINGS)
        text = str(granularity).strip().lower()
        if text == "channel":
            if pooling != "fit":
                raise InputError("pooling scores blocks of weights: give --granularity HxW too, or use --criterion")
            return None
        if TWO_OF_FOUR.fullmatch(text):
            return cls(is_two_of_four=True, pooling=pooling)
        if not (match := BLOCK.fullmatch(text)) or not int(match[1]) * int(match[2]):
            raise InputError(
                f"the granularity {granularity!r} is impossible: give channel, 2:4, or a block's height and width, "
                "each 1 or more, as in 1x1 or 4x4"
            )
        return cls(int(match[1]), int(match[2]), pooling=pooling)

    def __str__(self) -> str:
        return "2:4" if self.is_two_of_four else f"{self.rows}x{self.columns}"

    def grid(self, outputs: int, rest: int) -> tuple[int, int]:
        """How many blocks lie along each axis. Those at the far edges may be smaller."""
        return -(-outputs // self.rows), -(-rest // self.columns)
