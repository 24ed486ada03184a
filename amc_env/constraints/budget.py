"""Budgets: how much of the original's cost may remain."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Any

from amc_env.errors import InputError, check_choice

COSTS = ("macs", "params")
TIME_PATTERN = re.compile(r"(\d+\.?\d*(?:e[-+]?\d{1,2})?|\.\d+)\s*(us|ms|s)")
MILLISECONDS = {"us": 1e-3, "ms": 1.0, "s": 1e3}
AMOUNT_PATTERN = re.compile(r"(\d+\.?\d*(?:e[-+]?\d{1,2})?|\.\d+)\s*([%kmg]?)")
UNITS: dict[str, int | Fraction] = {"": 1, "%": Fraction(1, 100), "k": 10**3, "m": 10**6, "g": 10**9}
REMEDY = "give the cost that may remain, such as 0.5, 50%, macs=20M, params=0.3, latency=0.6 or latency=4ms"


@dataclass(frozen=True)
class Budget:
    """Upper limits on costs, each a share of the original's (up to 1) or a count (above 1). All of them must hold.

    `latency` is a share, or a time with its unit, as in "4ms".
    """

    macs: float | None = None
    params: float | None = None
    latency: float | str | None = None

    def __post_init__(self) -> None:
        if not self.given():
            raise InputError(f"the budget sets no limit: {REMEDY}")
        for name, amount in self.given().items():
            if name == "latency":
                if not (self._milliseconds() or (isinstance(amount, Real) and 0 < float(amount) <= 1)):
                    raise InputError(
                        f"the budget latency={amount!r} is neither a share nor a time with a unit: {REMEDY}"
                    )
            elif not isinstance(amount, Real) or not 0 < float(amount) < math.inf or (float(amount) > 1 and amount % 1):
                raise InputError(f"the budget {name}={amount!r} is neither a share nor a count: {REMEDY}")

    @classmethod
    def parse(cls, budget: "BudgetLike", usual: str = "macs") -> "Budget":
        """Parse a number, a string as `--budget` takes it, or a list of those.

        `usual` names the cost that is limited by a number with no name, such as 0.5.
        """
        if isinstance(budget, Budget):
            return budget
        amounts: dict[str, Any] = {}
        for part in budget if isinstance(budget, list | tuple) else [budget]:
            for name, amount in part.given().items() if isinstance(part, Budget) else [_parse_one(str(part), usual)]:
                if name in amounts:
                    raise InputError(f"the budget limits {name} twice: give one limit for each cost")
                amounts[name] = amount
        return cls(**amounts)

    def given(self) -> dict[str, Any]:
        return {name: amount for name in (*COSTS, "latency") if (amount := getattr(self, name)) is not None}

    def limits(self, original: Mapping[str, int]) -> dict[str, int]:
        """The limits on MACs and parameters as counts, for a network whose unpruned costs are `original`."""
        return {
            name: min(math.floor(Fraction(str(amount)) * (original[name] if amount <= 1 else 1)), original[name])
            for name, amount in self.given().items()
            if name in COSTS
        }

    def latency_share(self, original_ms: float) -> float:
        milliseconds = self._milliseconds()
        return milliseconds / original_ms if milliseconds else float(self.latency or 1)

    def _milliseconds(self) -> float | None:
        match = TIME_PATTERN.fullmatch(self.latency.strip().lower()) if isinstance(self.latency, str) else None
        return float(match[1]) * MILLISECONDS[match[2]] if match else None

    def texts(self) -> list[str]:
        """Each limit as a string such as "macs=0.5". This is the inverse of `parse`."""
        return [
            f"{name}={amount if name == 'latency' or amount <= 1 else int(amount)}"
            for name, amount in self.given().items()
        ]


BudgetLike = Budget | float | str | Iterable[Budget | float | str]


def _parse_one(text: str, default_cost: str) -> tuple[str, float | str]:
    name, named, amount = text.strip().lower().rpartition("=")
    is_time = TIME_PATTERN.fullmatch(amount.strip())
    name = name.strip() if named else "latency" if is_time else default_cost
    check_choice("cost in the budget", name, (*COSTS, "latency"))
    if is_time and name == "latency":
        return name, "".join(is_time.groups())
    match = AMOUNT_PATTERN.fullmatch(amount.strip())
    if match is None:
        raise InputError(f"cannot read the budget {text!r}: {REMEDY}")
    number, unit = match.groups()
    value = Fraction(number) * UNITS[unit]
    if value > 1 and (unit == "%" or not (unit or named)):
        raise InputError(f"the budget {text!r} is more than the whole network: {REMEDY}")
    return name, float(value if value <= 1 or not unit else math.floor(value))
