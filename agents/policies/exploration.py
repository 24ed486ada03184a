"""An actor with its exploration, as the policy of one episode."""

from typing import Any

import numpy as np
import torch


class ActorPolicy:
    """At a `share` of the steps, chosen at random, the actor explores.

    It then adds truncated normal noise with the deviation `noise`, or without one, samples from its own distribution.
    """

    def __init__(self, actor: Any, noise: float | None, share: float, seed: int) -> None:
        self._actor, self._noise, self._share, self._generator = actor, noise, share, np.random.default_rng(seed)

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        explores = self._generator.random() < self._share
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self._generator.integers(2**32)))
            action = self._actor.predict(observation, deterministic=not explores or self._noise is not None)[0]
        if explores and self._noise is not None:
            action = truncated_normal(action, self._noise, self._generator)
        return np.asarray(action, dtype=np.float32)


def truncated_normal(means: np.ndarray, deviation: float, generator: np.random.Generator) -> np.ndarray:
    """Normal draws, each repeated until it lies in [-1, 1]. Clipping would pile them on the ends."""
    draws = generator.normal(means, deviation)
    while (outside := np.abs(draws) > 1).any():
        draws[outside] = generator.normal(means[outside], deviation)
    return draws
