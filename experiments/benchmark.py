"""Measure every figure in the docs, and print each beside its target."""

import importlib.util
import itertools
import os
import platform
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from agents.settings import AGENTS
from amc_env.errors import InputError, check_choice, check_whole_number
from amc_env.options import option
from experiments.benchmarks import imagenet, searches, wall, zoo
from experiments.command import Parser, fill, run_command

NAMES = (*searches.CASES, "wall", *zoo.LIBRARIES, *imagenet.CASES)
NEED_DATA = (*searches.CIFAR_CASES, *imagenet.CASES)


@dataclass(frozen=True)
class Benchmark:
    only: Sequence[str] = option(f"some of {', '.join(NAMES)} (default: all that have their data)", (), nargs="+")
    data: Path | None = option("a folder with cifar10/, checkpoints/ and imagenet-sample/", None, type=Path)
    agents: Sequence[str] = option("the agents to search with (default: ddpg)", (), nargs="+")
    seeds: int = option("runs of each search", 3)


def main(arguments: Sequence[str] | None = None) -> None:
    benchmark = fill(Benchmark, Parser("benchmark", __doc__, Benchmark).given(arguments))
    check_whole_number("--seeds", benchmark.seeds, 1)
    for name in benchmark.only:
        check_choice("benchmark", name, NAMES)
    for agent in benchmark.agents:
        check_choice("agent", agent, AGENTS)
    names = benchmark.only or [name for name in NAMES if benchmark.data or name not in NEED_DATA]
    sources = {name: searches.source_of(name, benchmark.data) for name in names if name in searches.CASES}
    heavy = [name for name in names if name in imagenet.CASES]
    libraries = [name for name in names if name in zoo.LIBRARIES]
    photographs = imagenet.find_photographs(benchmark.data) if heavy else Path()
    if (heavy or libraries) and not all(map(importlib.util.find_spec, ("timm", "torch_pruning"))):
        raise InputError("these benchmarks need timm and Torch-Pruning: run `pip install '.[benchmark]'`")

    print(f"{_processor()}, {torch.get_num_threads()} of {os.cpu_count()} threads, torch {torch.__version__}")
    if not benchmark.only and not benchmark.data:
        print(f"Left out for want of --data: {', '.join(NEED_DATA)}")
    if sources:
        _print_table(searches.HEADER, searches.rows(sources, benchmark.agents or ["ddpg"], benchmark.seeds))
    if "wall" in names:
        _print_table(wall.HEADER, wall.rows())
    if libraries:
        _print_table(zoo.HEADER, map(zoo.row, libraries))
    if heavy:
        _print_table(imagenet.HEADER, (imagenet.row(name, photographs) for name in heavy))


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print()
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(row), "|", flush=True)


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())


if __name__ == "__main__":
    sys.exit(run_command(main))
