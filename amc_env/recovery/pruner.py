"""From widths to a recovered network, for one network and one set of calibration samples."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from amc_env.analysis.analyze import Analysis
from amc_env.base.devices import retry_on_oom, to_device
from amc_env.data.batch import Inputs, as_tuple, count, take
from amc_env.errors import InputError
from amc_env.recovery.calibration import MATCHING_SAMPLES, MIN_SAMPLES, Calibration, calibrate
from amc_env.recovery.proxy_refit import ProxyRefit
from amc_env.recovery.ranking import Ranker, consumers_of, sparse_losses
from amc_env.recovery.recovered import Recovered
from amc_env.recovery.refit import ROUNDS, refit
from amc_env.surgery.plan import Plan


class Pruner:
    """`losses[g][w]` is the share of its fit that group g loses at width w."""

    def __init__(self, analysis: Analysis, samples: Inputs, criterion: str, matching: int = MATCHING_SAMPLES) -> None:
        if not all(chunk.isfinite().all() for part in as_tuple(samples) for chunk in part.split(64)):
            raise InputError("the data holds NaN or infinite values: remove those samples")
        self._analysis, program = analysis, analysis.program
        self._orders: dict[str, Tensor] = {}
        if analysis.pattern:
            calibration = self._calibrate(samples, [group.name for group in analysis.groups], matching)
            self.losses: list[np.ndarray] = sparse_losses(analysis, calibration)
        else:
            consumers = {layer.name for group in analysis.groups for layer in consumers_of(program, group)}
            calibration = self._calibrate(samples, consumers, matching)
            rankings = list(map(Ranker(program, calibration, criterion), analysis.groups))
            self._orders = {group.name: ranking.order for group, ranking in zip(analysis.groups, rankings, strict=True)}
            self.losses = [ranking.losses.numpy() for ranking in rankings]
        self._samples = calibration.samples
        # A copy, since a slice would be sent to a worker with all that it is a slice of.
        matched = take(self._samples, torch.arange(count(calibration.matching_samples)))
        self.quick_recovery = ProxyRefit(program, replace(calibration, samples=matched, matching_samples=matched))

    def plan(self, widths: Sequence[int]) -> Plan:
        return self._analysis.plan(widths, self._orders)

    def quick(self, widths: Sequence[int]) -> Recovered:
        return self.quick_recovery(self.plan(widths))

    def refit(self, widths: Sequence[int], rounds: int = ROUNDS, images: int | None = None) -> Recovered:
        self.quick_recovery.forget()  # the refit is the peak of memory, and comes after the episodes
        return retry_on_oom(
            lambda size: refit(self._analysis.program, self.plan(widths), take(self._samples, slice(size)), rounds),
            images or count(self._samples),
            MIN_SAMPLES,
        )

    def _calibrate(self, samples: Inputs, consumers: Collection[str], matching: int) -> Calibration:
        program = self._analysis.program
        return retry_on_oom(
            lambda size: calibrate(program, to_device(take(samples, slice(size)), program.device), consumers, matching),
            count(samples),
            MIN_SAMPLES,
        )
