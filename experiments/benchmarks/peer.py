"""Pruning with Torch-Pruning and with FastNAS, for comparison.

FastNAS calibrates on 50 batches of 16 images, and its channel divisor is lowered from 32 to 4.
"""

import contextlib
import copy
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from amc_env import analyze
from amc_env.data.batch import Batch
from amc_env.tuning.loop import one_cycle
from amc_env.tuning.narrow_convolutions import SafeNarrowConvolutions
from amc_env.tuning.scratch import AUGMENTATION, WEIGHT_DECAY
from experiments.benchmarks.reference_evaluator import accuracy, flops

IMPORTANCES = ("L1", "L2", "LAMP", "Taylor", "FPGM")
BISECTIONS = 8
# FastNAS's default divisor of 32 would leave a 16-channel layer no choice.
FASTNAS_DIVISOR = 4
FASTNAS_BATCHES = 50
FASTNAS_BATCH = 16
# The peak learning rate is the one with which Torch-Pruning fine-tunes CIFAR networks.
TUNING_RATE, TUNING_BATCH, TUNING_WARM_UP = 0.01, 64, 0.05


def torch_pruning_copy(
    model: nn.Module,
    x: Tensor,
    ratio: float,
    classes: int,
    importance: str = "L2",
    is_global: bool = False,
    ignored: Collection[str] = (),
) -> nn.Module:
    """A copy from which Torch-Pruning has removed `ratio` of the channels: of each layer, or of the whole network.

    It is told to ignore the output layers, which are those with `classes` outputs, and the layers named in `ignored`.
    The Taylor importance needs the parameters' `grad`.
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
    for copied, original in zip(pruned.parameters(), model.parameters(), strict=True):
        copied.grad = None if original.grad is None else original.grad.clone()
    ignored_layers = [m for m in pruned.modules() if isinstance(m, nn.Linear | nn.Conv2d) and len(m.weight) == classes]
    ignored_layers += [module for name, module in pruned.named_modules() if name in ignored]
    torch_pruning.pruner.BasePruner(
        pruned, x, importance=scorer, pruning_ratio=ratio, global_pruning=is_global, ignored_layers=ignored_layers
    ).step()
    return pruned


def torch_pruning_variants(
    model: nn.Module, images: Tensor, budget: float, classes: int
) -> Iterator[tuple[str, nn.Module]]:
    """A label and a pruned copy for each importance, with uniform and with global pruning.

    The pruning ratio is bisected to just meet the MAC budget, and BatchNorm is then re-estimated on `images`.
    """
    model = copy.deepcopy(model).requires_grad_()
    scores = model(images[:32])
    F.cross_entropy(scores, scores.argmax(1)).backward()
    example, original_flops = images[:1], flops(model, images[:1])
    # Torch-Pruning's result does not run if it cuts a zero-padded shortcut, so it must ignore our locked groups.
    ignored = {name for group in analyze(model, example).locked for name in group.producers}
    for importance in IMPORTANCES:
        for is_global in (False, True):
            low, high, best = 0.0, 0.9, None
            for _ in range(BISECTIONS):
                middle = (low + high) / 2
                pruned = torch_pruning_copy(model, example, middle, classes, importance, is_global, ignored)
                if flops(pruned, example) <= budget * original_flops:
                    high, best = middle, pruned
                else:
                    low = middle
            if best is not None:
                torch.optim.swa_utils.update_bn(images.split(64), best)
                yield f"{importance}, {'global' if is_global else 'uniform'}", best.eval()


def fine_tune_for(seconds: float, model: nn.Module, data: Any, seed: int) -> nn.Module:
    """A copy trained on the labels with SGD and augmentation. The learning rate falls to 0 as the time runs out."""
    torch.manual_seed(seed)
    model = copy.deepcopy(model).train().requires_grad_().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, nesterov=True, weight_decay=WEIGHT_DECAY)
    start = time.perf_counter()
    while True:
        for images, labels in DataLoader(data, TUNING_BATCH, shuffle=True, drop_last=True):
            if (progress := (time.perf_counter() - start) / seconds) >= 1:
                return model.eval()
            optimizer.param_groups[0]["lr"] = TUNING_RATE * one_cycle(progress, TUNING_WARM_UP)
            optimizer.zero_grad()
            with SafeNarrowConvolutions():
                loss = F.cross_entropy(AUGMENTATION(Batch((images,))).feed(model), labels)
            loss.backward()
            optimizer.step()


def fastnas(
    model: nn.Module, images: Tensor, validation: tuple[Tensor, Tensor], budget: float, scratch: Path
) -> nn.Module:
    """NVIDIA ModelOpt's FastNAS search. It saves its sensitivities in `scratch`."""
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
