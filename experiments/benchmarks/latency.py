"""Latency budgets: searches judged by a timing of their own, and the cost model's error."""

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
from experiments.benchmarks.reference_evaluator import referee_of
from experiments.benchmarks.tables import spread
from experiments.benchmarks.zoo import enliven
from experiments.cli.source import Source, load
from models.networks.resnet import ResNet

BUDGET = 0.6
TARGETS = {"onnx": "0.65, 90.5", "torch": "0.65, 90.3"}
MAC_BUDGETS = (0.5, 0.4, 0.35, 0.3, 0.25, 0.2, 0.15, 0.1, 0.07)
PLANS = 30
BURSTS, BURST = 30, 10
HEADER = ["runtime and budget", "latency", "MACs, %", "blocks dropped", "accuracy, %", "seeds", "target"]
MODEL_HEADER = [
    "network and runtime",
    "median error, % (target: 7)",
    "worst, %",
    "measurements",
    "seconds",
    "the second time",
]


def race(*calls: Callable[[], object]) -> list[float]:
    """Each call's median time over the first's, in alternating bursts. It shares no code with the search's clock."""
    rounds = []
    with torch.no_grad():
        for _ in range(BURSTS + 1):
            rounds.append([_burst(call) for call in calls])
    return [statistics.median(times[index] / times[0] for times in rounds[1:]) for index in range(len(calls))]


def _burst(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(BURST):
        call()
    return time.perf_counter() - start


class Judge:
    """Batch 1 on one thread. For ONNX it times the file that `export` writes, in a session with default options."""

    def __init__(self, original: nn.Module, x: Tensor, runtime: str) -> None:
        self._x, self._runtime = x[:1].clone(), runtime
        self._original = self._call(original, shipped=True)

    def share(self, model: nn.Module, shipped: bool = True) -> float:
        call, threads = self._call(model, shipped), torch.get_num_threads()
        torch.set_num_threads(1)
        share = race(self._original, call)[1]
        torch.set_num_threads(threads)
        return share

    def _call(self, model: nn.Module, shipped: bool) -> Callable[[], object]:
        if self._runtime == "torch":
            return lambda: model(self._x)
        import onnxruntime

        buffer = io.BytesIO()
        if shipped:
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
        for label, figures in _searches(source, seed):
            runs[label].append(figures)
    for label, entries in runs.items():
        columns = (
            spread(column, digits) for column, digits in zip(zip(*entries, strict=True), (3, 1, 1, 2), strict=True)
        )
        yield [label, *columns, str(seeds), TARGETS[label.split(",")[0]] if "latency" in label else "less accurate"]


def _searches(source: Source, seed: int) -> Iterator[tuple[str, tuple[float, ...]]]:
    """The rival has the sensitivity widths of the largest MAC budget that is as fast, or else of the least."""
    referee, usual = referee_of(source), SearchSettings(seed=seed)
    loaded = load(source, usual.calibration_images + usual.validation_images, seed)
    setup = check_inputs(loaded.model, loaded.train, replace(usual, keep_blocks=True), loaded.validation)
    counted, (x,), analysis = prepare_problem(setup), setup.calibration.args, setup.analysis
    pruner = counted.evaluator.pruner
    for runtime in reversed(RUNTIMES):
        judge, settings = Judge(loaded.model, x, runtime), replace(usual, budget=f"latency={BUDGET}", runtime=runtime)
        timed = check_inputs(loaded.model, loaded.train, settings, loaded.validation)
        result = Search(timed, settings, None, Progress(quiet=True)).run(None)
        share, model = judge.share(result.model), result.model
        yield (
            f"{runtime}, `latency={BUDGET}`",
            (share, referee.macs(model), len(result.dropped), referee.accuracy(model)),
        )
        for budget in MAC_BUDGETS:
            wall = build_wall(analysis, counted.constraints.wall.choices, Budget(macs=budget))
            plan = pruner.plan(greedy_levels(wall, counted.prior.sensitivities))
            if judge.share(pruner.proxy_refit(plan).as_module(loaded.model), shipped=False) <= share:
                break
        model = pruner.refit(plan).as_module(loaded.model)
        yield (
            f"{runtime}, MACs with `--keep-blocks`",
            (judge.share(model), referee.macs(model), 0, referee.accuracy(model)),
        )


def model_rows() -> Iterator[list[str]]:
    """Untrained networks. Each random plan takes every group's width from its choices, a dropped block among them."""
    from torchvision.models import mobilenet_v2

    torch.manual_seed(0)
    for name, network, side in (("ResNet-56", ResNet(3, 10, 9), 32), ("MobileNetV2", mobilenet_v2(), 224)):
        x = torch.randn(4, 3, side, side)
        analysis = analyze(network := enliven(network, x), x)
        choices, generator = choices_for(analysis, WidthSettings(), is_timed=True), np.random.default_rng(1)
        drawn = (np.array([generator.choice(options) for options in choices]) for _ in range(PLANS))
        plans = [(widths * (widths[analysis.gates] > 0)).tolist() for widths in drawn]
        for runtime in RUNTIMES:
            with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, {FOLDER_VARIABLE: cache}):
                start, profiler = time.perf_counter(), Profiler(network, Batch((x,)), LatencySettings(runtime))
                model = LatencyModel(analysis, choices, profiler)
                seconds, again = time.perf_counter() - start, LatencyModel(analysis, choices, profiler).cache.added
            errors = [100 * abs(model(plan) / profiler.time(analysis.dummy_model(plan)).share - 1) for plan in plans]
            counts = str(model.cache.added), f"{seconds:.0f}", str(again)
            yield [f"{name}, {runtime}", f"{statistics.median(errors):.1f}", f"{max(errors):.1f}", *counts]
