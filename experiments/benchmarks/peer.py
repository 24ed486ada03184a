"""Other tools, as their documentation uses them."""

import contextlib
import copy
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amc_env import analyze
from experiments.benchmarks.reference_evaluator import accuracy, flops

IMPORTANCES = ("L1", "L2", "LAMP", "Taylor", "FPGM")
BISECTIONS = 8
# FastNAS's own divisor of 32 would leave a 16-channel layer no choice.
FASTNAS_DIVISOR = 4
FASTNAS_BATCHES = 50
FASTNAS_BATCH = 16


def peer_prune(
    model: nn.Module,
    x: Tensor,
    ratio: float,
    classes: int,
    importance: str = "L2",
    across: bool = False,
    spared: Collection[str] = (),
) -> nn.Module:
    """A copy with `ratio` of its channels removed, in each layer or `across` the network.

    Torch-Pruning is told which layers are outputs, and to leave the `spared` ones whole. Taylor reads `grad`.
    """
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
    outputs += [module for name, module in pruned.named_modules() if name in spared]
    torch_pruning.pruner.BasePruner(
        pruned, x, importance=scorer, pruning_ratio=ratio, global_pruning=across, ignored_layers=outputs
    ).step()
    return pruned


def peer_settings(model: nn.Module, images: Tensor, budget: float, classes: int) -> Iterator[tuple[str, nn.Module]]:
    """Each importance, uniform and global, just under the budget, with BatchNorm re-estimated on `images`."""
    model = copy.deepcopy(model).requires_grad_()
    scores = model(images[:32])
    F.cross_entropy(scores, scores.argmax(1)).backward()
    example, whole = images[:1], flops(model, images[:1])
    # Its result does not run if it cuts a shortcut that is padded with zeros, so it is told of our locks.
    spared = {name for group in analyze(model, example).locked for name in group.producers}
    for importance in IMPORTANCES:
        for across in (False, True):
            low, high, best = 0.0, 0.9, None
            for _ in range(BISECTIONS):
                middle = (low + high) / 2
                pruned = peer_prune(model, example, middle, classes, importance, across, spared)
                if flops(pruned, example) <= budget * whole:
                    high, best = middle, pruned
                else:
                    low = middle
            if best is not None:
                torch.optim.swa_utils.update_bn(images.split(64), best)
                yield f"{importance}, {'global' if across else 'uniform'}", best.eval()


def fastnas(
    model: nn.Module, images: Tensor, validation: tuple[Tensor, Tensor], budget: float, scratch: Path
) -> nn.Module:
    """NVIDIA ModelOpt's search. Its sensitivities are kept in `scratch`, where another budget finds them."""
    from modelopt.torch import prune

    space = prune.fastnas.FastNASConfig()
    space["nn.Conv2d"]["*"]["channel_divisor"] = space["nn.BatchNorm2d"]["*"]["feature_divisor"] = FASTNAS_DIVISOR
    config = {
        "data_loader": [(batch,) for batch in images.split(FASTNAS_BATCH)[:FASTNAS_BATCHES]],
        "collect_func": lambda batch: batch[0],
        "score_func": lambda candidate: accuracy(candidate, *validation),
        "checkpoint": str(scratch / "fastnas.pth"),
        "verbose": False,
    }
    with contextlib.redirect_stdout(sys.stderr):
        pruned, _ = prune.prune(
            copy.deepcopy(model), [("fastnas", space)], {"flops": f"{budget:.0%}"}, images[:1], config
        )
    torch.optim.swa_utils.update_bn(images.split(64), pruned)
    return pruned.eval()
