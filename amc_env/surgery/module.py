"""Builds a narrower copy of the user's module."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils import parametrize

from amc_env.base.copying import Module, copy_module, without_masks
from amc_env.base.quantisation import observe_weights_
from amc_env.base.standalone import restructure_
from amc_env.surgery.origin import record_origin_
from amc_env.surgery.plan import Selection
from amc_env.surgery.pretrained import replace_save_pretrained_
from amc_env.surgery.program import Program

# The attributes in which norm layers, PyTorch's or the user's, store their width.
SIZE_ATTRIBUTES = ("num_features", "num_channels", "num_parameters", "normalized_shape")
Sizes = dict[str, Any]


def narrow_state(state: Mapping[str, Tensor], selection: Selection) -> dict[str, Tensor]:
    return {name: selection.narrow(name, tensor) for name, tensor in state.items()}


def cut_module(model: Module, program: Program, selection: Selection) -> Module:
    """A copy of `model` with only the selected channels.

    The weights are sliced from `model` and not from the trace, which holds float32 copies, so they keep their dtype.
    """
    model = without_masks(model)
    state = model.state_dict()
    narrowed = {name: selection.narrow(name, state[name]) for name in program.channels.cuts if name in state}
    norms, attributes = stateless_norm_sizes(model, program, selection), attribute_sizes(program, selection)
    groups = selection.convolution_groups()
    return with_state(model, narrowed, norms, groups, selection.identities, attributes, selection.stand_ins)


def attribute_sizes(program: Program, selection: Selection) -> dict[str, Sizes]:
    """The new values of the size attributes that change, by module name."""
    changed: dict[str, Sizes] = {}
    for (module, key), ids in program.channels.attributes.items():
        if selection.size(ids) < len(ids):
            changed.setdefault(module, {})[key] = selection.size(ids)
    return changed


def stateless_norms(model: nn.Module) -> Iterator[tuple[str, nn.Module, Sizes]]:
    """Each norm that has no parameter or buffer to infer its width from: its name, module and size attributes."""
    for name, module in model.named_modules():
        sizes = {key: value for key, value in vars(module).items() if key in SIZE_ATTRIBUTES}
        if sizes and not module.state_dict():
            yield name, module, sizes


def stateless_norm_sizes(model: nn.Module, program: Program, selection: Selection) -> dict[str, Sizes]:
    """The size attributes of the `stateless_norms` after pruning, by module name."""
    norms = {op.module: op.output for op in program.trace.operations if op.kind.endswith("_norm")}
    changed = {}
    for name, _, sizes in stateless_norms(model):
        if channels := program.channels.values.get(norms.get(name, "")):
            old, kept = len(channels.ids), selection.size(channels.ids)
            from_end = channels.axis - len(program.trace.shapes[norms[name]])
            changed[name] = {key: _resized(value, from_end, old, kept) for key, value in sizes.items()}
    return changed


def with_state(
    model: Module,
    state: Mapping[str, Tensor],
    norms: Mapping[str, Sizes],
    groups: Mapping[str, int] | None = None,
    dropped: Sequence[str] = (),
    attributes: Mapping[str, Sizes] | None = None,
    stand_ins: Mapping[str, dict[str, Any]] | None = None,
) -> Module:
    """A copy of `model` with the tensors in `state`, which may be narrower, and size attributes that match them.

    `norms` has the new sizes of the `stateless_norms`. `groups` maps a grouped convolution's weight name to its new
    number of groups, and is needed if whole groups are removed. An identity replaces each `dropped` submodule.
    `attributes` is as `attribute_sizes` returns it, and `stand_ins` as in `Block`.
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
    observe_weights_(narrower, state.keys())
    changes = {"dropped": list(dropped), "attributes": attributes or {}, "sublayers": stand_ins or {}}
    restructure_(narrower, changes)
    record_origin_(model, narrower, changes)
    replace_save_pretrained_(narrower)
    return narrower


def _resized(value: Any, from_end: int, old: int, kept: int) -> Any:
    """A size attribute after its width changes from `old` to `kept`. In a shape, the width is at index `from_end`."""
    if isinstance(value, tuple | list):
        return [kept if axis == from_end else size for axis, size in enumerate(value, -len(value))]
    return kept if value == old else value


def _main_shape(module: nn.Module) -> tuple[int, ...]:
    """The shape of the module's own weight or, if it has none, of its first parameter or buffer."""
    own = dict((*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)))
    if parametrize.is_parametrized(module, "weight"):
        return tuple(max(module.parametrizations.weight.parameters(), key=Tensor.numel).shape)  # type: ignore[union-attr]
    return tuple(own.get("weight", own.get("weight_v", next(iter(own.values())))).shape) if own else ()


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
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
        module.input_size, module.hidden_size = shape[1], module.hidden_size * shape[0] // old_shape[0]
    elif len(shape) > 2 and (vars(module).get("out_channels"), vars(module).get("in_channels")) == old_shape[:2]:
        module.out_channels, module.in_channels = shape[:2]
    for name in SIZE_ATTRIBUTES:
        value = vars(module).get(name)
        if isinstance(value, int) and (value,) == old_shape:
            setattr(module, name, shape[0])
        elif isinstance(value, tuple | list) and tuple(value) == old_shape:
            setattr(module, name, shape)
