"""DDPG and SAC from Stable-Baselines3, driven a step at a time, and acting as offsets from a prior."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3 import DDPG, SAC
from stable_baselines3.common.logger import Logger

from agents.baselines import REACH
from agents.randomness import PrivateRandomness

HIDDEN_LAYERS = [64, 64]
BATCH_SIZE = 128
LEARNING_RATE = 1e-3
# The critic has few, noisy rewards to go on: it is kept smooth, and the actor follows it slowly, as in AMC.
ACTOR_LEARNING_RATE = 3e-4
CRITIC_WEIGHT_DECAY = 1e-3
UPDATES_PER_EPISODE = 20
BASELINE_SPAN = 10
# AMC explores for 100 of its 800 episodes before it learns, with noise that starts at 0.5 and decays.
WARM_UP_SHARE = 1 / 8
FIRST_NOISE = 0.5
LAST_NOISE = 0.2
# SAC's usual start of 1 would drown rewards that have been standardised.
FIRST_ENTROPY_WEIGHT = 0.3
TARGET_ENTROPY = 0.0


def truncated_normal(mean: float, deviation: float, generator: np.random.Generator) -> float:
    """A normal draw, repeated until it lies in [-1, 1]. Clipping would pile draws on the ends."""
    while abs(draw := generator.normal(mean, deviation)) > 1:
        pass
    return draw


def advantages(rewards: Sequence[float]) -> np.ndarray:
    """Each reward less the mean of the episodes around it, standardised.

    Without this baseline, which AMC also has, a step is credited with all that the other steps have learnt.
    """
    totals, positions = np.cumsum([0, *rewards]), np.arange(len(rewards))
    first, last = np.maximum(positions - BASELINE_SPAN, 0), np.minimum(positions + BASELINE_SPAN + 1, len(rewards))
    gains = rewards - (totals[last] - totals[first]) / (last - first)
    return np.asarray(gains / (gains.std() + 1e-9))


class Spaces(gymnasium.Env[np.ndarray, np.ndarray]):
    """All that an algorithm needs of an environment that it never steps itself."""

    def __init__(self, features: int) -> None:
        self.observation_space = Box(0, 1, (features,), np.float32)
        self.action_space = Box(-1, 1, (1,), np.float32)


class OffPolicyAgent(ABC):
    """Episode 0 plays the prior, the warm-up explores around it, and later episodes follow the policy.

    As in AMC, the discount is 1 and every step is credited with its episode's final reward.
    """

    def __init__(self, prior: Sequence[float], features: int, episodes: int, seed: int) -> None:
        self._prior, self._episodes = prior, episodes
        self._warm_up = max(round(WARM_UP_SHARE * episodes), 2)
        self._generator = np.random.default_rng(seed)
        self._randomness = PrivateRandomness(seed)
        self._rewards: list[float] = []
        self._steps: list[tuple[np.ndarray, float]] = []
        with self._randomness.in_use():
            self._algorithm = self._build(
                policy="MlpPolicy",
                env=Spaces(features + len(prior)),
                learning_rate=LEARNING_RATE,
                buffer_size=episodes * len(prior),
                gamma=1.0,
                policy_kwargs={"net_arch": HIDDEN_LAYERS},
                device="cpu",
            )
        self._algorithm.set_logger(Logger(None, []))
        # SB3 would set one rate for both networks before every update.
        self._algorithm._update_learning_rate = lambda optimizers: None
        self._algorithm.actor.optimizer.param_groups[0]["lr"] = ACTOR_LEARNING_RATE
        self._algorithm.critic.optimizer.param_groups[0]["weight_decay"] = CRITIC_WEIGHT_DECAY

    @abstractmethod
    def _build(self, **arguments: Any) -> Any:
        """The algorithm, with a policy that starts at the prior."""

    @abstractmethod
    def _explore(self, state: np.ndarray) -> float:
        """An offset in [-1, 1]."""

    def act(self, step: int, observation: np.ndarray) -> float:
        # Similar groups have nearly one embedding, so the step is also given one-hot.
        state = np.concatenate([observation, np.arange(len(self._prior)) == step], dtype=np.float32)
        with self._randomness.in_use():
            offset = self._explore(state) if self._rewards else 0.0
        self._steps.append((state, offset))
        return self._prior[step] + REACH * offset

    def learn(self, reward: float) -> dict[str, float]:
        buffer, steps = self._algorithm.replay_buffer, len(self._steps)
        for state, offset in self._steps:  # stored as final, so that the critic's target is the reward itself
            buffer.add(state, state, np.array([offset]), np.zeros(1), np.ones(1), [{}])
        figures = {"train/exploration_offset": float(np.mean([abs(offset) for _, offset in self._steps]))}
        self._steps.clear()
        self._rewards.append(reward)
        buffer.rewards[: len(self._rewards) * steps, 0] = advantages(self._rewards).repeat(steps)
        if self._warm_up <= len(self._rewards) < self._episodes:
            with self._randomness.in_use(), torch.enable_grad():
                self._algorithm.train(gradient_steps=UPDATES_PER_EPISODE, batch_size=BATCH_SIZE)
            logged = self._algorithm.logger.name_to_value
            figures |= {f"train/{name}": float(logged[f"train/{name}"]) for name in ("actor_loss", "critic_loss")}
        return figures


class DDPGAgent(OffPolicyAgent):
    def _build(self, **arguments: Any) -> DDPG:
        algorithm = DDPG(**arguments)
        _start_at(algorithm.actor.mu[-2], 0.0)
        return algorithm

    def _noise(self) -> float:
        progress = (len(self._rewards) - self._warm_up) / max(self._episodes - self._warm_up, 1)
        return float(FIRST_NOISE * (LAST_NOISE / FIRST_NOISE) ** max(progress, 0))

    def _explore(self, state: np.ndarray) -> float:
        if len(self._rewards) < self._warm_up:
            return self._generator.uniform(-1, 1)
        offset = float(self._algorithm.predict(state, deterministic=True)[0][0])
        return truncated_normal(offset, self._noise(), self._generator)

    def learn(self, reward: float) -> dict[str, float]:
        return {"train/exploration_noise": self._noise()} | super().learn(reward)


class SACAgent(OffPolicyAgent):
    def _build(self, **arguments: Any) -> SAC:
        algorithm = SAC(ent_coef=f"auto_{FIRST_ENTROPY_WEIGHT}", target_entropy=TARGET_ENTROPY, **arguments)
        _start_at(algorithm.actor.mu, 0.0)
        _start_at(algorithm.actor.log_std, np.log(FIRST_NOISE))
        return algorithm

    def _explore(self, state: np.ndarray) -> float:
        return float(self._algorithm.predict(state, deterministic=False)[0][0])

    def learn(self, reward: float) -> dict[str, float]:
        return super().learn(reward) | {"train/exploration_entropy_weight": self._algorithm.log_ent_coef.exp().item()}


def _start_at(layer: Any, value: float) -> None:
    torch.nn.init.zeros_(layer.weight)
    torch.nn.init.constant_(layer.bias, value)
