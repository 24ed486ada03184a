"""Policies for DDPG and SAC whose critics are concave parabolas in the action (after Gu et al., 2016).

A search has about a hundred episodes. A general critic has no maximum until it has seen far more, and the actor then
runs to the end of its range. This one starts with its maximum at the prior, and only evidence moves it.
"""

from typing import Any

from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import Tensor, nn

# In deviations of the returns. A flatter parabola would send the actor far on little evidence.
MIN_CURVATURE = 0.3


class QuadraticQ(nn.Module):
    """Q(s, a) = v(s) + b(s) a - c(s) a^2, with c > 0. Its input is s with a appended."""

    def __init__(self, inputs: int, hidden: list[int]) -> None:
        super().__init__()
        self.layers = nn.Sequential(*create_mlp(inputs, 3, hidden))
        for tensor in self.layers[-1].parameters():
            nn.init.zeros_(tensor)

    def forward(self, inputs: Tensor) -> Tensor:
        value, advantage = self.parts(inputs[:, :-1], inputs[:, -1:])
        return value + advantage

    def parts(self, observations: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """v(s), and the action's advantage over the prior's action, which is 0."""
        value, slope, curvature = self.layers(observations).split(1, 1)
        return value, slope * actions - (MIN_CURVATURE + curvature.exp()) * actions.square()


def _with_quadratic_q(critic: ContinuousCritic, hidden: Any) -> ContinuousCritic:
    critic.q_networks = [QuadraticQ(critic.features_extractor.features_dim, hidden) for _ in critic.q_networks]
    for index, network in enumerate(critic.q_networks):
        critic.add_module(f"qf{index}", network)
    return critic


class QuadraticDDPGPolicy(TD3Policy):
    def make_critic(self, features_extractor: Any = None) -> ContinuousCritic:
        return _with_quadratic_q(super().make_critic(features_extractor), self.critic_kwargs["net_arch"])


class QuadraticSACPolicy(SACPolicy):
    def make_critic(self, features_extractor: Any = None) -> ContinuousCritic:
        return _with_quadratic_q(super().make_critic(features_extractor), self.critic_kwargs["net_arch"])
