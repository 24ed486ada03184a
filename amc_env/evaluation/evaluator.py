"""All that scoring an episode takes, and no more, so that it can be sent to another process."""

import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from torch import nn

from amc_env.errors import MetricError
from amc_env.evaluation.metrics import Exam, Score
from amc_env.recovery.proxy_refit import ProxyRefit
from amc_env.recovery.recovered import Recovered
from amc_env.surgery.plan import Plan

Metric = Callable[[nn.Module], float]
# The user's metric, and the original that its modules are cut from.
OwnMetric = tuple[Metric, nn.Module]


@dataclass(frozen=True)
class Scorer:
    recover: ProxyRefit
    exam: Exam
    own: OwnMetric | None

    def __call__(self, plan: Plan) -> Score:
        return score_recovered(self.recover(plan), self.exam, self.own)


class RemoteScorer:
    """A worker. It lives here because its folder may hold the user's own `agents`."""

    def __init__(self) -> None:
        torch.set_num_threads(1)

    def load(self, packed: bytes) -> None:
        """`packed` comes from this search's driver, never from a file."""
        self._scorer = pickle.loads(packed)

    def score(self, plan: Plan) -> Score:
        return self._scorer(plan)


def score_recovered(recovered: Recovered, exam: Exam, own: OwnMetric | None) -> Score:
    score = exam.score(recovered.network.outputs)
    return score if own is None else Score(measure(own[0], recovered.as_module(own[1])), score.divergence)


def measure(evaluate: Metric, model: nn.Module) -> float:
    """The user's metric of a module that it is free to change."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # a metric that draws samples draws the same for every network
        value = evaluate(model.eval())
    value = value.item() if isinstance(value, torch.Tensor | np.ndarray) and math.prod(value.shape) == 1 else value
    if not isinstance(value, Real) or not math.isfinite(value):
        raise MetricError(f"the metric returned {value!r:.60}: return one finite number, higher for a better network")
    return float(value)
