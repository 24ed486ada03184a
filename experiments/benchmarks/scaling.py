"""How time and memory grow with ten times as many groups, and with ten times as much data."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from agents.loop.train import train
from agents.policies.registry import build_agent
from agents.settings import SearchSettings
from amc_env.evaluation.splits import Splits
from amc_env.problem.problem import prepare_problem
from amc_env.problem.setup import check_inputs
from amc_env.wall import Wall
from experiments.benchmarks.searches import run_search
from experiments.benchmarks.zoo import init_untrained_
from models.networks.resnet import ResNet

IMAGES = 64
EPISODES = 8
DEPTH_HEADER = ["network", "groups", "forward, s", "episode, s", "episode / forward", "time enforcing the budget, %"]
DATA_HEADER = ["images in the `.npz`", "file, GB", "seconds", "peak GB"]


def depth_rows() -> Iterator[list[str]]:
    """Untrained networks, with the same number of images at both depths. An episode includes DDPG's learning."""
    for depth in (56, 542):
        torch.manual_seed(0)
        x = torch.randn(4 * IMAGES, 3, 32, 32)
        model = init_untrained_(ResNet(3, 10, (depth - 2) // 6), x[:IMAGES])
        settings = SearchSettings(reward="divergence", episode_images=IMAGES, episodes=EPISODES)
        setup = check_inputs(model, x, settings)
        splits = Splits.of(setup.splits.validation, len(setup.splits.validation), IMAGES, probe_size=IMAGES // 4)
        defaults = replace(setup.defaults, proxy_samples=IMAGES // 2)
        problem = prepare_problem(replace(setup, splits=splits, defaults=defaults))
        training = train(problem, build_agent(problem, settings), range(EPISODES))
        episodes, forwards, walls, in_wall = [], [], [], _time_wall_steps_(problem.constraints.wall)
        for _ in range(EPISODES):
            in_wall.clear()
            start = time.perf_counter()
            next(training)
            finished = time.perf_counter()
            with torch.no_grad():
                model(x[:IMAGES])
            episodes.append(finished - start)
            walls.append(sum(in_wall))
            forwards.append(time.perf_counter() - finished)
        episode, forward, wall = map(np.median, (episodes, forwards, walls))
        metrics = (f"{forward:.2f}", f"{episode:.2f}", f"{episode / forward:.1f}", f"{100 * wall / episode:.1f}")
        yield [f"ResNet-{depth}", str(len(problem.analysis.groups)), *metrics]


def _time_wall_steps_(wall: Wall) -> list[float]:
    """Patch `wall.step` to append each call's seconds to the returned list. The environment and the agent call it."""
    seconds, step = [], wall.step

    def timed(chosen: Sequence[int], wanted: float) -> int:
        start = time.perf_counter()
        level = step(chosen, wanted)
        seconds.append(time.perf_counter() - start)
        return level

    wall.step = timed  # type: ignore[method-assign]
    return seconds


def data_rows() -> Iterator[list[str]]:
    """`amc search` end to end for the bundled ResNet, on random images."""
    for count in (200_000, 2_000_000):
        with tempfile.TemporaryDirectory() as scratch:
            file, generator = Path(scratch, "data.npz"), np.random.default_rng(0)
            np.savez(file, x=generator.integers(256, size=(count, 28, 28), dtype=np.uint8))
            flags = ["--model", "resnet", "--data", str(file), "--reward", "divergence", "--episodes", str(EPISODES)]
            seconds, gigabytes = run_search([*flags, "--recovery", "refit", "--out", str(Path(scratch, "run"))])
            yield [f"{count:,}", f"{file.stat().st_size / 1e9:.2f}", f"{seconds:.0f}", f"{gigabytes:.2f}"]
