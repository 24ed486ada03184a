"""The hyperparameters of DDPG and SAC: around a prior, and cold as in AMC's paper."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hyperparameters:
    """Learning begins after `warm_up` episodes, with `updates` gradient steps after each.

    The deviation of the exploration is `noise` during the warm-up. It then falls by the factor `decay` with each
    episode, down to `min_noise`. SAC starts at `noise`, and its target entropy is that of `min_noise`.
    An episode explores at about `explored_steps` of its steps, and every `greedy_every`-th episode at none.
    """

    hidden: tuple[int, ...]
    learning_rate: float
    batch_size: int
    buffer_size: int
    tau: float
    warm_up: int
    updates: int
    noise: float
    decay: float
    min_noise: float
    explored_steps: int | None = None
    greedy_every: int | None = None


RESIDUAL = Hyperparameters(
    hidden=(64, 64),
    learning_rate=2e-3,
    batch_size=128,
    buffer_size=50_000,
    tau=0.1,
    warm_up=8,
    updates=16,
    noise=0.3,
    decay=0.99,
    min_noise=0.15,
    explored_steps=8,
    greedy_every=8,
)
# He et al. (2018), section 4. Their deviation of 0.5 is for ratios in [0, 1], and our actions span twice that.
COLD = Hyperparameters(
    hidden=(300, 300),
    learning_rate=1e-4,
    batch_size=64,
    buffer_size=2000,
    tau=0.01,
    warm_up=100,
    updates=16,
    noise=1.0,
    decay=0.99,
    min_noise=0.05,
)
