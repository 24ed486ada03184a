"""Sparsity masks during fine-tuning: fixed, or pruned gradually on the cubic schedule of Zhu and Gupta (2017)."""

import torch
from torch import Tensor, nn

from amc_env.sparsity.masks import best_blocks, block_scores, cubic_count, gradual_mask
from amc_env.sparsity.pattern import Pattern
from amc_env.sparsity.record import pattern_of, sparse_weights

UPDATES = 40
# The masks are final after this share of the training steps.
LAST_UPDATE = 0.5


class MaskSchedule:
    """Masks the weights of `student` during training.

    With `is_gradual`, the masks are updated `UPDATES` times, until no layer has more non-zero weights than it has in
    `sparse`. Otherwise they stay as they start. `updates` counts the updates made so far.
    """

    def __init__(self, student: nn.Module, sparse: nn.Module, is_gradual: bool) -> None:
        self._pattern, state = pattern_of(sparse), student.state_dict(keep_vars=True)
        self._final_counts = {name: int(weight.count_nonzero()) for name, weight in sparse_weights(sparse).items()}
        self._weights = {name: state[name] for name in self._final_counts}
        self.updates = 0 if is_gradual and self._final_counts else UPDATES
        self.thresholds = {name: weight.new_zeros(()) for name, weight in self._weights.items()}
        self.read_masks_from_zeros()

    @property
    def are_final(self) -> bool:
        return self.updates == UPDATES

    def read_masks_from_zeros(self) -> None:
        """Set the masks from the student's current zeros, so that a weight that is zero stays zero."""
        self._masks = {name: weight != 0 for name, weight in self._weights.items()}

    @torch.no_grad()
    def apply(self, progress: float) -> None:
        """Zero the student's masked weights, and update the masks if that is due. `progress` runs from 0 to 1."""
        for name, weight in self._weights.items():
            weight.mul_(self._masks[name])
        due = min(int(UPDATES * progress / LAST_UPDATE), UPDATES)
        if due > self.updates:
            self.updates = due
            for name, weight in self._weights.items():
                weight.mul_(self._next_mask(name, weight))
            self.read_masks_from_zeros()

    def _next_mask(self, name: str, weight: Tensor) -> Tensor:
        assert self._pattern is not None
        if not self.are_final:
            count = cubic_count(weight.numel(), self._final_counts[name], self.updates / UPDATES)
            mask, self.thresholds[name] = gradual_mask(weight, self._pattern, count, self.thresholds[name])
            return mask
        # The moving threshold lags behind the schedule, so the last update selects by count to meet the budget.
        if self._pattern.is_two_of_four:
            pairs = weight * block_scores(weight, self._pattern).isinf().reshape(weight.shape)
            return best_blocks(pairs, Pattern(), self._final_counts[name]) & (pairs != 0)
        return best_blocks(weight, self._pattern, self._final_counts[name])
