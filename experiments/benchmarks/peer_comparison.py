"""Accuracy against time for amc-prune and other tools, and the extrapolated time of AMC's protocol."""

import copy
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from matplotlib.figure import Figure
from stable_baselines3 import DDPG
from torch import Tensor, nn

from agents import search
from amc_env import PruningEnv
from amc_env.data.samples import draw_split
from amc_env.settings import RecoverySettings
from experiments.benchmarks.peer import fastnas, fine_tune_for, torch_pruning_variants
from experiments.benchmarks.reference_evaluator import accuracy, reference_for
from experiments.benchmarks.tables import mean_and_std
from experiments.cli.source import Source, load

NAMES = ("peers-resnet20", "peers-resnet56")
BUDGET = 0.5
AMC_IMAGES = 5000
AMC_EPISODES = 800
TIMED_EPISODES = 3
# The other tools choose among their results on this many validation images.
PEER_IMAGES = 500
HEADER = ["method", "MACs, %", "accuracy, %", "test passes", "seeds"]
AMC_HEADER = ["network", f"test passes for {AMC_EPISODES} episodes, extrapolated"]
# results[tool, stage] has one measurement for each seed.


@dataclass(frozen=True)
class Measurement:
    """One pruned network: its MACs and accuracy in per cent, and the time that pruning took in test passes."""

    macs: float
    accuracy: float
    passes: float


Results = dict[tuple[str, str], list[Measurement]]


def measure(source: Source, seeds: int) -> Results:
    results: Results = defaultdict(list)
    for seed in range(seeds):
        for tool, stage, run in _run_tools(source, seed):
            results[tool, stage].append(run)
    return results


def rows(results: Results) -> Iterator[list[str]]:
    for (tool, stage), runs in results.items():
        columns = zip(*map(astuple, runs), strict=True)
        yield [f"{tool}, {stage}", *(mean_and_std(column, 1) for column in columns), str(len(runs))]


def amc_row(source: Source) -> list[str]:
    return [source.model, f"{_amc_seconds(source) / reference_for(source).test_pass_seconds:.0f}"]


def plot(source: Source, results: Results, path: Path) -> None:
    curves, original = defaultdict(list), reference_for(source).original_accuracy
    for (tool, _), runs in results.items():
        curves[tool].append((mean(run.passes for run in runs), mean(run.accuracy for run in runs)))
    figure = Figure(figsize=(6.4, 4), dpi=110, layout="tight")
    axes = figure.subplots()
    for (tool, points), marker in zip(curves.items(), "os^", strict=True):
        axes.plot(*zip(*sorted(points), strict=True), marker=marker, label=tool)
    axes.axhline(original, color="grey", linestyle=":", label="unpruned")
    axes.set(xlabel="time, test passes", ylabel="test accuracy, %", title=f"{source.model} at half its MACs")
    axes.set(xlim=(0, None), ylim=(original - 10, original + 0.5))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path)


def _run_tools(source: Source, seed: int) -> Iterator[tuple[str, str, Measurement]]:
    """Each other tool's network is fine-tuned for as long as our whole default search took, on top of its own time."""
    reference, loaded = reference_for(source), load(source, 2**31)

    def measured(model: nn.Module, seconds: float) -> Measurement:
        return Measurement(reference.macs(model), reference.accuracy(model), seconds / reference.test_pass_seconds)

    for recovery in ("refit", "distill"):
        start = time.perf_counter()
        model = search(loaded.model, loaded.train, BUDGET, recovery=recovery, seed=seed, quiet=True).model
        our_seconds = time.perf_counter() - start
        yield "amc-prune", f"`--recovery {recovery}`", measured(model, our_seconds)
    counts = RecoverySettings.calibration_images, RecoverySettings.validation_images
    calibration, validation, _ = draw_split(loaded.train, None, *counts, seed)
    scored = validation.args[0][:PEER_IMAGES], validation.target[:PEER_IMAGES]
    for tool, prune in (("Torch-Pruning", _best_of_torch_pruning), ("FastNAS", _fastnas)):
        model, seconds = prune(copy.deepcopy(loaded.model), calibration.args[0], scored)
        yield tool, "as pruned", measured(model, seconds)
        yield tool, "fine-tuned", measured(fine_tune_for(our_seconds, model, loaded.train, seed), seconds + our_seconds)


def _best_of_torch_pruning(model: nn.Module, images: Tensor, scored: tuple[Tensor, Tensor]) -> tuple[nn.Module, float]:
    """The variant with the best validation accuracy, and the mean time of one variant."""
    start = time.perf_counter()
    variants = [pruned for _, pruned in torch_pruning_variants(model, images[:512], BUDGET, int(scored[1].max()) + 1)]
    seconds = (time.perf_counter() - start) / len(variants)
    return max(variants, key=lambda pruned: accuracy(pruned, *scored)), seconds


def _fastnas(model: nn.Module, images: Tensor, scored: tuple[Tensor, Tensor]) -> tuple[nn.Module, float]:
    start = time.perf_counter()
    with TemporaryDirectory() as scratch:
        return fastnas(model, images, scored, BUDGET, Path(scratch)), time.perf_counter() - start


def _amc_seconds(source: Source) -> float:
    """The extrapolated time of AMC's protocol: DDPG with no prior, on as many images and episodes as in the paper.

    The timed episodes fall in DDPG's warm-up, so they include no learning. They are scored after our proxy refit.
    """
    loaded = load(source, 2 * AMC_IMAGES)
    env = PruningEnv(loaded.model, loaded.train, BUDGET, validation_images=AMC_IMAGES, episode_images=AMC_IMAGES)
    agent = DDPG("MlpPolicy", env, gamma=1.0, learning_starts=100 * len(env.groups), seed=0, device="cpu")
    start = time.perf_counter()
    agent.learn(TIMED_EPISODES * len(env.groups))
    return (time.perf_counter() - start) * AMC_EPISODES / TIMED_EPISODES
