"""The detector and the U-Net of docs/examples: what a search keeps of their metric, and how well divergence ranks."""

import runpy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor, nn

from agents import search
from amc_env.errors import InputError
from amc_env.problem.problem import build_evaluator
from amc_env.problem.setup import check_inputs
from amc_env.settings import DIVERGENCES, ProblemSettings
from experiments.benchmarks.tables import mean_and_std

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
IMAGES = 1000
BUDGETS = (0.7, 0.3)
PLANS = 50
DETECTOR_HEADER = ["budget", "AP50 before, %", "`--recovery refit`", "`--recovery distill`", "seeds"]
RANKING_HEADER = ["network and metric", *(f"`--divergence {name}`" for name in DIVERGENCES), "seeds"]


@dataclass(frozen=True)
class Example:
    """A trained network, its unlabelled images, and its metric on validation images and on test images."""

    model: nn.Module
    images: Tensor
    validate: Callable[[Callable[[Tensor], Tensor]], float]
    test: Callable[[Callable[[Tensor], Tensor]], float]


def check_examples() -> None:
    if not EXAMPLES.is_dir():
        raise InputError("this benchmark needs docs/examples: run it in a checkout of amc-prune")


@cache
def _detector() -> Example:
    code = runpy.run_path(str(EXAMPLES / "detector.py"))
    torch.manual_seed(0)
    model = code["train"](code["Detector"]()).requires_grad_(False)
    (images, _), (test, test_truth), (x, truth) = (code["scenes"](IMAGES, part) for part in ("train", "test", "train"))
    ap50 = code["ap50"]
    return Example(
        model, images, lambda network: ap50(network(x), truth), lambda network: ap50(network(test), test_truth)
    )


def _unet() -> Example:
    code = runpy.run_path(str(EXAMPLES / "unet.py"))
    torch.manual_seed(0)
    model, overlap = code["train"](code["UNet"]()), code["overlap"]
    (images, _), validation, test = (code["discs"](IMAGES) for _ in range(3))
    return Example(
        model, images, lambda network: overlap(network, *validation), lambda network: overlap(network, *test)
    )


def detector_rows(seeds: int) -> Iterator[list[str]]:
    example = _detector()

    def ap50(budget: float, recovery: str, seed: int) -> float:
        result = search(
            example.model, example.images, budget, reward="divergence", recovery=recovery, seed=seed, quiet=True
        )
        return 100 * example.test(result.model)

    for budget in BUDGETS:
        columns = ([ap50(budget, recovery, seed) for seed in range(seeds)] for recovery in ("refit", "distill"))
        before = f"{100 * example.test(example.model):.1f}"
        yield [f"{budget:.0%}", before, *(mean_and_std(column, 1) for column in columns), str(seeds)]


def ranking_rows(seeds: int) -> Iterator[list[str]]:
    for name, example in (("detector, AP50", _detector()), ("U-Net, IoU", _unet())):
        columns = zip(*(_correlations(example, seed) for seed in range(seeds)), strict=True)
        yield [name, *(mean_and_std(column, 2) for column in columns), str(seeds)]


def _correlations(example: Example, seed: int) -> list[float]:
    """For each kind of divergence, Spearman's correlation of its negative with the metric, over random plans."""
    generator, metrics, divergences = np.random.default_rng(seed), [], []
    setups = [
        check_inputs(
            example.model, example.images, ProblemSettings(budget=1.0, reward="divergence", divergence=name, seed=seed)
        )
        for name in DIVERGENCES
    ]
    pruner, sizes = build_evaluator(setups[0]).pruner, setups[0].analysis.sizes
    for _ in range(PLANS):
        ratios = np.where(generator.random(len(sizes)) < 0.5, 1, generator.uniform(0.3, 0.9, len(sizes)))
        network = pruner.proxy_refit(pruner.plan((ratios * sizes).round().astype(int).tolist())).network
        metrics.append(example.validate(network))
        episodes = (setup.splits.episode for setup in setups)
        divergences.append([each.score_predictions(each.predict(network.outputs)).divergence for each in episodes])
    return [-float(spearmanr(column, metrics).statistic) for column in zip(*divergences, strict=True)]
