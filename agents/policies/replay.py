"""A replay buffer whose targets divide an episode's return among its steps (after Pan et al., 2022).

The return is the sum of all steps' advantages, plus a constant. A critic that compared each action with the whole
return would blame every step for one step's mistake, and the actor would overshoot at all of them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.stats import median_abs_deviation
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

# A return is clipped to this many deviations, so that one ruined network does not decide the critic's fit.
CLIP = 3.0


class EpisodeReplayBuffer(ReplayBuffer):
    """Holds whole episodes of `steps` transitions, as they happened.

    A sampled transition's target is its episode's standardised return, minus the other steps' `advantage`.
    """

    def __init__(
        self, buffer_size: int, *args: Any, steps: int, advantage: Callable[[Tensor, Tensor], Tensor], **keywords: Any
    ) -> None:
        super().__init__(max(buffer_size // steps, 1) * steps, *args, **keywords)
        self._steps, self._advantage = steps, advantage

    @torch.no_grad()
    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> ReplayBufferSamples:
        episodes, rows = np.unique(batch_inds // self._steps, return_inverse=True)
        indices = (episodes[:, None] * self._steps + np.arange(self._steps)).flatten()
        advantages = self._advantage(*(self.to_torch(each[indices, 0]) for each in (self.observations, self.actions)))
        advantages, returns = advantages.view(-1, self._steps), self.to_torch(self._returns()[episodes, None])
        targets = (returns - advantages.sum(1, keepdim=True) + advantages)[rows, batch_inds % self._steps, None]
        # A target covers the whole episode, so the algorithm must not add the next state's value to it.
        return super()._get_samples(batch_inds)._replace(rewards=targets, dones=torch.ones_like(targets))

    def _returns(self) -> np.ndarray:
        returns = self.rewards[: self.size(), 0].reshape(-1, self._steps).sum(1)
        return np.asarray(((returns - np.median(returns)) / spread(returns)).clip(-CLIP, CLIP), np.float32)


def spread(returns: np.ndarray) -> float:
    """A deviation that ignores outliers, and is never 0."""
    return float(median_abs_deviation(returns, scale="normal") or np.std(returns) or 1.0)
