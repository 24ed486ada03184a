"""An actor with its exploration, as the policy of one episode."""

from typing import Any

import numpy as np
import torch


class ActorPolicy:
    """At a `share` of the steps, chosen at random, the actor explores.

    It then adds truncated normal noise with the deviation `noise`, or without one, samples from its own distribution.
    `widening` multiplies either spread.
    """

    def __init__(self, actor: Any, noise: float | None, widening: float, share: float, seed: int) -> None:
        self._actor, self._noise, self._widening, self._share = actor, noise, widening, share
        self._generator = np.random.default_rng(seed)

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        mean: np.ndarray = self._actor.predict(observation, deterministic=True)[0]
        if self._generator.random() >= self._share:
            return mean
        if self._noise is not None:
            return truncated_normal(mean, self._widening * self._noise, self._generator).astype(np.float32)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self._generator.integers(2**32)))
            sample = self._actor.predict(observation, deterministic=False)[0]
        return np.asarray(mean + self._widening * (sample - mean), np.float32).clip(-1, 1)


def truncated_normal(means: np.ndarray, deviation: float, generator: np.random.Generator) -> np.ndarray:
    """Normal draws, each repeated until it lies in [-1, 1]. Clipping would pile them on the ends."""
    draws = generator.normal(means, deviation)
    while (outside := np.abs(draws) > 1).any():
        draws[outside] = generator.normal(means[outside], deviation)
    return draws
