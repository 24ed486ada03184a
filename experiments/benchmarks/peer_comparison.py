"""Compare amc-prune with other tools on the same network and images, and extrapolate the time of AMC's protocol."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import torch
from matplotlib.figure import Figure
from stable_baselines3 import DDPG

from amc_env import PruningEnv
from experiments.benchmarks.agent_comparison import Measurement, prepare, run_agent
from experiments.benchmarks.peer import fastnas, torch_pruning_variants
from experiments.benchmarks.reference_evaluator import reference_for
from experiments.benchmarks.tables import mean_and_std
from experiments.cli.source import Source, load

# Each benchmark's MAC budgets. The table shows the first, and the plot shows all.
BUDGETS = {"peers-resnet20": (0.5, 0.3, 0.7), "peers-resnet56": (0.5,)}
AMC_IMAGES = 5000
AMC_EPISODES = 800
TIMED_EPISODES = 3
FASTNAS_IMAGES = 500
# DDPG runs first, which also warms the process up. It has no row, because `searches.py` measures the default search.
AGENTS = {"ddpg": "amc-prune, `ddpg`", "uniform": "amc-prune, `uniform`"}
HEADER = ["method", "MACs, %", "accuracy, %", "test passes", "seeds"]
AMC_HEADER = ["network", f"test passes for {AMC_EPISODES} episodes, extrapolated"]
PEER = "Torch-Pruning"
# results[method][budget] has one measurement for each seed.
Results = dict[str, dict[float, list[Measurement]]]


def measure(source: Source, budgets: Sequence[float], seeds: int) -> Results:
    results: Results = defaultdict(lambda: defaultdict(list))
    for seed in range(seeds):
        with TemporaryDirectory() as scratch:
            for budget in budgets:
                for method, run in _run_methods(source, budget, seed, Path(scratch)):
                    results[method][budget].append(run)
    return results


def rows(budget: float, results: Results) -> Iterator[list[str]]:
    for method, by_budget in results.items():
        if by_budget[budget] and method != AGENTS["ddpg"]:
            columns = zip(*map(astuple, by_budget[budget]), strict=True)
            yield [method, *(mean_and_std(column, 1) for column in columns), str(len(by_budget[budget]))]


def amc_row(source: Source, budget: float) -> list[str]:
    return [source.model, f"{_amc_seconds(source, budget) / reference_for(source).test_pass_seconds:.0f}"]


def plot(source: Source, results: Results, path: Path) -> None:
    curves = {name: results[name] for name in (*AGENTS.values(), "FastNAS")}
    curves[f"{PEER}, the best of ten"] = {
        budget: max(
            (by_budget[budget] for name, by_budget in results.items() if PEER in name and by_budget[budget]),
            key=lambda runs: mean(run.accuracy for run in runs),
        )
        for budget in results[AGENTS["ddpg"]]
    }
    figure = Figure(figsize=(6.4, 4), dpi=110, layout="tight")
    axes = figure.subplots()
    for (name, by_budget), marker in zip(curves.items(), "osD^", strict=True):
        points = [(mean(r.macs for r in runs), mean(r.accuracy for r in runs)) for runs in by_budget.values() if runs]
        axes.plot(*zip(*sorted(points), strict=True), marker=marker, label=name.replace("`", ""))
    axes.axhline(reference_for(source).original_accuracy, color="grey", linestyle=":", label="unpruned")
    axes.set(xlabel="MACs that remain, %", ylabel="test accuracy, %", title=f"{source.model}, no fine-tuning")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path)


def _run_methods(source: Source, budget: float, seed: int, scratch: Path) -> Iterator[tuple[str, Measurement]]:
    for agent, method in AGENTS.items():
        yield method, run_agent(source, budget, seed, agent)
    reference, setup = reference_for(source), prepare(source, budget, seed)[0]
    (images,), scored = setup.calibration.args, setup.splits.validation.samples[:FASTNAS_IMAGES]
    validation, classes = (scored.args[0], scored.target), setup.splits.validation.reference[0].shape[1]

    def pruned() -> Iterator[tuple[str, torch.nn.Module]]:
        for label, model in torch_pruning_variants(setup.model, images, budget, classes):
            yield f"{PEER}, {label}", model
        yield "FastNAS", fastnas(setup.model, images, validation, budget, scratch)

    start = time.perf_counter()
    for method, model in pruned():
        passes = (time.perf_counter() - start) / reference.test_pass_seconds
        yield method, Measurement(reference.macs(model), reference.accuracy(model), passes)
        start = time.perf_counter()


def _amc_seconds(source: Source, budget: float) -> float:
    """The extrapolated time of AMC's protocol: DDPG with no prior, on as many images and episodes as in the paper.

    The timed episodes fall in DDPG's warm-up, so they include no learning. They are scored after our proxy refit.
    """
    loaded = load(source, 2 * AMC_IMAGES)
    env = PruningEnv(loaded.model, loaded.train, budget, validation_images=AMC_IMAGES, episode_images=AMC_IMAGES)
    agent = DDPG("MlpPolicy", env, gamma=1.0, learning_starts=100 * len(env.groups), seed=0, device="cpu")
    start = time.perf_counter()
    agent.learn(TIMED_EPISODES * len(env.groups))
    return (time.perf_counter() - start) * AMC_EPISODES / TIMED_EPISODES
