"""Torch-Pruning, as its README uses it, told only which layers are outputs."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from experiments.benchmarks.searches import flops

IMPORTANCES = ("L1", "L2", "LAMP", "Taylor", "FPGM")
BISECTIONS = 7


def peer_prune(
    model: nn.Module, x: Tensor, ratio: float, classes: int, importance: str = "L2", across: bool = False
) -> nn.Module:
    """A copy with `ratio` of its channels removed, in each layer or `across` the network. Taylor reads `grad`."""
    import torch_pruning

    kinds: Any = torch_pruning.importance
    scorer = {
        "L1": kinds.GroupMagnitudeImportance(p=1),
        "L2": kinds.GroupMagnitudeImportance(p=2),
        "LAMP": kinds.LAMPImportance(),
        "Taylor": kinds.GroupTaylorImportance(),
        "FPGM": kinds.FPGMImportance(),
    }[importance]
    pruned = copy.deepcopy(model)
    for theirs, ours in zip(pruned.parameters(), model.parameters(), strict=True):
        theirs.grad = None if ours.grad is None else ours.grad.clone()
    outputs = [m for m in pruned.modules() if isinstance(m, nn.Linear | nn.Conv2d) and len(m.weight) == classes]
    torch_pruning.pruner.BasePruner(
        pruned, x, importance=scorer, pruning_ratio=ratio, global_pruning=across, ignored_layers=outputs
    ).step()
    return pruned


def peer_settings(model: nn.Module, images: Tensor, budget: float, classes: int) -> Iterator[tuple[str, nn.Module]]:
    """Each importance, uniform and global, just under the budget, with BatchNorm re-estimated on `images`."""
    scores = model(images[:32])
    F.cross_entropy(scores, scores.argmax(1)).backward()
    example, whole = images[:1], flops(model, images[:1])
    for importance in IMPORTANCES:
        for across in (False, True):
            low, high, best = 0.0, 0.6, None
            for _ in range(BISECTIONS):
                middle = (low + high) / 2
                pruned = peer_prune(model, example, middle, classes, importance, across)
                if flops(pruned, example) <= budget * whole:
                    high, best = middle, pruned
                else:
                    low = middle
            if best is not None:
                torch.optim.swa_utils.update_bn(images.split(64), best)
                yield f"{importance}, {'global' if across else 'uniform'}", best.eval()
