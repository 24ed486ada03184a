"""The settings of a problem and of a fine-tuning. Each is a Python keyword and a flag of the same name.

Nothing here imports PyTorch, so that `--help` is fast.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Self

from amc_env.base.options import ALIASES, option, with_stored_names
from amc_env.constraints.bounds import Bounds, as_patterns, parse_bounds
from amc_env.constraints.budget import Budget, BudgetLike
from amc_env.errors import InputError, check_choice, check_whole_number
from amc_env.sparsity.pattern import POOLINGS, Pattern

CRITERIA = ("elimination", "l1", "bn")
RECOVERIES = ("distill", "refit", "none")
DIVERGENCES = ("channel", "tensor")
REWARDS = ("accuracy", "flops", "divergence")
PRIORS = ("sensitivity", "none")
RUNTIMES = ("torch", "onnx")
DEVICES = ("auto", "cpu", "cuda", "mps")
AUGMENTATIONS = ("auto", "none", "shift", "mirror")
PRECISIONS = ("auto", "float32", "bfloat16")
MAX_LATENCY_BATCH = 4096
MAX_LATENCY_THREADS = 256
MAX_SEED = 2**32 - 1
MAX_DISTILL_SAMPLES = 10**8
# What a stored run means if it lacks these settings. An action list without a recovery means the same one.
WHEN_NOT_STORED = {"recovery": "refit", "divergence": "tensor"}
# What a run stores for a setting that was a Python function.
A_FUNCTION = "<function>"


def check_not_a_lost_function(name: str, value: object) -> None:
    if value == A_FUNCTION:
        raise InputError(
            f"the run chose its {name} with a Python function: go on from Python, and give {name}= that function"
        )


def check_output(output: object) -> None:
    check_not_a_lost_function("output", output)
    if not (isinstance(output, str | int | None) or callable(output)):
        raise InputError(f"output is a {type(output).__name__}: give a key, an index or a function")


@dataclass(frozen=True)
class Settings:
    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        names = [field.name for field in fields(cls)]
        for name in keywords:
            check_choice("setting", name, names + [ALIASES[each] for each in names if each in ALIASES])
        return cls(**with_stored_names(keywords))

    def describe(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: A_FUNCTION if callable(value) else value for name, value in values.items()}


@dataclass(frozen=True)
class DeviceSettings(Settings):
    device: str = option(f"where the work runs: {', '.join(DEVICES)}", "cpu")

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", str(self.device))  # the caller may pass a torch.device
        check_choice("device", self.device, DEVICES)


@dataclass(frozen=True)
class GranularitySettings(Settings):
    granularity: str = option("what is pruned: channel, or weights as 1x1, HxW blocks or 2:4", "channel")
    pooling: str = option(f"how a block of weights is scored: {', '.join(POOLINGS)}", "fit")

    def __post_init__(self) -> None:
        object.__setattr__(self, "granularity", str(self.pattern or "channel"))

    @property
    def pattern(self) -> Pattern | None:
        return Pattern.parse(self.granularity, self.pooling)


@dataclass(frozen=True)
class PartSettings(Settings):
    submodule: Sequence[str] = option(
        "prune only this part, on the inputs that it gets inside the whole network; the budget is then a share of the "
        "parts' cost; repeatable",
        (),
        action="append",
        metavar="NAME",
    )

    def __post_init__(self) -> None:
        names = self.submodule or ()
        if not isinstance(names, str | list | tuple) or not all(isinstance(name, str) for name in names):
            raise InputError(f"submodule is a {type(names).__name__}: give its name, as in named_modules()")
        object.__setattr__(self, "submodule", tuple(as_patterns(names)))


@dataclass(frozen=True)
class StockSettings(Settings):
    stock_config: bool = option(
        "for a transformers model, only plans that its own config can describe, so that the export needs no custom "
        "code: equal layers, and fewer of them",
        False,
    )


@dataclass(frozen=True)
class RecoverySettings(StockSettings, PartSettings, GranularitySettings):
    """Together with the network, the data and an action list, these settings determine the pruned weights."""

    criterion: str = option(f"how channels are ranked: {', '.join(CRITERIA)}", "elimination")
    calibration_images: int = option("number of samples that the refit is solved on", 2000)
    validation_images: int = option("number of samples for scoring; the refit never sees them", 2500)
    seed: int = option("random seed for drawing the samples and for the agent", 0)
    recovery: str = option(
        "how accuracy is recovered: distill (the refit, then a short distillation), refit (least squares, with no "
        "gradient step) or none (cut only)",
        "distill",
    )
    distill_samples: int | None = option(
        "number of samples that the distillation sees, repeats included (default: by the network's cost)",
        None,
        type=int,
        metavar="N",
    )
    divergence: str = option(
        "how an output other than class scores is compared: channel (each channel on its own scale, and most closely "
        "where the original responds) or tensor (all values alike)",
        "channel",
    )
    output: str | int | Callable[[Any], Any] | None = option(
        "the key or index of the network's output that holds the scores (default: logits, or else the first)",
        None,
        metavar="KEY",
    )

    def __post_init__(self) -> None:
        GranularitySettings.__post_init__(self)
        PartSettings.__post_init__(self)
        check_output(self.output)
        check_choice("criterion", self.criterion, CRITERIA)
        if self.pattern and self.criterion != RecoverySettings.criterion:
            raise InputError("the criterion ranks channels, so it does not apply to sparse weights: use --pooling")
        if self.pattern and self.stock_config:
            raise InputError("sparse weights keep their shapes, so they need no --stock-config: leave it out")
        check_whole_number("calibration_samples", self.calibration_images, 1)
        check_whole_number("validation_samples", self.validation_images, 1)
        check_whole_number("seed", self.seed, 0, MAX_SEED)
        check_choice("recovery", self.recovery, RECOVERIES)
        check_choice("divergence", self.divergence, DIVERGENCES)
        if self.distill_samples is not None:
            check_whole_number("distill_samples", self.distill_samples, 1, MAX_DISTILL_SAMPLES)
            if self.recovery != "distill":
                raise InputError(
                    f"distill_samples has no effect with the recovery {self.recovery}: leave it out, or give "
                    "--recovery distill"
                )


@dataclass(frozen=True)
class WidthSettings:
    """Which layers may be pruned, and to which widths."""

    exclude: Sequence[str] = option(
        "keep all output channels (or, with sparse weights, all weights) of the matching layers; repeatable",
        (),
        action="append",
        metavar="PATTERN",
    )
    bounds: Bounds = option(
        "limit these layers' preserve ratios; repeatable", (), action="append", metavar="PATTERN=LOW:HIGH"
    )
    round_to: int | None = option("prune only to widths that are multiples of N", None, type=int, metavar="N")
    keep_blocks: bool = option("never drop a whole block", False)

    def __post_init__(self) -> None:
        parse_bounds(self.bounds)
        if self.round_to is not None:
            check_whole_number("round_to", self.round_to, 1)


@dataclass(frozen=True)
class GoalSettings:
    """The budget that an episode must meet, and how the episode is rewarded."""

    budget: BudgetLike = option(
        "the cost that may remain: 0.5, 50%, macs=20M, params=0.3, latency=0.6 or latency=4ms; repeatable",
        0.5,
        type=str,
        action="append",
    )
    reward: str | Callable[[dict[str, Any]], float] | None = option(
        f"an episode's reward: {', '.join(REWARDS)} (default: accuracy, or divergence for data without labels)", None
    )
    prior: str = option(
        "where the search starts: sensitivity (a plan from measured sensitivities, which the agent adjusts) or none "
        "(the agent starts cold and asks for whole preserve ratios, as in AMC's paper)",
        "sensitivity",
    )
    episode_images: int | None = option(
        "number of validation samples that score an episode; the rest compare the candidates "
        "(default: 64 to 1000, by the network's size)",
        None,
        type=int,
    )

    def __post_init__(self) -> None:
        check_not_a_lost_function("reward", self.reward)
        if self.reward is not None and not callable(self.reward):
            check_choice("reward", self.reward, REWARDS)
        check_choice("prior", self.prior, PRIORS)
        if self.episode_images is not None:
            check_whole_number("episode_samples", self.episode_images, 1)


@dataclass(frozen=True)
class LatencySettings:
    """How a latency is measured."""

    runtime: str = option("what is timed: torch (eager) or onnx (ONNX Runtime)", "torch")
    latency_batch: int = option("batch size at which latency is measured", 1, metavar="N")
    latency_threads: int = option("number of threads with which latency is measured", 1, metavar="N")

    def __post_init__(self) -> None:
        check_choice("runtime", self.runtime, RUNTIMES)
        check_whole_number("latency_batch", self.latency_batch, 1, MAX_LATENCY_BATCH)
        check_whole_number("latency_threads", self.latency_threads, 1, MAX_LATENCY_THREADS)


@dataclass(frozen=True)
class ProblemSettings(DeviceSettings, LatencySettings, RecoverySettings, WidthSettings, GoalSettings):
    def __post_init__(self) -> None:
        for part in (GoalSettings, WidthSettings, RecoverySettings, LatencySettings, DeviceSettings):
            part.__post_init__(self)
        self.read_budget(self.budget)
        if self.pattern and self.round_to:
            raise InputError("round_to rounds channel counts, so it does not apply to sparse weights: leave it out")

    @property
    def default_cost(self) -> str:
        """The cost that a bare number such as 0.5, or `--max-drop`, refers to."""
        return "params" if self.pattern else "macs"

    def read_budget(self, text: BudgetLike) -> Budget:
        budget = Budget.parse(text, self.default_cost)
        if self.pattern and (others := [name for name in budget.given() if name != "params"]):
            raise InputError(
                f"sparse weights cannot meet a {others[0]} budget, since dense kernels gain nothing from zeros: "
                "give a budget such as params=0.2, or prune channels"
            )
        return budget

    @property
    def is_balanced(self) -> bool:
        """Whether validation samples are drawn evenly from the classes, rather than in the data's proportions."""
        return True

    def search_samples(self, count: int) -> int:
        """How many of `count` validation samples may guide the search. The rest are held out."""
        return count

    def describe(self) -> dict[str, Any]:
        return super().describe() | {
            "budget": self.read_budget(self.budget).texts(),
            "bounds": parse_bounds(self.bounds),
            "exclude": as_patterns(self.exclude),
        }


