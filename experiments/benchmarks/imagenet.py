"""Trained ImageNet networks at 70% of their MACs, scored by top-1 agreement with the original on held-out images."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from amc_env import analyze
from amc_env.errors import InputError
from experiments.benchmarks.peer import torch_pruning_variants
from experiments.benchmarks.peer_heads import torch_pruning_transformer
from experiments.benchmarks.reference_evaluator import flops
from experiments.benchmarks.searches import run_search
from experiments.cli.source import Source, load_source_network
from models.data.image_files import read_image

# The model, its recovery, and whether it is also pruned with Torch-Pruning.
CASES = {
    "imagenet-resnet18": ("timm:resnet18.a1_in1k", "refit", True),
    "imagenet-resnet50": ("timm:resnet50.a1_in1k", "refit", False),
    "imagenet-mobilenet-refit": ("timm:mobilenetv3_small_100.lamb_in1k", "refit", False),
    "imagenet-mobilenet": ("timm:mobilenetv3_small_100.lamb_in1k", "distill", False),
    "imagenet-deit": ("timm:deit_tiny_patch16_224.fb_in1k", "distill", True),
}
BUDGET = 0.7
HELD_OUT_EVERY = 5
PEER_IMAGES = 256
HEADER = [
    "network and recovery",
    "analysis, s",
    "minutes",
    "peak GB",
    "MACs, %",
    "agreement, %",
    "Torch-Pruning's best",
]


def find_photographs(data: Path | None) -> Path:
    if data is None or not any((data / "imagenet-sample").glob("*/*")):
        raise InputError(
            "the ImageNet benchmarks need their data: give --data a folder with imagenet-sample/CLASS/IMAGE"
        )
    return data / "imagenet-sample"


def row(name: str, photographs: Path) -> list[str]:
    model_name, recovery, with_peer = CASES[name]
    files = sorted(photographs.glob("*/*"))
    held_out = files[::HELD_OUT_EVERY]
    searched = [file for file in files if file not in held_out]
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "data"), Path(scratch, "run")
        for file in files:  # every class keeps its folder, so that no label shifts
            (data / file.parent.name).mkdir(parents=True, exist_ok=True)
        for file in searched:
            (data / file.parent.name / file.name).symlink_to(file.resolve())
        flags = ["--model", model_name, "--data", str(data), "--budget", str(BUDGET), "--out", str(out)]
        seconds, gigabytes = run_search([*flags, "--recovery", recovery])
        pruned = torch.export.load(out / "model.pt2").module()

    network = load_source_network(Source(model_name))
    x, calibration = (
        torch.stack([network.preprocessing(read_image(str(file), 3)) for file in some])
        for some in (held_out, searched[:: len(searched) // PEER_IMAGES or 1][:PEER_IMAGES])
    )
    start = time.perf_counter()
    has_heads = any(group.has_heads for group in analyze(network.model, x[:1]).groups)
    analysis_seconds = time.perf_counter() - start
    scores = _scores(network.model, x)

    def agreement(model: Callable[[Tensor], Tensor]) -> float:
        return 100 * float((_scores(model, x).argmax(1) == scores.argmax(1)).float().mean())

    peer = "not run"
    if with_peer and has_heads:
        rival, label = torch_pruning_transformer(network.model, {"x": x[:2]}, BUDGET)
        peer = f"{agreement(rival):.1f} ({label})"
    elif with_peer:
        variants = torch_pruning_variants(network.model, calibration, BUDGET, scores.shape[1])
        peer = "{:.1f} ({})".format(*max((agreement(model), label) for label, model in variants))
    macs = 100 * flops(pruned, x[:2]) / flops(network.model, x[:2])
    metrics = analysis_seconds, seconds / 60, gigabytes, macs, agreement(pruned)
    return [f"{model_name}, {recovery}", *(f"{value:.1f}" for value in metrics), peer]


@torch.no_grad()
def _scores(model: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in x.split(16)])
