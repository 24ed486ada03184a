"""The reward of an episode, and the objective by which plans are compared."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from amc_env.evaluation.metrics import as_finite_number

# On this many samples, the objective weighs 0.01 of divergence as much as one point of accuracy.
BALANCE_SAMPLES = 2500


@dataclass(frozen=True)
class Reward:
    """`kind` is the value of `--reward`, or the user's function. With `is_user_metric`, "accuracy" is their metric.

    Both methods take an episode's last `info`, of which the built-in kinds read "accuracy", "divergence" and "macs".
    """

    kind: str | Callable[[dict[str, Any]], float]
    is_user_metric: bool = False
    is_as_published: bool = False

    def __call__(self, info: Mapping[str, Any]) -> float:
        """The reward for a network with this score and cost.

        - "accuracy": the accuracy.
        - "flops": -(1 - accuracy) * log(MACs), AMC's reward for accuracy-guaranteed compression (He et al., 2018).
        - "divergence", or either of those if there is no accuracy: -divergence.
        """
        if callable(self.kind):
            return as_finite_number(self.kind(dict(info)), "the reward function")
        if self.kind == "divergence" or info["accuracy"] is None:
            return -float(info["divergence"])
        return float(info["accuracy"] if self.kind == "accuracy" else -(1 - info["accuracy"]) * math.log(info["macs"]))

    def objective(self, info: Mapping[str, Any], samples: int) -> float:
        """The reward with accuracy - (2500 / samples) * divergence in place of the accuracy.

        Accuracy on a few hundred samples is mostly noise, and divergence varies far less. The user's own metric or
        reward has an unknown scale, so it is left unchanged. So is a reward that `is_as_published`, for `--prior none`.
        """
        if info["accuracy"] is not None and not (self.is_user_metric or self.is_as_published or callable(self.kind)):
            info = {**info, "accuracy": info["accuracy"] - info["divergence"] * BALANCE_SAMPLES / samples}
        return self(info)

    def divergence_weight(self, info: Mapping[str, Any], samples: int) -> float:
        """How much the objective falls for a unit of divergence. It is 0 if the user defines the objective."""
        if callable(self.kind):
            return 0.0
        return self.objective({**info, "divergence": 0.0}, samples) - self.objective({**info, "divergence": 1}, samples)
