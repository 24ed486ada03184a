"""The problems on which agents are compared, prepared once for each seed."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from agents.settings import SearchSettings
from amc_env.problem.problem import Problem, prepare_problem
from amc_env.problem.setup import Setup, check_inputs
from experiments.benchmarks.reference_evaluator import source_of
from experiments.benchmarks.text_models import CASES as TEXT_CASES
from experiments.benchmarks.text_models import find_files
from experiments.cli.source import Source, load


@dataclass(frozen=True)
class Case:
    """`network` names a CIFAR network or a text benchmark. A result is judged on `test_samples` of the test split."""

    network: str
    budget: float | str
    test_samples: int = 10_000
    max_length: int | None = None

    @property
    def label(self) -> str:
        return f"{self.network.partition('-')[0]}, {self.budget}"

    def source(self, data: Path | None, split: int = 0) -> Source:
        """For a text model, `split` 1 makes the test file the data."""
        if self.network not in TEXT_CASES:
            return source_of(self.network, data)
        model, file = TEXT_CASES[self.network].model, find_files(self.network, data)[split]
        return Source(f"hf:{model}", data=str(file), max_length=self.max_length)


CASES = {
    "agents": Case("resnet20", 0.3),
    "agents-resnet56": Case("resnet56", "latency=0.4"),
    "agents-resnet56-deep": Case("resnet56", "latency=0.25"),
    "agents-distilbert": Case("distilbert-20", 0.15),
    "agents-distilgpt2": Case("distilgpt2", 0.65, test_samples=128, max_length=128),
}


def set_up(source: Source, **keywords: Any) -> Setup:
    settings = SearchSettings.from_keywords(recovery="refit", **keywords)
    loaded = load(source, settings.calibration_images + settings.validation_images, settings.seed)
    return check_inputs(loaded.model, loaded.train, settings, loaded.validation)


@lru_cache(maxsize=1)
def prepare(source: Source, budget: float | str, seed: int) -> tuple[Setup, Problem]:
    setup = set_up(source, budget=budget, seed=seed)
    return setup, prepare_problem(setup)
