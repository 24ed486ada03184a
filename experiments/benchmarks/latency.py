"""Latency budgets: the searches' results under an independent timer, and the latency model's prediction error."""

import io
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from agents.searching import Search
from agents.settings import SearchSettings
from amc_env import Budget, analyze
from amc_env.analysis.choices import choices_for
from amc_env.base.progress import Progress
from amc_env.data.batch import Batch
from amc_env.deploy.onnx_export import checked_onnx
from amc_env.graph.export import suppress_output
from amc_env.latency.cache import FOLDER_VARIABLE
from amc_env.latency.model import LatencyModel
from amc_env.latency.profiler import Profiler
from amc_env.prior.allocation import greedy_levels
from amc_env.problem.build_wall import build_wall
from amc_env.problem.problem import prepare_problem
from amc_env.problem.setup import check_inputs
from amc_env.settings import RUNTIMES, LatencySettings, WidthSettings
from experiments.benchmarks.reference_evaluator import reference_for
from experiments.benchmarks.tables import mean_and_std
from experiments.benchmarks.zoo import init_untrained_
from experiments.cli.source import Source, load
from models.networks.resnet import ResNet

BUDGET = 0.6
MAC_BUDGETS = (0.5, 0.4, 0.35, 0.3, 0.25, 0.2, 0.15, 0.1, 0.07)
PLANS = 30
BURSTS, CALLS_PER_BURST = 30, 10
HEADER = ["runtime and budget", "latency", "MACs, %", "blocks dropped", "accuracy, %", "seeds"]
COST_MODEL_HEADER = [
    "network and runtime",
    "median error, %",
    "max error, %",
    "measurements",
    "seconds",
    "measurements, cached",
]


def relative_times(*calls: Callable[[], object]) -> list[float]:
    """For each call, the median of its time divided by the first call's time.

    The calls are timed in interleaved bursts, after one warm-up round. No code is shared with the search's profiler.
    """
    rounds = []
    with torch.no_grad():
        for _ in range(BURSTS + 1):
            rounds.append([_time_burst(call) for call in calls])
    return [statistics.median(times[index] / times[0] for times in rounds[1:]) for index in range(len(calls))]


def _time_burst(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(CALLS_PER_BURST):
        call()
    return time.perf_counter() - start


class ReferenceTimer:
    """Times networks against the original at batch 1 on one thread. ONNX Runtime otherwise has its default options."""

    def __init__(self, original: nn.Module, x: Tensor, runtime: str) -> None:
        self._x, self._runtime = x[:1].clone(), runtime
        self._original = self._call(original, as_exported=True)

    def share(self, model: nn.Module, as_exported: bool = True) -> float:
        """The latency of `model` divided by the original's.

        For ONNX, `as_exported` times the file that `amc export` writes. Otherwise a faster, unchecked export is timed.
        """
        call, threads = self._call(model, as_exported), torch.get_num_threads()
        torch.set_num_threads(1)
        share = relative_times(self._original, call)[1]
        torch.set_num_threads(threads)
        return share

    def _call(self, model: nn.Module, as_exported: bool) -> Callable[[], object]:
        if self._runtime == "torch":
            return lambda: model(self._x)
        import onnxruntime

        buffer = io.BytesIO()
        if as_exported:
            buffer.write(checked_onnx(model, Batch((self._x,)), None, None).SerializeToString())
        else:
            with suppress_output():
                torch.onnx.export(model, (self._x,), buffer, dynamo=False, input_names=["input"])  # type: ignore[arg-type]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(buffer.getvalue(), options)
        return lambda: session.run(None, {"input": self._x.numpy()})


def rows(source: Source, seeds: int) -> Iterator[list[str]]:
    runs: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    for seed in range(seeds):
        for label, metrics in _searches(source, seed):
            runs[label].append(metrics)
    for label, entries in runs.items():
        columns = (
            mean_and_std(column, digits)
            for column, digits in zip(zip(*entries, strict=True), (3, 1, 1, 2), strict=True)
        )
        yield [label, *columns, str(seeds)]


def _searches(source: Source, seed: int) -> Iterator[tuple[str, tuple[float, ...]]]:
    """For each runtime, a search under the latency budget, and a baseline that is pruned for MACs and keeps all blocks.

    The baseline is the sensitivity prior at the largest of `MAC_BUDGETS` that is as fast as the search's result. If
    none is, it takes the smallest.
    """
    reference, defaults = reference_for(source), SearchSettings(seed=seed, recovery="refit")
    loaded = load(source, defaults.calibration_images + defaults.validation_images, seed)
    setup = check_inputs(loaded.model, loaded.train, replace(defaults, keep_blocks=True), loaded.validation)
    macs_problem, (x,), analysis = prepare_problem(setup), setup.calibration.args, setup.analysis
    pruner = macs_problem.evaluator.pruner
    for runtime in reversed(RUNTIMES):
        timer = ReferenceTimer(loaded.model, x, runtime)
        settings = replace(defaults, budget=f"latency={BUDGET}", runtime=runtime)
        latency_setup = check_inputs(loaded.model, loaded.train, settings, loaded.validation)
        result = Search(latency_setup, settings, None, Progress(quiet=True)).run(None)
        share, model = timer.share(result.model), result.model
        yield (
            f"{runtime}, `latency={BUDGET}`",
            (share, reference.macs(model), len(result.dropped), reference.accuracy(model)),
        )
        for budget in MAC_BUDGETS:
            wall = build_wall(analysis, macs_problem.constraints.wall.choices, Budget(macs=budget))
            plan = pruner.plan(greedy_levels(wall, macs_problem.prior.sensitivities))
            if timer.share(pruner.proxy_refit(plan).as_module(loaded.model), as_exported=False) <= share:
                break
        model = pruner.refit(plan).as_module(loaded.model)
        yield (
            f"{runtime}, MACs with `--keep-blocks`",
            (timer.share(model), reference.macs(model), 0, reference.accuracy(model)),
        )


def cost_model_rows() -> Iterator[list[str]]:
    """Untrained networks. A random plan draws each level uniformly from its choices, so it may drop blocks."""
    from torchvision.models import mobilenet_v2

    torch.manual_seed(0)
    for name, network, side in (("ResNet-56", ResNet(3, 10, 9), 32), ("MobileNetV2", mobilenet_v2(), 224)):
        x = torch.randn(4, 3, side, side)
        analysis = analyze(network := init_untrained_(network, x), x)
        choices, generator = choices_for(analysis, WidthSettings(), is_timed=True), np.random.default_rng(1)
        drawn = (np.array([generator.choice(options) for options in choices]) for _ in range(PLANS))
        plans = [(levels * (levels[analysis.gates] > 0)).tolist() for levels in drawn]
        for runtime in RUNTIMES:
            with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, {FOLDER_VARIABLE: cache}):
                start, profiler = time.perf_counter(), Profiler(network, Batch((x,)), LatencySettings(runtime))
                model = LatencyModel(analysis, choices, profiler)
                seconds = time.perf_counter() - start
                added_again = LatencyModel(analysis, choices, profiler).cache.added
            errors = [100 * abs(model(plan) / profiler.time(analysis.dummy_model(plan)).share - 1) for plan in plans]
            counts = str(model.cache.added), f"{seconds:.0f}", str(added_again)
            yield [f"{name}, {runtime}", f"{statistics.median(errors):.1f}", f"{max(errors):.1f}", *counts]
