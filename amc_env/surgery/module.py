"""A narrower copy of the user's own module."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from amc_env.base.copying import Module, copy_module, without_masks
from amc_env.surgery.origin import record_origin_
from amc_env.surgery.plan import Selection
from amc_env.surgery.program import Program

# Norms, PyTorch's or the user's own, keep their size under one of these names.
SIZE_ATTRIBUTES = ("num_features", "num_channels", "num_parameters", "normalized_shape")
Sizes = dict[str, Any]


def narrow_state(state: Mapping[str, Tensor], selection: Selection) -> dict[str, Tensor]:
    return {name: selection.narrow(name, tensor) for name, tensor in state.items()}


def cut_module(model: Module, program: Program, selection: Selection) -> Module:
    """A copy of `model` with only the selected channels, and its own weights: the trace's are in float32."""
    model = without_masks(model)
    state = model.state_dict()
    narrowed = {name: selection.narrow(name, state[name]) for name in program.channels.cuts if name in state}
    norms, dropped = stateless_norm_sizes(model, program, selection), [block.name for block in selection.dropped]
    return with_state(model, narrowed, norms, selection.convolution_groups(), dropped)


def stateless_norms(model: nn.Module) -> Iterator[tuple[str, nn.Module, Sizes]]:
    """The norms that have no tensor to tell their width by, and their size attributes."""
    for name, module in model.named_modules():
        sizes = {key: value for key, value in vars(module).items() if key in SIZE_ATTRIBUTES}
        if sizes and not module.state_dict():
            yield name, module, sizes


def stateless_norm_sizes(model: nn.Module, program: Program, selection: Selection) -> dict[str, Sizes]:
    """By name, what their size attributes become."""
    norms = {op.module: op.output for op in program.trace.operations if op.kind.endswith("_norm")}
    changed = {}
    for name, _, sizes in stateless_norms(model):
        if channels := program.channels.values.get(norms.get(name, "")):
            old, kept = len(channels.ids), selection.size(channels.ids)
            from_end = channels.axis - len(program.trace.shapes[norms[name]])
            changed[name] = {key: _resized(held, from_end, old, kept) for key, held in sizes.items()}
    return changed


def with_state(
    model: Module,
    state: Mapping[str, Tensor],
    norms: Mapping[str, Sizes],
    groups: Mapping[str, int] | None = None,
    dropped: Sequence[str] = (),
) -> Module:
    """A copy of `model` that holds `state`, whose tensors may be narrower, and knows its new sizes.

    `norms` has the sizes of the `stateless_norms`. `groups` has, by the name of its weight, the groups of any grouped
    convolution that loses whole ones. An identity replaces each of the `dropped` submodules.
    """
    model = without_masks(model)
    narrower = copy_module(model, state)
    tensors = narrower.state_dict(keep_vars=True)
    groups_of = {id(tensors[name]): count for name, count in (groups or {}).items()}
    for original, module in zip(model.modules(), narrower.modules(), strict=True):
        if (shape := _main_shape(module)) != (old_shape := _main_shape(original)):
            _update_sizes_(module, shape, old_shape, groups_of)
    for name, module, sizes in stateless_norms(narrower):
        for key in sizes.keys() & norms.get(name, {}).keys():
            setattr(module, key, tuple(new) if isinstance(new := norms[name][key], list) else new)
    for name in dropped:
        narrower.set_submodule(name, nn.Identity().train(narrower.get_submodule(name).training))
    record_origin_(model, narrower, dropped)
    return narrower


def _resized(held: Any, from_end: int, old: int, kept: int) -> Any:
    if isinstance(held, tuple | list):
        return [kept if axis == from_end else size for axis, size in enumerate(held, -len(held))]
    return kept if held == old else held


def _main_shape(module: nn.Module) -> tuple[int, ...]:
    """Of the module's own weight or, if it has none, of its first tensor."""
    own = dict((*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)))
    return tuple(own.get("weight", next(iter(own.values()))).shape) if own else ()


def _update_sizes_(
    module: Any, shape: tuple[int, ...], old_shape: tuple[int, ...], groups_of: Mapping[int, int]
) -> None:
    if isinstance(module, _ConvNd):
        is_depthwise = 1 < module.groups == module.in_channels
        groups = module.groups * shape[0] // old_shape[0] if is_depthwise else module.groups
        module.groups = groups_of.get(id(module.weight), groups)
        sizes = shape[0], shape[1] * module.groups
        module.out_channels, module.in_channels = sizes[::-1] if module.transposed else sizes
    elif isinstance(module, nn.Linear):
        module.out_features, module.in_features = shape
    elif isinstance(module, nn.Embedding):
        module.embedding_dim = shape[1]
    for name in SIZE_ATTRIBUTES:
        held = vars(module).get(name)
        if isinstance(held, int) and (held,) == old_shape:
            setattr(module, name, shape[0])
        elif isinstance(held, tuple | list) and tuple(held) == old_shape:
            setattr(module, name, shape)
