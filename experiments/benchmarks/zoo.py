"""Whole model libraries, with random weights: is each network pruned, does it run, and is `shrink` exact?"""

import signal
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from amc_env import prune, shrink
from amc_env.base.outputs import output_tensors
from amc_env.errors import first_line
from experiments.benchmarks.peer import torch_pruning_copy
from experiments.benchmarks.processes import in_new_processes

TIMM_FAMILIES = """
    beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny convit_tiny convmixer_768_32 convnext_atto cspresnet50
    deit_tiny_distilled_patch16_224 densenet121 dla34 dpn68 edgenext_xx_small efficientformer_l1 efficientnet_b0
    ese_vovnet19b_dw fastvit_t8 focalnet_tiny_srf ghostnet_100 hardcorenas_a hgnetv2_b0 inception_next_atto
    legacy_xception levit_128s mixer_s32_224 mobilenetv3_small_100 mobileone_s0 mobilevit_xxs nf_resnet26
    pit_ti_224 poolformer_s12 pvt_v2_b0 regnety_002 repvgg_a0 res2net50_48w_2s resnest14d resnet10t rexnet_100
    selecsls42b skresnet18 vit_tiny_patch16_224
""".split()  # noqa: SIM905
LIBRARIES = ("torchvision", "timm")
HEADER = [
    "library",
    "models",
    "run",
    "20% smaller",
    "`shrink` exact",
    "models that fail a check",
    "Torch-Pruning: run",
    "Torch-Pruning: 20% smaller",
]
CLASSES = 7
# Small inputs keep the benchmark to minutes. Networks with a fixed input size get that size instead.
SIDE = 64
PEER_SECONDS = 60
# `shrink` counts as exact if ‖error‖ <= TOLERANCE * ‖outputs - their mean‖. A deep random network amplifies rounding,
# so an error of up to ROUNDINGS times the original's difference between float32 and float64 also passes.
TOLERANCE = 1e-4
ROUNDINGS = 4


@dataclass(frozen=True)
class Outcome:
    """`share` and `peer_share` are the shares of the parameters that remain, or None if the result does not run."""

    name: str
    share: float | None
    exact: bool
    peer_share: float | None


def init_untrained_(model: nn.Module, x: Tensor) -> nn.Module:
    """Randomise weights that start near zero and estimate BatchNorm on `x`, so that every layer affects the output."""
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-4:
            nn.init.normal_(parameter, std=0.05)
    torch.optim.swa_utils.update_bn([x], model)
    return model.eval()


def _zero_filters_(model: nn.Module, share: float, seed: int) -> nn.Module:
    """Make dead channels: zero a random `share` of each layer's filters, with their biases and BatchNorm weights."""
    generator, dead = torch.Generator().manual_seed(seed), torch.zeros(0, dtype=torch.bool)
    for module in model.modules():
        if isinstance(module, _ConvNd | nn.Linear) and isinstance(module.weight, nn.Parameter):
            blocks = module.weight.data.unflatten(0, (getattr(module, "groups", 1), -1))
            blocks = blocks.transpose(1, 2) if getattr(module, "transposed", False) else blocks
            count = blocks.shape[0] * blocks.shape[1]
            dead = torch.randperm(count, generator=generator) < int(share * count)
            blocks[dead.view(len(blocks), -1)] = 0
            if module.bias is not None:
                module.bias.data[dead] = 0
        elif isinstance(module, _BatchNorm) and module.affine and len(dead) == module.num_features:
            module.weight.data[dead] = module.bias.data[dead] = 0
    return model


def row(library: str) -> list[str]:
    models = torchvision.models
    names = TIMM_FAMILIES if library == "timm" else models.list_models(models) + models.list_models(models.segmentation)
    outcomes = list(in_new_processes(partial(measure, library), names, __name__))

    def counts(shares: list[float | None]) -> list[str]:
        ran = [share for share in shares if share is not None]
        return [str(len(ran)), str(sum(share <= 0.8 for share in ran))]

    exceptions = [o.name for o in outcomes if o.share is None or o.share > 0.8 or not o.exact]
    return [
        library,
        str(len(outcomes)),
        *counts([outcome.share for outcome in outcomes]),
        str(sum(outcome.exact for outcome in outcomes)),
        ", ".join(exceptions) or "none",
        *counts([outcome.peer_share for outcome in outcomes]),
    ]


def measure(library: str, name: str) -> Outcome:
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    start = time.perf_counter()
    model, side = _build(library, name)
    x = torch.randn(3, 3, side, side)
    shape, parameters = _outputs(init_untrained_(model, x), x).shape, _parameters(model)
    notes = []

    def attempt(label: str, check: Callable[[], Any]) -> Any:
        try:
            return check()
        except Exception as error:  # a failure is what this benchmark counts
            notes.append(f"{label}: {type(error).__name__} {first_line(error)[:100]}")
            return None

    def remaining(pruned: nn.Module) -> float | None:
        return _parameters(pruned) / parameters if _outputs(pruned, x).shape == shape else None

    def shrinks_exactly() -> bool:
        expected, smaller = _outputs(_zero_filters_(model, 1 / 3, seed=0), x), shrink(model, x[:1])
        scale = (expected - expected.mean(0)).norm()
        error = float((_outputs(smaller, x) - expected).norm() / scale)
        notes.append(f"shrunk to {_parameters(smaller) / parameters:.2f}, error {error:.1e}")
        if error <= TOLERANCE:
            return True
        rounding = float((_outputs(model.double(), x.double()) - expected).norm() / scale)
        notes.append(f"float32 rounding {rounding:.1e}")
        return error <= ROUNDINGS * rounding

    share = attempt("prune", lambda: remaining(prune(model, x[:1], 0.5)))
    signal.signal(signal.SIGALRM, _time_out)
    signal.alarm(PEER_SECONDS)
    peer_share = attempt("Torch-Pruning", lambda: remaining(torch_pruning_copy(model, x[:1], 0.5, CLASSES)))
    signal.alarm(0)
    outcome = Outcome(name, share, bool(attempt("shrink", shrinks_exactly)), peer_share)
    shares = ("fails" if left is None else f"{left:.2f}" for left in (share, peer_share))
    print(
        name,
        "amc-prune {}, Torch-Pruning {}".format(*shares),
        *notes,
        f"{time.perf_counter() - start:.0f} s",
        sep="; ",
        file=sys.stderr,
    )
    return outcome


def _build(library: str, name: str) -> tuple[nn.Module, int]:
    if library == "timm":
        import timm

        model: Any = timm.create_model(name, num_classes=CLASSES)
        config = model.pretrained_cfg
        return model, config["input_size"][-1] if config.get("fixed_input_size") else 128
    options: dict[str, Any] = {}
    side = {"maxvit_t": 224, "inception_v3": 299}.get(name, SIDE)
    if name.startswith("vit_"):
        side = options["image_size"] = 3 * int(name.rpartition("_")[2])
    elif name in torchvision.models.list_models(torchvision.models.segmentation):
        options["weights_backbone"] = None
    return torchvision.models.get_model(name, num_classes=CLASSES, **options), side


@torch.no_grad()
def _outputs(model: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([output.flatten(1) for output in output_tensors(model(x))], 1)


def _parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _time_out(number: int, frame: object) -> None:
    raise TimeoutError(f"no result in {PEER_SECONDS} s")
