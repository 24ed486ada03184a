"""Networks prepared for quantisation-aware training, whose `FakeQuantize` modules round weights and activations."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.quantization import FakeQuantize


def quantisers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, module) for name, module in model.named_modules() if isinstance(module, FakeQuantize))


def quantiser_state(model: nn.Module) -> set[str]:
    """The names of the quantisers' buffers. Their shapes change when the network is first run."""
    return {f"{name}.{key}" for name, quantiser in quantisers(model) for key in quantiser.state_dict()}


def freeze_quantisers_(model: nn.Module) -> None:
    """Fix each calibrated quantiser's range, so that running the network changes nothing, and it can be exported."""
    for _, quantiser in quantisers(model):
        low = getattr(quantiser.activation_post_process, "min_val", torch.zeros(1))
        is_calibrated = low.numel() > 0 and bool(low.isfinite().all())
        quantiser.forward = partial(_round, quantiser) if is_calibrated and quantiser.fake_quant_enabled else _unchanged


def remove_quantisers_(model: nn.Module) -> None:
    """Make the network compute in floats. A layer with a fused BatchNorm then runs as that layer and that norm."""
    for _, quantiser in quantisers(model):
        quantiser.forward = _unchanged
    for module in model.modules():
        if hasattr(module, "weight_fake_quant") and hasattr(module, "bn"):
            vars(module)["forward" if isinstance(module, nn.Linear) else "_forward"] = partial(_fused_layer, module)


@torch.no_grad()
def observe_weights_(model: nn.Module, changed: Collection[str]) -> None:
    """Measure the range of each weight that is named in `changed` again, unless its quantiser's scale is named too."""
    for name, quantiser in quantisers(model):
        prefix = name.removesuffix("weight_fake_quant")
        if prefix == name or f"{prefix}weight" not in changed or f"{name}.scale" in changed:
            continue
        layer: Any = model.get_submodule(prefix.rstrip("."))
        weight, observer = layer.weight, quantiser.activation_post_process
        if norm := getattr(layer, "bn", None):  # the weight is rounded after the norm's scale is folded into it
            weight = weight * (norm.weight / (norm.running_var + norm.eps).sqrt()).view(-1, *[1] * (weight.ndim - 1))
        observer.reset_min_max_vals()
        observer(weight)
        scale, zero_point = observer.calculate_qparams()
        quantiser.scale, quantiser.zero_point = scale.to(quantiser.scale), zero_point.to(quantiser.zero_point)


def _round(quantiser: Any, x: Tensor) -> Tensor:
    """What PyTorch's own operators compute. They cannot be exported."""
    shape = [-1 if quantiser.is_per_channel and axis == quantiser.ch_axis % x.ndim else 1 for axis in range(x.ndim)]
    scale, zero = quantiser.scale.view(shape), quantiser.zero_point.view(shape).float()
    observer = quantiser.activation_post_process
    return (((x * (1 / scale)).round() + zero).clamp(observer.quant_min, observer.quant_max) - zero) * scale


def _unchanged(x: Tensor) -> Tensor:
    return x


def _fused_layer(layer: Any, x: Tensor) -> Any:
    apply = nn.functional.linear if isinstance(layer, nn.Linear) else layer._conv_forward
    return layer.bn(apply(x, layer.weight, layer.bias))
