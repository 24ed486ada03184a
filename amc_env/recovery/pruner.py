"""`Pruner`: turns levels into plans, and plans into refitted networks."""

from collections.abc import Callable, Sequence
from functools import partial

from amc_env.analysis.analyze import Analysis
from amc_env.analysis.decisions import Decision
from amc_env.base.devices import retry_on_oom
from amc_env.base.pool import SERIAL, Pool
from amc_env.data.batch import Batch
from amc_env.data.value_checks import check_finite, overflow
from amc_env.recovery.calibration import MIN_SAMPLES, PROXY_SAMPLES, Calibration, calibrate, max_samples
from amc_env.recovery.proxy_refit import ProxyRefit
from amc_env.recovery.ranking import Ranker, Ranking
from amc_env.recovery.recovered import Recovered
from amc_env.recovery.refit import ROUNDS, refit
from amc_env.surgery.plan import Plan
from amc_env.surgery.skipping import skipping_padding


class Pruner:
    """The constructor is slow: it calibrates on `samples` and ranks every decision, in `pool`.

    `errors[i][level]` is decision i's relative reconstruction error at that level: see `Ranking`. `plan(levels)` is
    the plan that keeps the best channels.
    """

    def __init__(
        self, analysis: Analysis, samples: Batch, criterion: str, proxy_count: int = PROXY_SAMPLES, pool: Pool = SERIAL
    ) -> None:
        check_finite(samples, "the data")
        self.space, program = analysis.space, pool.share(skipping_padding(analysis.program, samples))
        affected = {layer.name for decision in analysis.decisions for layer in decision.affected_layers(program)}
        sparse = {decision.name for decision in analysis.decisions if decision.kind == "sparsity"}

        def calibrate_on(count: int) -> tuple[Batch, Calibration]:
            some = samples[:count].to(program.device)
            return some, calibrate(program, some, affected, proxy_count, sparse, pool)

        count = min(len(samples), max_samples(program))
        self._samples, calibration = retry_on_oom(calibrate_on, count, MIN_SAMPLES, "the calibration")
        if not all(statistics.gram.isfinite().all() for statistics in calibration.inputs.values()):
            raise overflow(samples)
        self.program, self.calibration = program, pool.share(calibration)
        ranker = pool.share(Ranker(program, calibration, criterion))
        rankings = list(pool.map([partial(_rank, ranker, decision) for decision in analysis.decisions]))
        orders = {d.name: ranking.order for d, ranking in zip(analysis.decisions, rankings, strict=True)}
        self.plan: Callable[[Sequence[int]], Plan] = pool.share(partial(self.space.plan, orders=orders))
        self.errors = [ranking.errors for ranking in rankings]
        self.proxy_refit = pool.share(ProxyRefit(program, calibration))

    def refit(self, plan: Plan, rounds: int = ROUNDS, sample_count: int | None = None) -> Recovered:
        """The full refit, on the first `sample_count` calibration samples, or on all."""
        self.proxy_refit.clear_cache()  # the full refit is the peak of a search's memory use
        return retry_on_oom(
            lambda count: refit(self.program, plan, self._samples[:count], self.calibration.row_weights, rounds),
            min(sample_count or len(self._samples), len(self._samples)),
            MIN_SAMPLES,
            "the refit",
        )

    def free_proxy_refit_(self) -> None:
        """Free the calibration's statistics, which can outweigh the network. Only `plan` and `refit` work after it."""
        self.calibration.inputs.clear()
        self.calibration.targets.clear()


def _rank(ranker: Ranker, decision: Decision) -> Ranking:
    return ranker.rank(decision)
