"""`Evaluator`: refits plans and scores them. Sensitivity probes, episodes and candidates all go through it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from torch import nn

from amc_env.base.pool import SERIAL, Pool
from amc_env.evaluation.episode_evaluator import EpisodeEvaluator
from amc_env.evaluation.metrics import Score
from amc_env.evaluation.scorer import Scorer
from amc_env.evaluation.splits import Split, Splits
from amc_env.recovery.proxy_refit import ProxyRefit
from amc_env.recovery.pruner import Pruner
from amc_env.recovery.recovered import Recovered
from amc_env.recovery.stepwise import Stages, StepwiseRefit
from amc_env.surgery.folded import FoldedNetwork
from amc_env.surgery.folding import Affine, Moments
from amc_env.surgery.plan import Plan


@dataclass(frozen=True)
class Evaluation:
    score: Score
    recovered: Recovered


class Evaluator:
    """Proxy scores are cached by plan and split, so searches at several budgets can share one evaluator.

    The work is done in `pool`. Without `refits`, a plan is only cut.
    """

    def __init__(
        self, original: nn.Module, pruner: Pruner, splits: Splits, pool: Pool = SERIAL, refits: bool = True
    ) -> None:
        self._cut_only = None if refits else partial(Recovered.cut_only, pruner.program)
        self.pruner, self.original, self.pool, self._splits = pruner, original, pool, splits
        self._scorers: dict[Split, Scorer] = {}
        self._scores: dict[tuple[Split, bool, bytes], Score] = {}

    @cached_property
    def episodes(self) -> EpisodeEvaluator:
        pruner, proxy_refit = self.pruner, None if self._cut_only else self.pruner.proxy_refit
        stages = Stages.of(pruner.program, pruner.space, pruner.calibration)
        start_refit = partial(StepwiseRefit, pruner.program, pruner.calibration, stages, proxy_refit)
        return self.pool.share(
            EpisodeEvaluator(pruner.plan, pruner.space.sizes, stages, start_refit, self._scorer("episode"))
        )

    def map(self, plans: Sequence[Plan], split: Split, is_rough: bool = False) -> list[Score]:
        """Each plan's score on `split` after the proxy refit or, if `is_rough`, after its first step alone."""
        keys, proxy_refit = [(split, is_rough, plan.digest()) for plan in plans], self.pruner.proxy_refit
        recover = self._cut_only or (partial(ProxyRefit.without_samples, proxy_refit) if is_rough else proxy_refit)
        missing = {key: plan for key, plan in zip(keys, plans, strict=True) if key not in self._scores}
        tasks = [partial(self._scorer(split).after, recover, plan) for plan in missing.values()]
        self._scores.update(zip(missing, self.pool.map(tasks), strict=True))
        return [self._scores[key] for key in keys]

    def measure_episode(self, levels: Sequence[int]) -> tuple[list[float], Score]:
        """The error after each step of the episode that chooses `levels`, and its score."""
        ((errors, score),) = self.pool.map([partial(self.episodes.measure, levels)])
        self.episodes.remember(levels, score, errors)
        return errors, score

    def refit(self, plans: Sequence[Plan], split: Split) -> Iterator[Evaluation]:
        """Each plan after the full refit, with its score on `split`. Without workers, each is computed on demand."""
        tasks = [partial(_refit, self._cut_only or self.pruner.refit, self._scorer(split), plan) for plan in plans]
        for plan, (score, weights, moments) in zip(plans, self.pool.map(tasks), strict=True):
            yield Evaluation(score, Recovered(FoldedNetwork(self.pruner.program, plan, weights=weights), moments))

    def recover(self, plan: Plan, sample_count: int | None = None) -> Recovered:
        """The full refit, on the first `sample_count` calibration samples, or on all."""
        return self._cut_only(plan) if self._cut_only else self.pruner.refit(plan, sample_count=sample_count)

    def _scorer(self, split: Split) -> Scorer:
        if split not in self._scorers:
            samples = self._splits[split]
            original = self.pool.share(self.original) if samples.task.user_metric or samples.needs_module else None
            self._scorers[split] = self.pool.share(Scorer(samples, original))
        return self._scorers[split]


def _refit(
    recover: Callable[[Plan], Recovered], scorer: Scorer, plan: Plan
) -> tuple[Score, dict[str, Affine], dict[str, Moments | None]]:
    """The network comes back as its weights, because a worker would otherwise send the whole program with it."""
    recovered = recover(plan)
    return scorer(recovered), recovered.network.weights, recovered.moments
