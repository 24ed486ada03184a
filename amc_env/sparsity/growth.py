"""Masks during training: they hold, or grow to a sparse network's on the cubic schedule of Zhu and Gupta (2017)."""

import torch
from torch import Tensor, nn

from amc_env.sparsity.masks import best_blocks, block_scores, cubic_count, grown_mask
from amc_env.sparsity.pattern import Pattern
from amc_env.sparsity.record import pattern_of, sparse_weights

UPDATES = 40
# The masks are final after this share of the steps.
LAST_UPDATE = 0.5


class MaskSchedule:
    """Those of `student`, which ends with no more weights than `sparse` has. `updates` counts the ones made."""

    def __init__(self, student: nn.Module, sparse: nn.Module, growing: bool) -> None:
        self._pattern, state = pattern_of(sparse), student.state_dict(keep_vars=True)
        self._last = {name: int(weight.count_nonzero()) for name, weight in sparse_weights(sparse).items()}
        self._weights = {name: state[name] for name in self._last}
        self.updates = 0 if growing and self._last else UPDATES
        self.thresholds = {name: weight.new_zeros(()) for name, weight in self._weights.items()}
        self.read()

    @property
    def are_final(self) -> bool:
        return self.updates == UPDATES

    def read(self) -> None:
        """A weight that is zero stays so."""
        self._masks = {name: weight != 0 for name, weight in self._weights.items()}

    @torch.no_grad()
    def apply(self, progress: float) -> None:
        for name, weight in self._weights.items():
            weight.mul_(self._masks[name])
        due = min(int(UPDATES * progress / LAST_UPDATE), UPDATES)
        if due > self.updates:
            self.updates = due
            for name, weight in self._weights.items():
                weight.mul_(self._next_mask(name, weight))
            self.read()

    def _next_mask(self, name: str, weight: Tensor) -> Tensor:
        assert self._pattern is not None
        if not self.are_final:
            most = cubic_count(weight.numel(), self._last[name], self.updates / UPDATES)
            mask, self.thresholds[name] = grown_mask(weight, self._pattern, most, self.thresholds[name])
            return mask
        # The average lags behind, and a budget is a promise.
        if self._pattern.is_two_of_four:
            pairs = weight * block_scores(weight, self._pattern).isinf().reshape(weight.shape)
            return best_blocks(pairs, Pattern(), self._last[name]) & (pairs != 0)
        return best_blocks(weight, self._pattern, self._last[name])