@dataclass(frozen=True)
class TuningSettings(DeviceSettings):
    epochs: int = option("passes over the training samples", 10, metavar="N")
    gradual: bool = option("start from the original network, and prune it gradually while training", False)
    batch_size: int = option("samples in a gradient step", 64, metavar="N")
    learning_rate: float | None = option(
        "peak learning rate, relative to each tensor's root mean square (default: 0.01, or 0.001 for a transformer)",
        None,
        type=float,
    )
    augment: str = option(
        "image augmentation: none, shift, mirror (which also shifts), or auto, which uses a shift or a mirror only if "
        "it seldom changes the original's predictions",
        "auto",
    )
    precision: str = option("float32, bfloat16, or auto: bfloat16 where the hardware has it", "auto")
    validation_images: int = option("number of samples that choose the best epoch; never trained on", 2500)
    seed: int = option("random seed for shuffling and augmentation", 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("epochs", "batch_size", "validation_images"):
            check_whole_number(ALIASES.get(name, name), getattr(self, name), 1)
        check_whole_number("seed", self.seed, 0, MAX_SEED)
        check_choice("augmentation", self.augment, AUGMENTATIONS)
        check_choice("precision", self.precision, PRECISIONS)
        if (rate := self.learning_rate) is not None and not (isinstance(rate, Real) and 0 < rate < math.inf):
            raise InputError(f"learning_rate is {rate!r}: give a number above 0")
