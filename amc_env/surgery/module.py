"""A narrower copy of the user's own module."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from amc_env.copying import Module, copy_module
from amc_env.plan import Selection


def narrow_state(state: Mapping[str, Tensor], selection: Selection) -> dict[str, Tensor]:
    return {name: selection.narrow(name, tensor) for name, tensor in state.items()}


def with_state(model: Module, state: Mapping[str, Tensor]) -> Module:
    """A copy of `model` that holds `state`, whose tensors may be narrower, and knows its new sizes."""
    narrower = copy_module(model, state)
    for original, module in zip(model.modules(), narrower.modules(), strict=True):
        if _shapes(module) != _shapes(original):
            _update_sizes(module)
    return narrower


def _shapes(module: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in (*module.parameters(False), *module.buffers(False))]


def _update_sizes(module: nn.Module) -> None:
    if isinstance(module, _ConvNd):
        module.out_channels = module.weight.shape[0]
        if module.groups > 1:  # of the grouped convolutions, only depthwise ones are cut
            module.groups = module.out_channels
        module.in_channels = module.weight.shape[1] * module.groups
    elif isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, _BatchNorm):
        module.num_features = _shapes(module)[0][0]
