"""Potential-based reward shaping (Ng et al., 1999): the divergence that an episode is expected to end with."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# Errors below this share of the prior's largest are too small to compare.
ERROR_FLOOR = 0.1
MAX_RATIO = 2.0


@dataclass(frozen=True)
class Forecast:
    """Extrapolates from the prior's episode, which had these `errors` after its steps and these `sensitivities`.

    `measured` is `Stages.measured`.
    """

    errors: Sequence[float]
    sensitivities: np.ndarray
    measured: np.ndarray

    def relative_error(self, step: int, error: float) -> float:
        """`error` over the prior's after the same step."""
        floor = max(ERROR_FLOOR * max(self.errors), 1e-12)
        return (error + floor) / (self.errors[step] + floor)

    def __call__(self, step: int, error: float, sensitivities: np.ndarray) -> float:
        """The expected divergence over the prior's, after `step`. `sensitivities` are those of the completed plan.

        r = (relative error * the prior's sensitivities so far + the sensitivities to come) / the prior's in all

        The forecast is sqrt(r), with r clipped to [1/2, 2], because r explains only a part of the final divergence.
        """
        is_past = self.measured <= step
        past = self.relative_error(step, error) * self.sensitivities[is_past].sum()
        ratio = (past + sensitivities[~is_past].sum() + 1e-12) / (self.sensitivities.sum() + 1e-12)
        return float(np.sqrt(np.clip(ratio, 1 / MAX_RATIO, MAX_RATIO)))
