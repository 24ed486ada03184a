"""`Evaluator`: refits plans and scores them. Sensitivity probes, episodes and candidates all go through it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Protocol

from torch import nn

from amc_env.evaluation.evaluation_set import EvaluationSet
from amc_env.evaluation.metrics import Score
from amc_env.evaluation.splits import Split, Splits
from amc_env.recovery.pruner import Pruner
from amc_env.recovery.recovered import Recovered
from amc_env.surgery.plan import Plan

Fidelity = Literal["proxy", "full"]


@dataclass(frozen=True)
class Evaluation:
    """`recovered` is the refitted network. Only the "full" fidelity gives one."""

    score: Score
    recovered: Recovered | None = None


@dataclass(frozen=True)
class ProxyScorer:
    """Scores a plan after the proxy refit. It holds only what that takes, because it is sent to the workers.

    `original` is the module that pruned copies are made from. It is None if only the trace is run.
    """

    proxy_refit: Callable[[Plan], Recovered]
    samples: EvaluationSet
    original: nn.Module | None

    def __call__(self, plan: Plan) -> Score:
        return _score(self.proxy_refit(plan), self.samples, self.original)

    def compact(self) -> "ProxyScorer":
        return replace(self, samples=self.samples.clone())


class Pool(Protocol):
    def map(self, scorer: ProxyScorer, plans: Sequence[Plan]) -> list[Score]:
        """`scorer(plan)` for each plan, computed in other processes."""


class Evaluator:
    """Proxy scores are cached by plan and split, so searches at several budgets can share one evaluator.

    With a `pool`, episodes are scored there. The other splits are scored in this process. Without
    `refits`, a plan is only cut, at either fidelity.
    """

    def __init__(
        self, original: nn.Module, pruner: Pruner, splits: Splits, pool: Pool | None = None, refits: bool = True
    ) -> None:
        self._cut_only = None if refits else partial(Recovered.cut_only, pruner.program)
        self.pruner, self.original, self._splits, self._pool = pruner, original, splits, pool
        self._scores: dict[tuple[Split, bytes], Score] = {}

    def map(self, plans: Sequence[Plan], split: Split, fidelity: Fidelity = "proxy") -> list[Evaluation]:
        """Recover each plan by the proxy refit or the full refit, and score it on `split`."""
        samples = self._splits[split]
        if fidelity == "full":
            return [self._refit(plan, samples) for plan in plans]
        keys = [(split, plan.digest()) for plan in plans]
        if missing := {key: plan for key, plan in zip(keys, plans, strict=True) if key not in self._scores}:
            recover = self._cut_only or self.pruner.proxy_refit
            needs_original = samples.task.user_metric or samples.needs_module
            scorer = ProxyScorer(recover, samples, self.original if needs_original else None)
            new = list(missing.values())
            scores = self._pool.map(scorer, new) if self._pool and split == "episode" else map(scorer, new)
            self._scores.update(zip(missing, scores, strict=True))
        return [Evaluation(self._scores[key]) for key in keys]

    def recover(self, plan: Plan, sample_count: int | None = None) -> Recovered:
        """The full refit, on the first `sample_count` calibration samples, or on all."""
        return self._cut_only(plan) if self._cut_only else self.pruner.refit(plan, sample_count=sample_count)

    def cache_score(self, plan: Plan, split: Split, score: Score) -> None:
        """Record a proxy score that is already known, as from the log of a resumed run."""
        self._scores[split, plan.digest()] = score

    def _refit(self, plan: Plan, samples: EvaluationSet) -> Evaluation:
        recovered = self.recover(plan)
        return Evaluation(_score(recovered, samples, self.original), recovered)


def _score(recovered: Recovered, samples: EvaluationSet, original: nn.Module | None) -> Score:
    def as_module() -> nn.Module:
        assert original is not None
        return recovered.as_module(original)

    return samples.score(recovered.network.outputs, as_module)
