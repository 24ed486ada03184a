"""Ours beside other tools and AMC's published protocol, on the same network and images."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import torch
from matplotlib.figure import Figure
from stable_baselines3 import DDPG

from agents.settings import AGENTS
from amc_env import PruningEnv
from experiments.benchmarks.agent_comparison import Entry, ours, prepare
from experiments.benchmarks.peer import fastnas, peer_settings
from experiments.benchmarks.reference_evaluator import referee_of
from experiments.benchmarks.tables import spread
from experiments.cli.source import Source, load

# The network, and its budgets. The table is for the first, and the plot for all.
CASES = {"peers-resnet20": ("resnet20", (0.5, 0.3, 0.7)), "peers-resnet56": ("resnet56", (0.5,))}
AMC_IMAGES = 5000
AMC_EPISODES = 800
TIMED_EPISODES = 3
FASTNAS_IMAGES = 500
PLOTTED_AGENTS = ("ddpg", "uniform")
HEADER = ["method", "MACs, %", "accuracy, %", "test passes", "seeds"]
PEER = "Torch-Pruning"
# For each method and budget, an entry a seed.
Results = dict[str, dict[float, list[Entry]]]


def measure(source: Source, budgets: Sequence[float], seeds: int) -> Results:
    results: Results = defaultdict(lambda: defaultdict(list))
    for seed in range(seeds):
        with TemporaryDirectory() as scratch:
            for budget in budgets:
                agents = AGENTS if budget == budgets[0] else PLOTTED_AGENTS
                for method, entry in _entries(source, budget, seed, agents, Path(scratch)):
                    results[method][budget].append(entry)
    return results


def rows(source: Source, budget: float, results: Results) -> Iterator[list[str]]:
    for method, entries in results.items():
        if entries[budget]:
            columns = zip(*map(astuple, entries[budget]), strict=True)
            yield [method, *(spread(column, 1) for column in columns), str(len(entries[budget]))]
    passes = _amc_seconds(source, budget) / referee_of(source).test_pass
    yield ["AMC's protocol", "", "not run", f"{passes:.0f}, extrapolated from {TIMED_EPISODES} episodes", ""]


def plot(source: Source, results: Results, path: Path) -> None:
    curves = {name: results[name] for name in (*(f"amc-prune, `{agent}`" for agent in PLOTTED_AGENTS), "FastNAS")}
    curves[f"{PEER}, the best of ten"] = {
        budget: max(
            (entries[budget] for name, entries in results.items() if PEER in name and entries[budget]),
            key=lambda runs: mean(entry.accuracy for entry in runs),
        )
        for budget in results["amc-prune, `ddpg`"]
    }
    figure = Figure(figsize=(6.4, 4), dpi=110, layout="tight")
    axes = figure.subplots()
    for (name, entries), marker in zip(curves.items(), "osD^", strict=True):
        points = [(mean(e.macs for e in runs), mean(e.accuracy for e in runs)) for runs in entries.values() if runs]
        axes.plot(*zip(*sorted(points), strict=True), marker=marker, label=name.replace("`", ""))
    axes.axhline(referee_of(source).original, color="grey", linestyle=":", label="unpruned")
    axes.set(xlabel="MACs that remain, %", ylabel="test accuracy, %", title=f"{source.model}, no fine-tuning")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path)


def _entries(
    source: Source, budget: float, seed: int, agents: Iterable[str], scratch: Path
) -> Iterator[tuple[str, Entry]]:
    for agent in agents:
        yield f"amc-prune, `{agent}`", ours(source, budget, seed, agent)
    referee, setup = referee_of(source), prepare(source, budget, seed)[0]
    (images,), scored = setup.calibration.args, setup.splits.validation.samples[:FASTNAS_IMAGES]
    validation, classes = (scored.args[0], scored.target), setup.splits.validation.reference[0].shape[1]

    def pruned() -> Iterator[tuple[str, torch.nn.Module]]:
        for setting, model in peer_settings(setup.model, images, budget, classes):
            yield f"{PEER}, {setting}", model
        yield "FastNAS", fastnas(setup.model, images, validation, budget, scratch)

    start = time.perf_counter()
    for method, model in pruned():
        passes = (time.perf_counter() - start) / referee.test_pass
        yield method, Entry(referee.macs(model), referee.accuracy(model), passes)
        start = time.perf_counter()


def _amc_seconds(source: Source, budget: float) -> float:
    """A cold DDPG on the bare environment, scoring as many images an episode as the paper does.

    These episodes fall in its warm-up, so the time has no learning in it, and they use our quick recovery.
    """
    loaded = load(source, 2 * AMC_IMAGES)
    env = PruningEnv(loaded.model, loaded.train, budget, validation_images=AMC_IMAGES, episode_images=AMC_IMAGES)
    agent = DDPG("MlpPolicy", env, gamma=1.0, learning_starts=100 * len(env.groups), seed=0, device="cpu")
    start = time.perf_counter()
    agent.learn(TIMED_EPISODES * len(env.groups))
    return (time.perf_counter() - start) * AMC_EPISODES / TIMED_EPISODES
