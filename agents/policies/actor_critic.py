"""DDPG and SAC from Stable-Baselines3, acting as offsets from a prior."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3 import DDPG, SAC
from stable_baselines3.common.logger import Logger
from torch import Tensor

from agents.policies.credit import Credit
from agents.policies.neighbourhood import Neighbourhood
from agents.policies.randomness import PrivateRandomness
from amc_env.embedding import FEATURES

HIDDEN_LAYERS = [64, 64]
# The policy also observes a decision's depth, as a soft one-hot vector of this length. Without it, the policy could
# hardly tell repeated layers apart, because their other features are nearly equal.
DEPTH_INPUTS = 32
BATCH_SIZE = 128
LEARNING_RATE = 1e-3
# Rewards are few and noisy, so the critic has weight decay. As in AMC, the actor's learning rate is below the critic's.
ACTOR_LEARNING_RATE = 3e-4
CRITIC_WEIGHT_DECAY = 1e-3
UPDATES_PER_EPISODE = 12
# For each episode, this many proposals are drawn from the policy, and ranked by the objective that `Credit` predicts.
PROPOSALS = 64
# The best this many that are untried after projection to the wall are ranked again, and the first is rolled out.
SHORTLIST = 2
# The share of the episodes that run before the first gradient step. AMC's is the same: 100 of 800.
WARM_UP_SHARE = 1 / 8
# The standard deviation of DDPG's exploration noise decays exponentially between these, after the warm-up.
FIRST_NOISE = 0.4
LAST_NOISE = 0.12
# SAC's initial entropy coefficient. At the default of 1, the entropy bonus would outweigh the standardised rewards.
FIRST_ENTROPY_WEIGHT = 0.3
TARGET_ENTROPY = -0.5


def truncated_normal(means: np.ndarray, deviation: float, generator: np.random.Generator) -> np.ndarray:
    """Normal draws, each repeated until it lies in [-1, 1]. Clipping would pile them on the ends."""
    draws = generator.normal(means, deviation)
    while (outside := np.abs(draws) > 1).any():
        draws[outside] = generator.normal(means[outside], deviation)
    return draws


def depth_inputs(groups: int) -> np.ndarray:
    """A soft one-hot row for each decision's depth. Its length is fixed, so a policy transfers between networks."""
    distances = (np.arange(groups)[:, None] + 0.5) / groups - (np.arange(DEPTH_INPUTS) + 0.5) / DEPTH_INPUTS
    bumps = np.maximum(1 - np.abs(distances) * min(groups, DEPTH_INPUTS), 0)
    return np.asarray(bumps / np.linalg.norm(bumps, axis=1, keepdims=True))


class Spaces(gymnasium.Env[np.ndarray, np.ndarray]):
    """A dummy environment. SB3 needs only its spaces, because SB3 never steps it."""

    def __init__(self) -> None:
        self.observation_space = Box(0, 1, (len(FEATURES) + DEPTH_INPUTS,), np.float32)
        self.action_space = Box(-1, 1, (1,), np.float32)


def _arguments(steps: int) -> dict[str, Any]:
    return {
        "policy": "MlpPolicy",
        "env": Spaces(),
        "learning_rate": LEARNING_RATE,
        "buffer_size": steps,
        "policy_kwargs": {"net_arch": HIDDEN_LAYERS, "optimizer_kwargs": {"fused": True}},
        "device": "cpu",
    }


