"""The reward of an episode, and the objective by which plans are compared."""

import math
from dataclasses import dataclass, replace

from amc_env.evaluation.metrics import Score

# On this many samples, the objective weighs 0.01 of divergence as much as one point of accuracy.
BALANCE_SAMPLES = 2500


@dataclass(frozen=True)
class Reward:
    """`kind` is the value of `--reward`. With `is_user_metric`, a score's `accuracy` is the user's own metric."""

    kind: str
    is_user_metric: bool = False

    def __call__(self, score: Score, macs: int) -> float:
        """The reward for a network with this score and cost.

        - "accuracy": the accuracy.
        - "flops": -(1 - accuracy) * log(MACs), AMC's reward for accuracy-guaranteed compression (He et al., 2018).
        - "divergence", or any kind if there is no accuracy: -divergence.
        """
        if self.kind == "divergence" or score.accuracy is None:
            return -score.divergence
        return score.accuracy if self.kind == "accuracy" else -(1 - score.accuracy) * math.log(macs)

    def objective(self, score: Score, macs: int, samples: int) -> float:
        """The reward with accuracy - (2500 / samples) * divergence in place of the accuracy.

        Accuracy on a few hundred samples is mostly noise, and divergence varies far less. The user's own metric has an
        unknown scale, so it is left unchanged.
        """
        if score.accuracy is not None and not self.is_user_metric:
            score = replace(score, accuracy=score.accuracy - score.divergence * BALANCE_SAMPLES / samples)
        return self(score, macs)
