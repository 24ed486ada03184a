"""DDPG and SAC from Stable-Baselines3: they choose each action from its observation, and learn from a replay buffer."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DDPG, SAC
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import Tensor

from agents.policies.agent import FixedActions, Policy
from agents.policies.critic import QuadraticDDPGPolicy, QuadraticSACPolicy
from agents.policies.exploration import ActorPolicy
from agents.policies.hyperparameters import COLD, RESIDUAL
from agents.policies.randomness import PrivateRandomness
from agents.policies.replay import EpisodeReplayBuffer, spread
from amc_env.wrappers import Env, Transition

# Under a new critic's curvature c, the weight w gives SAC a deviation of sqrt(w / 2c), which is about DDPG's noise.
FIRST_ENTROPY_WEIGHT = 0.25
# Where choices are coarse, small noise changes nothing. So a repeated plan widens the exploration, and a new one
# narrows it again.
WIDER, NARROWER, MAX_WIDENING = 1.3, 0.9, 3.0


def policy_for(name: str, has_prior: bool) -> tuple[Any, dict[str, Any]]:
    """The policy class of the algorithm `name`, and its keywords."""
    arguments = {"net_arch": list((RESIDUAL if has_prior else COLD).hidden), "optimizer_kwargs": {"fused": True}}
    if name == "ddpg":
        return QuadraticDDPGPolicy if has_prior else DDPG.policy_aliases["MlpPolicy"], arguments | {"n_critics": 1}
    return QuadraticSACPolicy if has_prior else SAC.policy_aliases["MlpPolicy"], arguments


class ActorCriticAgent:
    """`name` is "ddpg" or "sac", and an episode of `env` has `steps` steps. Nothing is discounted.

    The buffer holds the rewards as they were paid. Around a prior, `EpisodeReplayBuffer` gives the critic's targets.
    A cold critic's target is the sum of the episode's remaining rewards, which `VecNormalize` scales.
    """

    def __init__(self, name: str, env: Env, steps: int, has_prior: bool, seed: int) -> None:
        self.env, self._steps, self._has_prior = env, steps, has_prior
        self._settings = settings = RESIDUAL if has_prior else COLD
        self._generator, self._randomness = np.random.default_rng(seed), PrivateRandomness(seed)
        self._asked, self._returns, self._is_untried = 0, list[float](), False
        self._tried, self._widening = set[tuple[int, ...]](), 1.0
        self._normaliser = VecNormalize(DummyVecEnv([lambda: env]), norm_obs=False, clip_reward=math.inf, epsilon=0)
        policy, policy_arguments = policy_for(name, has_prior)
        arguments: dict[str, Any] = {key: getattr(settings, key) for key in ("learning_rate", "buffer_size", "tau")}
        arguments |= {"gamma": 1.0, "policy_kwargs": policy_arguments}
        if has_prior:
            arguments["replay_buffer_class"] = EpisodeReplayBuffer
            arguments["replay_buffer_kwargs"] = {"steps": steps, "advantage": self._advantage}
        else:
            arguments["n_steps"] = steps
        with self._randomness.in_use():
            if name == "ddpg":
                self.algorithm: Any = DDPG(policy, self._normaliser, device="cpu", **arguments)
                for actor in (self.algorithm.actor, self.algorithm.actor_target):
                    _start_at_(actor.mu[-2], 0.0)
            else:
                arguments["target_entropy"] = math.log(settings.min_noise * math.sqrt(2 * math.pi * math.e))
                arguments["ent_coef"] = f"auto_{FIRST_ENTROPY_WEIGHT}"
                self.algorithm = SAC(policy, self._normaliser, device="cpu", **arguments)
                _start_at_(self.algorithm.actor.mu, 0.0)
                _start_at_(self.algorithm.actor.log_std, math.log(settings.noise))
        self.algorithm.set_logger(Logger(None, []))

    def weights(self) -> dict[str, Tensor]:
        return dict(self.algorithm.policy.state_dict())

    def start_from(self, weights: Mapping[str, Tensor]) -> None:
        """`weights` may leave some of the networks out. The next episode runs the loaded policy without noise."""
        self.algorithm.policy.load_state_dict(self.weights() | dict(weights))
        self._is_untried = True

    def policy(self) -> Policy:
        settings, number = self._settings, self._asked
        self._asked += 1
        if self._has_prior and not number:
            return FixedActions([0.0] * self._steps)
        is_greedy = settings.greedy_every and number > settings.warm_up and (number + 1) % settings.greedy_every == 0
        share = 0 if is_greedy or self._is_untried else (settings.explored_steps or self._steps) / self._steps
        self._is_untried = False
        noise = self._noise(number) if isinstance(self.algorithm, DDPG) else None
        seed = int(self._generator.integers(2**32))
        return ActorPolicy(copy.deepcopy(self.algorithm.actor), noise, self._widening, share, seed)

    def learn(self, transitions: Sequence[Transition]) -> dict[str, float]:
        algorithm, settings = self.algorithm, self._settings
        for observation, action, reward, next_observation, done, _ in transitions:
            algorithm.replay_buffer.add(observation, next_observation, action, np.array(reward), np.array(done), [{}])
        self._returns.append(sum(transition.reward for transition in transitions))
        if self._has_prior and (plan := tuple(transitions[-1].info.get("widths", ()))):
            self._widening = min(max(self._widening * (WIDER if plan in self._tried else NARROWER), 1), MAX_WIDENING)
            self._tried.add(plan)
        metrics = {"train/exploration_offset": float(np.mean([abs(each.action.item()) for each in transitions]))}
        if isinstance(algorithm, DDPG):
            metrics["train/exploration_noise"] = self._noise(len(self._returns) - 1)
        else:
            metrics["train/exploration_entropy_weight"] = algorithm.log_ent_coef.exp().item()
        if len(self._returns) < settings.warm_up:
            return metrics
        if not self._has_prior and len(self._returns) == settings.warm_up:
            self._normalise_()
        with self._randomness.in_use(), torch.enable_grad():
            algorithm.train(gradient_steps=settings.updates, batch_size=settings.batch_size)
        losses = ("train/actor_loss", "train/critic_loss")
        return metrics | {name: float(algorithm.logger.name_to_value[name]) for name in losses}

    def _noise(self, number: int) -> float:
        settings = self._settings
        return max(settings.noise * settings.decay ** max(number - settings.warm_up, 0), settings.min_noise)

    def _advantage(self, observations: Tensor, actions: Tensor) -> Tensor:
        critics = self.algorithm.critic.q_networks
        return torch.stack([critic.parts(observations, actions)[1] for critic in critics]).mean(0)

    def _normalise_(self) -> None:
        """A cold agent's scale is set once. Its critic then starts at the mean return, which is AMC's baseline."""
        deviation = spread(np.array(self._returns))
        self._normaliser.ret_rms.var = np.array(deviation**2)
        for network in (*self.algorithm.critic.q_networks, *self.algorithm.critic_target.q_networks):
            _start_at_(network[-1], float(np.mean(self._returns) / deviation))


def _start_at_(layer: Any, value: float) -> None:
    torch.nn.init.zeros_(layer.weight)
    torch.nn.init.constant_(layer.bias, value)
