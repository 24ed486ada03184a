"""From widths to a recovered network, for one network and one set of calibration samples."""

from collections.abc import Sequence

from torch import Tensor

from amc_env.analysis import Analysis
from amc_env.errors import InputError
from amc_env.plan import Plan
from amc_env.recovery.calibration import calibrate
from amc_env.recovery.quick import QuickRecovery
from amc_env.recovery.ranking import rank, reading_layers
from amc_env.recovery.recovered import Recovered
from amc_env.recovery.refit import refit


class Pruner:
    def __init__(self, analysis: Analysis, samples: Tensor, criterion: str) -> None:
        if not samples.isfinite().all():
            raise InputError("the data holds NaN or infinite values: remove those samples")
        self._program = program = analysis.program
        readers = {layer.name for group in analysis.groups for layer, _ in reading_layers(program, group)}
        calibration = calibrate(program, samples, readers)
        self.rankings = {group.name: rank(program, group, criterion, calibration) for group in analysis.groups}
        self._samples = calibration.samples
        self._quick = QuickRecovery(program, calibration)

    def plan(self, widths: Sequence[int]) -> Plan:
        orders = {name: ranking.order for name, ranking in self.rankings.items()}
        return Plan.from_orders(orders, dict(zip(orders, widths, strict=True)))

    def quick(self, widths: Sequence[int]) -> Recovered:
        return self._quick(self.plan(widths))

    def refit(self, widths: Sequence[int]) -> Recovered:
        return refit(self._program, self.plan(widths), self._samples)
