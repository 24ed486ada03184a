"""The settings of a pruning problem. Each is a Python keyword and a flag of the same name."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from amc_env.cost.budget import Budget, BudgetLike
from amc_env.errors import check_choice, check_whole_number
from amc_env.options import option
from amc_env.recovery.ranking import CRITERIA
from amc_env.widths import Bounds, as_patterns, parse_bounds

REWARDS = ("accuracy", "flops", "divergence")
RUNTIMES = ("torch", "onnx")
MOST_LATENCY_BATCH = 4096
MOST_LATENCY_THREADS = 256


@dataclass(frozen=True)
class RecoverySettings:
    """With the network, the data and an action list, these decide the delivered weights."""

    criterion: str = option(f"which channels go first: {', '.join(CRITERIA)}", "elimination")
    calibration_images: int = option("images that the refit is solved on", 2000)
    validation_images: int = option("images that are scored, and never fitted on", 2500)
    seed: int = option("seeds the draw of images and the agent", 0)

    def __post_init__(self) -> None:
        check_choice("criterion", self.criterion, CRITERIA)
        check_whole_number("calibration_images", self.calibration_images, 1)
        check_whole_number("validation_images", self.validation_images, 1)
        check_whole_number("seed", self.seed, 0, 2**32 - 1)

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        for name in keywords:
            check_choice("setting", name, [field.name for field in fields(cls)])
        return cls(**keywords)

    def describe(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class WidthSettings:
    """What may be cut, and to which widths."""

    exclude: Sequence[str] = option("leave these layers whole; repeatable", (), action="append", metavar="PATTERN")
    bounds: Bounds = option("limit these preserve ratios; repeatable", (), action="append", metavar="PATTERN=LOW:HIGH")
    round_to: int | None = option("cut only to multiples of N", None, type=int, metavar="N")
    keep_blocks: bool = option("never drop a whole block", False)

    def __post_init__(self) -> None:
        parse_bounds(self.bounds)
        if self.round_to is not None:
            check_whole_number("round_to", self.round_to, 1)


@dataclass(frozen=True)
class GoalSettings:
    """What an episode must meet, and what it is paid for."""

    budget: BudgetLike = option(
        "what may remain: 0.5, 50%, macs=20M, params=0.3, latency=0.6 or latency=4ms; repeat it for several limits",
        0.5,
        type=str,
        action="append",
    )
    reward: str = option(", ".join(REWARDS), "accuracy")
    episode_images: int | None = option(
        "validation images that score an episode; the rest judge the finalists (default: 64 to 1000, by size)",
        None,
        type=int,
    )

    def __post_init__(self) -> None:
        Budget.parse(self.budget)
        check_choice("reward", self.reward, REWARDS)
        if self.episode_images is not None:
            check_whole_number("episode_images", self.episode_images, 1)


@dataclass(frozen=True)
class LatencySettings:
    """How a latency is measured."""

    runtime: str = option("what is timed: torch (eager) or onnx (ONNX Runtime)", "torch")
    latency_batch: int = option("samples in a timed call", 1, metavar="N")
    latency_threads: int = option("threads in a timed call", 1, metavar="N")

    def __post_init__(self) -> None:
        check_choice("runtime", self.runtime, RUNTIMES)
        check_whole_number("latency_batch", self.latency_batch, 1, MOST_LATENCY_BATCH)
        check_whole_number("latency_threads", self.latency_threads, 1, MOST_LATENCY_THREADS)


@dataclass(frozen=True)
class ProblemSettings(LatencySettings, RecoverySettings, WidthSettings, GoalSettings):
    def __post_init__(self) -> None:
        for part in (GoalSettings, WidthSettings, RecoverySettings, LatencySettings):
            part.__post_init__(self)

    def describe(self) -> dict[str, Any]:
        return asdict(self) | {
            "budget": Budget.parse(self.budget).texts(),
            "bounds": parse_bounds(self.bounds),
            "exclude": as_patterns(self.exclude),
        }