class OffPolicyAgent(ABC):
    """Episode 0 runs the prior, the warm-up explores around it, and later episodes follow the policy.

    `Credit` derives each step's reward from the episode's final objective, with no discounting. The policy computes all
    of an episode's actions in one batch, from the observations of the previous episode.
    """

    def __init__(self, neighbourhood: Neighbourhood, episodes: int, seed: int) -> None:
        self._neighbourhood, self._episodes = neighbourhood, episodes
        self._warm_up = max(round(WARM_UP_SHARE * episodes), 2)
        self._generator = np.random.default_rng(seed)
        self._randomness = PrivateRandomness(seed)
        self._history: list[np.ndarray] = []
        self._objectives: list[float] = []
        self._states = np.zeros(0)
        self._credit: Credit | None = None
        self._is_untried = False
        with self._randomness.in_use():
            self._algorithm = self._build(**_arguments(episodes * len(neighbourhood)))
        self._algorithm.set_logger(Logger(None, []))
        # SB3 would set one rate for both networks before every update.
        self._algorithm._update_learning_rate = lambda optimizers: None
        self._algorithm.actor.optimizer.param_groups[0]["lr"] = ACTOR_LEARNING_RATE
        self._algorithm.critic.optimizer.param_groups[0]["weight_decay"] = CRITIC_WEIGHT_DECAY

    @staticmethod
    @abstractmethod
    def _build(**arguments: Any) -> Any:
        """The algorithm, with a policy that starts at the prior."""

    @abstractmethod
    def _explore(self, count: int) -> np.ndarray:
        """`count` rows of offsets, drawn from the policy with exploration."""

    @classmethod
    def shapes(cls) -> dict[str, torch.Size]:
        """The shapes of the `weights`, which are the same for every network."""
        with PrivateRandomness(0).in_use():
            return {name: tensor.shape for name, tensor in cls._build(**_arguments(1)).policy.state_dict().items()}

    def weights(self) -> dict[str, Tensor]:
        return dict(self._algorithm.policy.state_dict())

    def start_from(self, weights: Mapping[str, Tensor]) -> None:
        self._algorithm.policy.load_state_dict(weights)
        self._is_untried = True

    def propose(self, count: int) -> list[list[float]]:
        chosen: list[np.ndarray] = []
        for _ in range(count):
            chosen.append(self._next_offsets(chosen))
        return [self._neighbourhood.ratios(offsets).tolist() for offsets in chosen]

    def _next_offsets(self, chosen: list[np.ndarray]) -> np.ndarray:
        """`chosen` holds the offsets that were already proposed in this round."""
        prior = np.zeros(len(self._neighbourhood))
        if not self._history and chosen:  # the policy has no states to be asked about yet
            return self._neighbourhood.project_to_budget(truncated_normal(prior[None], FIRST_NOISE, self._generator))[0]
        if not self._history:
            return prior
        if self._is_untried:
            self._is_untried = False
            return self._neighbourhood.project_to_budget(self._policy()[None])[0]
        with self._randomness.in_use():
            proposals = self._neighbourhood.project_to_budget(self._explore(PROPOSALS if self._credit else 1))
        if self._credit is None:
            return proposals[0]
        fresh = self._best_new(proposals, self._credit, chosen)
        if not fresh:  # a small network soon runs out of plans near the policy's
            wider = self._neighbourhood.project_to_budget(self._generator.uniform(-1, 1, proposals.shape))
            fresh = self._best_new(wider, self._credit, chosen) or [proposals[0]]
        return fresh[int(self._credit.expected(np.array(fresh)).argmax())]

    def _best_new(self, proposals: np.ndarray, credit: Credit, chosen: list[np.ndarray]) -> list[np.ndarray]:
        """The most promising proposals that, after projection to the wall, are neither tried before nor `chosen`."""
        seen, distinct = {offsets.tobytes() for offsets in (*self._history, *chosen)}, np.unique(proposals, axis=0)
        projected = map(
            self._neighbourhood.project_to_wall, distinct[np.argsort(-credit.expected(distinct), kind="stable")]
        )
        return list(islice((offsets for offsets in projected if offsets.tobytes() not in seen), SHORTLIST))

    def _policy(self) -> np.ndarray:
        return np.asarray(self._algorithm.predict(self._states, deterministic=True)[0][:, 0], dtype=np.float64)

    def learn(self, observations: np.ndarray, action_list: Sequence[float], objective: float) -> dict[str, float]:
        buffer, offsets = self._algorithm.replay_buffer, self._neighbourhood.offsets(action_list)
        self._states = np.concatenate([observations, depth_inputs(len(offsets))], 1, dtype=np.float32)
        # Each step is stored as final, so that the critic's target is the reward itself.
        for state, offset in zip(self._states, offsets.clip(-1, 1), strict=True):
            buffer.add(state, state, np.array([offset]), np.zeros(1), np.ones(1), [{}])
        self._history.append(offsets)
        self._objectives.append(objective)
        metrics = {"train/exploration_offset": float(np.abs(offsets).mean())}
        if self._warm_up <= len(self._objectives) < self._episodes:
            self._credit = Credit(self._neighbourhood, np.array(self._history), np.array(self._objectives))
            rewards = self._credit.rewards().flatten()
            buffer.rewards[: len(rewards), 0] = rewards
            with self._randomness.in_use(), torch.enable_grad():
                self._algorithm.train(gradient_steps=UPDATES_PER_EPISODE, batch_size=BATCH_SIZE)
            logged = self._algorithm.logger.name_to_value
            metrics |= {f"train/{name}": float(logged[f"train/{name}"]) for name in ("actor_loss", "critic_loss")}
        return metrics


class DDPGAgent(OffPolicyAgent):
    @staticmethod
    def _build(**arguments: Any) -> DDPG:
        algorithm = DDPG(**arguments)
        _start_at_(algorithm.actor.mu[-2], 0.0)
        return algorithm

    def _noise(self) -> float:
        progress = (len(self._objectives) - self._warm_up) / max(self._episodes - self._warm_up, 1)
        return float(FIRST_NOISE * (LAST_NOISE / FIRST_NOISE) ** max(progress, 0))

    def _explore(self, count: int) -> np.ndarray:
        return truncated_normal(np.tile(self._policy(), (count, 1)), self._noise(), self._generator)

    def learn(self, observations: np.ndarray, action_list: Sequence[float], objective: float) -> dict[str, float]:
        return {"train/exploration_noise": self._noise()} | super().learn(observations, action_list, objective)


class SACAgent(OffPolicyAgent):
    @staticmethod
    def _build(**arguments: Any) -> SAC:
        algorithm = SAC(ent_coef=f"auto_{FIRST_ENTROPY_WEIGHT}", target_entropy=TARGET_ENTROPY, **arguments)
        _start_at_(algorithm.actor.mu, 0.0)
        _start_at_(algorithm.actor.log_std, np.log(FIRST_NOISE))
        return algorithm

    def _explore(self, count: int) -> np.ndarray:
        draws = self._algorithm.predict(np.tile(self._states, (count, 1)), deterministic=False)[0]
        return np.asarray(draws, dtype=np.float64).reshape(count, -1)

    def learn(self, observations: np.ndarray, action_list: Sequence[float], objective: float) -> dict[str, float]:
        metrics = super().learn(observations, action_list, objective)
        return metrics | {"train/exploration_entropy_weight": self._algorithm.log_ent_coef.exp().item()}


def _start_at_(layer: Any, value: float) -> None:
    torch.nn.init.zeros_(layer.weight)
    torch.nn.init.constant_(layer.bias, value)
