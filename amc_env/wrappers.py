"""Wrappers that make `Pruning-v1` easier to learn, and one that records an episode."""

from typing import Any, NamedTuple, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.utils import RecordConstructorArgs

from amc_env.errors import InputError
from amc_env.stepwise_env import StepwisePruningEnv

Env = gymnasium.Env[np.ndarray, np.ndarray]
# An action of 1 changes a preserve ratio by its own value, but by at least MIN_REACH and at most MAX_REACH.
MIN_REACH, MAX_REACH = 0.1, 0.5
# An action this far from 0 drops a block that the prior keeps, or keeps one that it drops.
FLIP = 0.6
DEPTH_INPUTS = 32
# The depth inputs are this much larger than the others, or a gradient step would move all steps' actions together.
DEPTH_GAIN = 4


class ResidualAction(gymnasium.ActionWrapper[np.ndarray, np.ndarray, np.ndarray], RecordConstructorArgs):
    """For `Pruning-v1`: an action is a change to the prior's choice, and 0 follows the prior.

    With p the prior's preserve ratio for the budget that is left, the action a asks for p + a * clip(p, 0.1, 0.5). If
    the step can drop a block, a <= -0.6 drops it. If the prior drops it, a >= 0.6 keeps it, at a times the prior's
    mean ratio over 0.6. The downward range ends where the step alone would be expected to double the divergence.

    With whole ratios a new agent keeps the early layers whole, and the wall then has to strip the last ones.
    """

    def __init__(self, env: Env) -> None:
        if not isinstance(env.unwrapped, StepwisePruningEnv):
            raise InputError("ResidualAction needs the prior's choices: wrap amc_env/Pruning-v1")
        RecordConstructorArgs.__init__(self)
        gymnasium.ActionWrapper.__init__(self, env)

    def action(self, action: np.ndarray) -> np.ndarray:
        env = self.unwrapped
        assert isinstance(env, StepwisePruningEnv)
        choice, change = env._next_choice(), np.clip(np.asarray(action, np.float64), -1, 1)
        if choice.prior:
            up = np.clip(choice.prior, MIN_REACH, MAX_REACH)
            ratio = choice.prior + change * np.where(
                change > 0, up, np.clip(choice.prior - choice.safe, 0, up) if choice.safe else up
            )
            ratio *= change > -FLIP if choice.may_drop else 1
        else:
            ratio = change * choice.kept_ratio / FLIP * (change >= FLIP)
        return np.asarray(2 * ratio - 1, np.float32).clip(-1, 1)


class DepthObservation(gymnasium.ObservationWrapper[np.ndarray, np.ndarray, np.ndarray]):
    """Appends the step's `depth_inputs`. A policy could otherwise hardly tell repeated layers apart."""

    def __init__(self, env: Env, steps: int) -> None:
        super().__init__(env)
        assert env.observation_space.shape is not None
        self._rows = DEPTH_GAIN * depth_inputs(steps)
        self.observation_space = Box(0, DEPTH_GAIN, (env.observation_space.shape[0] + DEPTH_INPUTS,), np.float32)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        step = round(observation[0] * (len(self._rows) - 1))
        return np.concatenate([observation, self._rows[step]], dtype=np.float32)


def depth_inputs(steps: int) -> np.ndarray:
    """A soft one-hot row for each step's depth. Its length is fixed, so a policy transfers between networks."""
    distances = (np.arange(steps)[:, None] + 0.5) / steps - (np.arange(DEPTH_INPUTS) + 0.5) / DEPTH_INPUTS
    bumps = np.maximum(1 - np.abs(distances) * min(steps, DEPTH_INPUTS), 0)
    return np.asarray(bumps / np.linalg.norm(bumps, axis=1, keepdims=True))


class Transition(NamedTuple):
    observation: np.ndarray
    action: np.ndarray
    reward: float
    next_observation: np.ndarray
    done: bool
    info: dict[str, Any]


class RecordTransitions(gymnasium.Wrapper[np.ndarray, np.ndarray, np.ndarray, np.ndarray]):
    """Appends the transitions of each finished episode to `episodes`, for a library that runs the loop itself."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.episodes: list[list[Transition]] = []

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        self._observation, info = self.env.reset(seed=seed, options=options)
        self._transitions: list[Transition] = []
        return self._observation, info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, done, truncated, info = self.env.step(action)
        self._transitions.append(Transition(self._observation, action, float(reward), observation, done, dict(info)))
        self._observation = observation
        self.episodes += [self._transitions] * done
        return observation, reward, done, truncated, info
