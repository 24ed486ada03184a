"""`amc benchmark`: check that every chosen benchmark has its data and packages, then run them in turn."""

import importlib.util
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch

from amc_env.deploy import onnx_file
from amc_env.errors import InputError, check_choice, check_whole_number
from amc_env.latency.cache import processor
from experiments.benchmark import Benchmark
from experiments.benchmarks import (
    ablation,
    agent_comparison,
    branches,
    dense_outputs,
    detectors,
    families,
    imagenet,
    kills,
    latency,
    peer_comparison,
    problems,
    recovery,
    reported_cases,
    reuse,
    scaling,
    searches,
    stopping,
    text_models,
    wall,
    workers,
    zoo,
)
from experiments.benchmarks.reference_evaluator import is_bundled, source_of
from experiments.benchmarks.tables import report
from experiments.cli.benchmark_names import MORE_SEEDS, NETWORKS, SEEDS
from experiments.cli.command import fill

# By benchmark, the text benchmark whose model and files it needs.
TEXT = {name: name for name in text_models.CASES} | {"agents-distilgpt2": "distilgpt2"}
TEXT |= {f"{name}-distilbert": "distilbert-20" for name in ("agents", "reuse", "workers")}
NEED_DATA = [
    name
    for name, models in NETWORKS.items()
    if name in (*imagenet.CASES, *TEXT, "reported") or not all(map(is_bundled, models))
]
PACKAGES = {
    **dict.fromkeys(zoo.LIBRARIES, ("timm", "torch_pruning")),
    **{name: ("timm", "torch_pruning")[: 1 + with_peer] for name, (_, _, with_peer) in imagenet.CASES.items()},
    **dict.fromkeys(peer_comparison.NAMES, ("torch_pruning", "modelopt")),
    **dict.fromkeys(("latency", "cost-model"), onnx_file.PACKAGES),
    **dict.fromkeys(workers.CASES, ("ray",)),
    **dict.fromkeys(("reported", "detr", "families"), ("transformers",)),
    **dict.fromkeys(text_models.CASES, ("transformers", "torch_pruning", *onnx_file.PACKAGES)),
    **dict.fromkeys(TEXT.keys() - text_models.CASES.keys(), ("transformers",)),
    "workers-distilbert": ("transformers", "ray"),
    "yolo": ("ultralytics",),
}


def run(given: dict[str, Any]) -> None:
    benchmark = fill(Benchmark, given)
    if benchmark.seeds is not None:
        check_whole_number("--seeds", benchmark.seeds, 1)
    if benchmark.docs and not benchmark.docs.is_dir():
        raise InputError(f"{benchmark.docs} is not a folder: create it, or give --docs an existing folder")
    names = benchmark.only or [name for name in NETWORKS if benchmark.data or name not in NEED_DATA]
    for name in names:
        _check(name, benchmark.data)

    print(f"{processor()}, {torch.get_num_threads()} of {os.cpu_count()} threads, torch {torch.__version__}")
    if not benchmark.only and not benchmark.data:
        print(f"Skipped, because they need --data: {', '.join(NEED_DATA)}")
    for name in names:
        _run(name, benchmark)


def _check(name: str, data: Path | None) -> None:
    check_choice("benchmark", name, NETWORKS)
    for model in NETWORKS[name]:
        source_of(model, data)
    if name in imagenet.CASES:
        imagenet.find_photographs(data)
    if name in TEXT:
        text_models.find_files(TEXT[name], data)
    if name == "reported":
        reported_cases.find_cases(data)
    if name in ("detector", "divergence"):
        dense_outputs.check_examples()
    for package in PACKAGES.get(name, ()):
        if not importlib.util.find_spec(package):
            raise InputError(f"the {name} benchmark needs {package}: run `pip install '.[benchmark]'`")


def _run(name: str, benchmark: Benchmark) -> None:
    table, seeds = partial(report, docs=benchmark.docs), benchmark.seeds or MORE_SEEDS.get(name, SEEDS)
    sources = [source_of(model, benchmark.data) for model in NETWORKS[name]]
    if name in searches.FLAGS:
        table("searches", searches.HEADER, [searches.row(name, sources[0], seeds)])
    elif name in problems.CASES:
        table("agents", agent_comparison.HEADER, agent_comparison.rows(problems.CASES[name], benchmark.data, seeds))
    elif name == "stopping":
        table(name, stopping.HEADER, [stopping.row(sources[0], seeds)])
    elif name == "amc":
        table(name, ablation.SEARCH_HEADER, ablation.search_rows(sources[0], seeds))
    elif name == "ablation":
        table(name, ablation.REFIT_HEADER, ablation.refit_rows(sources[0], seeds))
    elif name in peer_comparison.NAMES:
        results = peer_comparison.measure(sources[0], seeds)
        table(name, peer_comparison.HEADER, peer_comparison.rows(results))
        if benchmark.docs:
            peer_comparison.plot(sources[0], results, benchmark.docs / f"{name}.png")
        if name == "peers-resnet20":
            table("amc-protocol", peer_comparison.AMC_HEADER, [peer_comparison.amc_row(sources[0])])
    elif name == "detector":
        table(name, dense_outputs.DETECTOR_HEADER, dense_outputs.detector_rows(seeds))
    elif name == "divergence":
        table(name, dense_outputs.RANKING_HEADER, dense_outputs.ranking_rows(seeds))
    elif name == "reported":
        table(name, reported_cases.HEADER, reported_cases.rows(reported_cases.find_cases(benchmark.data)))
    elif name == "analysis":
        table(name, reported_cases.ANALYSIS_HEADER, [reported_cases.analysis_row()])
    elif name in ("detection", *detectors.OTHERS):
        table("detectors", detectors.HEADER, detectors.rows(name))
    elif name in text_models.CASES:
        table("text", text_models.HEADER, [text_models.row(name, benchmark.data, seeds)])
    elif name == "families":
        table(name, families.HEADER, families.rows())
    elif name in reuse.TRANSFERS:
        table("reuse", reuse.HEADER, reuse.rows(name, benchmark.data, seeds))
    elif name == "latency":
        table(name, latency.HEADER, latency.rows(sources[0], seeds))
    elif name == "cost-model":
        table(name, latency.COST_MODEL_HEADER, latency.cost_model_rows())
    elif name == "schedule":
        table(name, branches.HEADER, branches.rows())
    elif name in recovery.IS_GRADUAL:
        table("finetune", recovery.FINETUNE_HEADER, [recovery.finetune_row(name, sources[0], seeds)])
    elif name == "max-drop":
        table(name, recovery.MAX_DROP_HEADER, recovery.max_drop_rows(sources[0], seeds))
    elif name in recovery.SPARSE:
        table("sparse", recovery.SPARSE_HEADER, [recovery.sparse_row(name, sources[0], seeds)])
    elif name == "kills":
        table(name, kills.HEADER, kills.rows())
    elif name in workers.CASES:
        runs = workers.measure(name, benchmark.data, seeds)
        table("workers", workers.HEADER, workers.rows(name, runs))
        table("workers-projected", workers.PROJECTED_HEADER, workers.projected_rows(name, runs))
    elif name == "scaling":
        table("depth", scaling.DEPTH_HEADER, scaling.depth_rows())
        table("data", scaling.DATA_HEADER, scaling.data_rows())
    elif name == "wall":
        table(name, wall.HEADER, wall.rows())
    elif name in zoo.LIBRARIES:
        table("zoo", zoo.HEADER, [zoo.row(name)])
    else:
        table("imagenet", imagenet.HEADER, [imagenet.row(name, imagenet.find_photographs(benchmark.data))])
