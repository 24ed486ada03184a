"""`Pruner`: turns levels into plans, and plans into refitted networks."""

from collections.abc import Sequence

from amc_env.analysis.analyze import Analysis
from amc_env.base.devices import retry_on_oom
from amc_env.data.batch import Batch
from amc_env.errors import InputError
from amc_env.recovery.calibration import MIN_SAMPLES, PROXY_SAMPLES, Calibration, calibrate, max_samples
from amc_env.recovery.proxy_refit import ProxyRefit
from amc_env.recovery.ranking import Ranker
from amc_env.recovery.recovered import Recovered
from amc_env.recovery.refit import ROUNDS, refit
from amc_env.surgery.plan import Plan


class Pruner:
    """The constructor is slow: it calibrates on `samples` and ranks every decision.

    `errors[i][level]` is decision i's relative reconstruction error at that level: see `Ranking`.
    """

    def __init__(self, analysis: Analysis, samples: Batch, criterion: str, proxy_count: int = PROXY_SAMPLES) -> None:
        if not all(tensor.isfinite().all() for chunk in samples.split(64) for tensor in chunk.tensors):
            raise InputError("the data holds NaN or infinite values: remove those samples")
        self._analysis = analysis
        self.program = program = analysis.program
        affected = {layer.name for decision in analysis.decisions for layer in decision.affected_layers(program)}
        sparse = {decision.name for decision in analysis.decisions if decision.kind == "sparsity"}

        def calibrate_on(count: int) -> tuple[Batch, Calibration]:
            some = samples[: min(count, max_samples(program))].to(program.device)
            return some, calibrate(program, some, affected, proxy_count, sparse)

        self._samples, calibration = retry_on_oom(calibrate_on, len(samples), MIN_SAMPLES)
        ranker = Ranker(program, calibration, criterion)
        rankings = {decision.name: ranker.rank(decision) for decision in analysis.decisions}
        self._orders = {name: ranking.order for name, ranking in rankings.items()}
        self.errors = [ranking.errors for ranking in rankings.values()]
        self.proxy_refit = ProxyRefit(program, calibration)

    def plan(self, levels: Sequence[int]) -> Plan:
        return self._analysis.plan(levels, self._orders)

    def refit(self, plan: Plan, rounds: int = ROUNDS, sample_count: int | None = None) -> Recovered:
        """The full refit, on the first `sample_count` calibration samples, or on all."""
        self.proxy_refit.clear_cache()  # the full refit is the peak of a search's memory use
        return retry_on_oom(
            lambda count: refit(self.program, plan, self._samples[:count], rounds),
            sample_count or len(self._samples),
            MIN_SAMPLES,
        )
