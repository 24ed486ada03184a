"""`schedule`: time each segment's possible stages, choose the cheapest, and keep them if the network gets faster."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves, tree_map_only

from amc_env.base.copying import copy_module, set_mode_, working_copy
from amc_env.data.batch import Batch
from amc_env.graph.export import Example, example_batch, run_checked
from amc_env.graph.layers import Layer
from amc_env.graph.trace import Ref, trace_network
from amc_env.latency.cache import LatencyCache, digest, machine
from amc_env.latency.timing import Timed, compare, time_interleaved, timed
from amc_env.scheduling.building import Staged, Target
from amc_env.scheduling.lanes import MAX_LANES
from amc_env.scheduling.scheduled import Scheduled
from amc_env.scheduling.stages import Stage, cheapest_order, concurrent_stages, mask_of
from amc_env.scheduling.units import Unit, find_units, merges, windows

SECONDS_PER_STAGE = 0.015
SECONDS_PER_COMPARISON = 1.0
# In each window, only this many concurrent stages are timed: those with the largest possible saving. The saving must
# also exceed the cost of dispatching work to another thread.
MAX_CONCURRENT = 16
DISPATCH_MS = 0.05
# A stage, or a whole network, replaces the simpler one only if it is faster by this share.
MIN_GAIN = 0.03


@dataclass(frozen=True)
class Schedule:
    """Versions of a network, each of which adds one optimisation to the one before.

    `folded` has its BatchNorms folded, and `channels_last` also uses that memory layout. `staged` also has `merges`
    merged stages and `concurrent` concurrent ones.

    A version is None if it changes the outputs, and all three are None if `folded` does. `channels_last` is also None
    for an export, for a network with no 4-d weights, or if it is not faster than `folded`. `staged` is also None if no
    stage is merged or concurrent.
    """

    original: nn.Module
    folded: nn.Module | None
    channels_last: nn.Module | None
    staged: nn.Module | None
    merges: int
    concurrent: int


def schedule(model: nn.Module, example: Example) -> nn.Module:
    """A module for inference that has the outputs of `model` in evaluation mode, and is at least as fast.

    It folds BatchNorms, uses the channels-last layout, merges sibling layers and runs branches concurrently. Each of
    these is kept only if it measures faster on `example`, on the model's device and with PyTorch's current number of
    threads. If none does, the result is a copy of `model`.
    """
    scheduler = Scheduler(model, example)
    return scheduler.fastest(scheduler.schedule())


class Scheduler:
    """Builds and times the versions of one network.

    `for_export` leaves out concurrency and the channels-last layout, which an exported file cannot hold.
    """

    def __init__(self, model: nn.Module, example: Example, for_export: bool = False) -> None:
        self._for_export = for_export
        self._original, traced = set_mode_(copy_module(model), False), example_batch(example)
        given = tuple(example) if isinstance(example, tuple | list) else (example,)
        like = next((t for t in (*model.parameters(), *tree_leaves(given)) if _is_float(t)), torch.empty(0))
        self._arguments = tree_map_only(Tensor, lambda value: value.detach().to(like.device), given)
        self._output = run_checked(self._original, Batch(self._arguments))
        trace = trace_network(working_copy(model), traced)
        if not trace.batched:  # `len(x)` in `forward` fixes the batch size, so trace again at the example's
            batch = next(len(value) for value in tree_leaves(given) if isinstance(value, Tensor) and value.ndim)
            trace = trace_network(working_copy(model), example_batch(example, batch))
        self._target = Target(trace, like.device, like.dtype)
        threads = torch.get_num_threads()
        self._lanes = 1 if for_export else MAX_LANES if like.is_cuda else min(threads, MAX_LANES)
        self._wait = partial(torch.accelerator.synchronize, like.device) if like.device.type != "cpu" else lambda: None
        device = torch.cuda.get_device_name(like.device) if like.is_cuda else like.device.type
        conditions = {"runtime": "stages", "version": str(torch.__version__), "threads": threads, "lanes": self._lanes}
        self.cache = LatencyCache({"processor": machine(), "device": device, "type": str(like.dtype), **conditions})

    @torch.no_grad()
    def schedule(self) -> Schedule:
        trace = self._target.trace
        parts = list(windows(find_units(trace), trace))
        in_order = [(window, self._in_order(window)) for window in parts]
        with torch.random.fork_rng(devices=[]):
            folded, channels_last = self._build_checked(self._target, in_order), None
            if folded is None:
                return Schedule(self._original, None, None, None, 0, 0)
            if not self._for_export and any(tensor.ndim == 4 for tensor in trace.state.values()):
                target = replace(self._target, layout=torch.channels_last)
                if (candidate := self._build_checked(target, in_order)) and self._is_faster(candidate, folded):
                    self._target, channels_last = target, candidate
            staged = list(self._stage_all(parts))
            counts = sum(stage.merged for _, stage in staged), sum(len(stage.lanes) > 1 for _, stage in staged)
            return Schedule(
                self._original,
                folded,
                channels_last,
                self._build_checked(self._target, staged) if any(counts) else None,
                *counts,
            )

    def fastest(self, found: Schedule) -> nn.Module:
        best = found.original
        with torch.random.fork_rng(devices=[]):
            for candidate in (found.channels_last or found.folded, found.staged):
                if candidate and self._is_faster(candidate, best):
                    best = candidate
        return best

    def _is_faster(self, candidate: nn.Module, incumbent: nn.Module) -> bool:
        timing = compare(
            self._timed(incumbent, self._arguments), self._timed(candidate, self._arguments), SECONDS_PER_COMPARISON
        )
        return timing.share < 1 - max(MIN_GAIN, timing.spread)

    def _stage_all(self, parts: Sequence[list[Unit]]) -> Iterator[tuple[list[Unit], Stage]]:
        """Choose each window's stages. The example is run through the windows, so each is timed on its real inputs."""
        values = dict(zip(self._target.trace.inputs, tree_leaves(self._arguments), strict=True))
        last_read = {name: index for index, window in enumerate(parts) for name in self._target.inputs(window)}
        for index, window in enumerate(parts):
            inputs, outputs = self._target.inputs(window), [unit.output for unit in window]
            module = self._target.build([(window, self._in_order(window))], inputs, outputs)
            values |= dict(zip(outputs, module(*(values[name] for name in inputs)), strict=True))
            yield from ((window, stage) for stage in self._stages(window, values))
            values = {name: value for name, value in values.items() if last_read.get(name, 0) > index}

    def _timed(self, module: nn.Module, arguments: Sequence[Any]) -> Timed:
        return timed(module, *arguments, wait=self._wait)

    @staticmethod
    def _in_order(window: Sequence[Unit]) -> Stage:
        return Stage((tuple(range(len(window))),))

    def _stages(self, window: Sequence[Unit], values: dict[str, Any]) -> list[Stage]:
        index = {unit.output: number for number, unit in enumerate(window)}
        needs = [mask_of([index[name] for name in unit.step.inputs if name in index]) for unit in window]
        singles = [Stage(((number,),)) for number in range(len(window))]
        candidates = [Stage((subset,), merged=True) for subset in merges(window)]
        is_chain = all(needs[number] >> (number - 1) for number in range(1, len(window)))
        if self._lanes > 1 and not is_chain:
            options = concurrent_stages(needs, self._measure(window, singles, values), self._lanes)
            best = sorted(options, key=lambda option: (-option[0], len(option[1].units)))[:MAX_CONCURRENT]
            candidates += [stage for saving, stage in best if saving > DISPATCH_MS]
        if not candidates:
            return [self._in_order(window)]
        costs = np.array(self._measure(window, singles + candidates, values))
        costs[len(singles) :] /= 1 - MIN_GAIN
        return cheapest_order(needs, singles + candidates, costs.tolist())

    def _measure(self, window: Sequence[Unit], stages: Sequence[Stage], values: dict[str, Any]) -> list[float]:
        """Each stage's milliseconds. The stages are compared with each other, so they are timed and cached as a set."""
        key = digest((self._describe(window, values), stages, self._target.layout))
        names = [f"{key} {number}" for number in range(len(stages))]
        if not self.cache.values.keys() >= set(names):
            subjects = []
            for stage in stages:
                units = [window[number] for number in stage.units]
                inputs = self._target.inputs(units)
                module = self._target.build([(window, stage)], inputs, [unit.output for unit in units])
                subjects.append(self._timed(module, [values[name] for name in inputs]))
            empty = self._timed(self._target.build([], [], []), [])
            overhead, *times = np.median(time_interleaved([empty, *subjects], SECONDS_PER_STAGE * len(subjects)), 0)
            self.cache.add({name: max(float(ms - overhead), 1e-4) for name, ms in zip(names, times, strict=True)})
        return [self.cache.values[name] for name in names]

    def _describe(self, window: Sequence[Unit], values: dict[str, Any]) -> list[Any]:
        """The window's operations and shapes, as a cache key. It has no names, so identical windows are timed once."""
        numbers: dict[str, int] = {}

        def anonymous(value: Any) -> Any:
            if not isinstance(value, Ref):
                return value
            shape = getattr(values.get(value.name), "shape", self._target.trace.shapes.get(value.name))
            return numbers.setdefault(value.name, len(numbers)), shape

        described = []
        for unit in window:
            operation = unit.step.operation if isinstance(unit.step, Layer) else unit.step
            arguments: Any = operation.args, operation.kwargs, Ref(unit.output)
            described.append(
                (operation.kind, map_aggregate(arguments, anonymous), unit.activation and unit.activation.kind)
            )
        return described

    def _build_checked(self, target: Target, staged: Staged) -> nn.Module | None:
        """The whole network as a module, or None if its outputs differ from the original's."""
        stages = target.build(staged, target.trace.inputs, target.trace.outputs)
        module = Scheduled(stages, self._original, self._arguments, self._output)
        return module if module.is_right_for(self._arguments) else None


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
