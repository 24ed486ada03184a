"""From widths to a recovered network, for one network and one set of calibration samples."""

from collections.abc import Sequence

from amc_env.analysis import Analysis
from amc_env.errors import InputError
from amc_env.inputs import Inputs, as_tuple
from amc_env.plan import Plan
from amc_env.recovery.calibration import MATCHING_SAMPLES, calibrate
from amc_env.recovery.quick import QuickRecovery
from amc_env.recovery.ranking import Ranker, reading_layers
from amc_env.recovery.recovered import Recovered
from amc_env.recovery.refit import ROUNDS, refit


class Pruner:
    def __init__(self, analysis: Analysis, samples: Inputs, criterion: str, matching: int = MATCHING_SAMPLES) -> None:
        if not all(chunk.isfinite().all() for part in as_tuple(samples) for chunk in part.split(64)):
            raise InputError("the data holds NaN or infinite values: remove those samples")
        self._analysis, program = analysis, analysis.program
        readers = {layer.name for group in analysis.groups for layer in reading_layers(program, group)}
        calibration = calibrate(program, samples, readers, matching)
        rank = Ranker(program, calibration, criterion)
        self.rankings = {group.name: rank(group) for group in analysis.groups}
        self._samples = calibration.samples
        self._quick = QuickRecovery(program, calibration)

    def plan(self, widths: Sequence[int]) -> Plan:
        orders = {name: ranking.order for name, ranking in self.rankings.items()}
        return Plan.from_orders(orders, widths, self._analysis.dropped(widths))

    def quick(self, widths: Sequence[int]) -> Recovered:
        return self._quick(self.plan(widths))

    def refit(self, widths: Sequence[int], rounds: int = ROUNDS) -> Recovered:
        self._quick.forget()  # the refit is the peak of memory, and comes after the episodes
        return refit(self._analysis.program, self.plan(widths), self._samples, rounds)
