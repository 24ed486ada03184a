"""`shrink`: turn a network that is masked with zeros into a smaller one with the same outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from amc_env.analysis.analyze import analyze
from amc_env.base.copying import Module, copy_module, without_masks, working_copy
from amc_env.base.outputs import output_tensors
from amc_env.graph.export import Example, run_example
from amc_env.graph.groups import ChannelMap, Group
from amc_env.graph.layers import Layer
from amc_env.graph.trace import Trace
from amc_env.surgery.dead_channels import Connectivity, find_connectivity
from amc_env.surgery.dry_run import find_failing, outputs_match
from amc_env.surgery.explicit_masks import masked_state
from amc_env.surgery.folding import swap_layout
from amc_env.surgery.module import cut_module
from amc_env.surgery.optimizer import check_optimizer, move_optimizer_
from amc_env.surgery.plan import Selection
from amc_env.surgery.program import Program


def shrink(
    model: Module, example: Example, optimizer: Optimizer | None = None, *, masks: Mapping[str, Any] | None = None
) -> Module:
    """A copy of `model` without the channels that its zero weights make dead or unused. The outputs do not change.

    The zeros may be in the weights, come from `torch.nn.utils.prune`, or be given in `masks`. That maps a layer's name
    to a mask with one entry for each output channel, or with the shape of the weight. 0 removes and 1 keeps.

    An `optimizer` is updated in place to train the copy. Its state and the gradients are cut like the parameters.
    """
    unmasked = without_masks(model)
    if optimizer is not None:
        check_optimizer(optimizer, model)
    smaller, selection = _shrink(unmasked, example, masks)
    if optimizer is not None:
        move_optimizer_(optimizer, model, smaller, selection)
    return smaller


def _shrink(model: Module, example: Example, masks: Mapping[str, Any] | None) -> tuple[Module, Selection]:
    analysis = analyze(model, example)
    program = analysis.program
    if masks:
        model = copy_module(model, masked_state(model, masks, program.layers), share=True)
        program = Program(_with_weights(program.trace, working_copy(model)), program.groups, program.channels)
    batch, channels = analysis.dry_run.example, program.channels

    def outputs(network: Module) -> list[Tensor]:
        return output_tensors(run_example(analysis.scope.traced_(working_copy(network)), batch))

    layers = find_connectivity(program, batch, _fixed_channels(channels, analysis.groups))
    expected = outputs(model)

    def cut(groups: Sequence[Group], drop_conv_groups: bool) -> tuple[Module, Selection]:
        keeps = _channels_to_keep(layers, channels, _fixed_channels(channels, groups), drop_conv_groups)
        absorbed = copy_module(model, _absorb_constants(model.state_dict(), layers, keeps), share=True)
        selection = Selection(keeps, channels)
        return cut_module(absorbed, program, selection), selection

    def failure(smaller: Module) -> str | None:
        try:
            is_same = outputs_match(expected, outputs(smaller))
        except Exception:  # the user's forward can raise anything
            is_same = False
        return None if is_same else "its outputs change"

    # Check the result, because the dry run covered neither these exact widths nor removing a convolution's groups.
    smaller, selection = cut(analysis.groups, drop_conv_groups=True)
    if not failure(smaller) or not outputs_match(expected, expected):  # NaN outputs cannot be compared
        return smaller, selection
    failing = find_failing(analysis.groups, lambda some: failure(cut(some, drop_conv_groups=False)[0]))
    return cut([group for group in analysis.groups if group.name not in failing], drop_conv_groups=False)


def _with_weights(trace: Trace, model: torch.nn.Module) -> Trace:
    state = model.state_dict()
    return replace(trace, state={name: state[name] for name in trace.state})


def _fixed_channels(channels: ChannelMap, cuttable: Sequence[Group]) -> np.ndarray:
    """A mask of the channel ids that must stay.

    They are those outside the `cuttable` groups, and those across which a statistic is computed, as in a LayerNorm.
    Removing even a dead channel would change that statistic.
    """
    free = np.zeros(channels.count, dtype=bool)
    for group in cuttable:
        free[channels.span(group)] = True
    return np.asarray(~free | channels.mixed)


def _channels_to_keep(
    layers: list[Connectivity], channels: ChannelMap, fixed: np.ndarray, drop_conv_groups: bool
) -> np.ndarray:
    """A mask of the channel ids to keep. It starts as `fixed`, and grows by two rules until neither adds a channel.

    1. Keep each input that a kept output reads through a non-zero weight, unless that input is always zero, or is a
       constant that the layer can absorb.
    2. Keep enough further channels to satisfy every balance, and to leave each tensor at least one. With
       `drop_conv_groups`, a convolution's group that keeps no channel is left empty, and so is removed.
    """
    keeps = fixed.copy()

    def keep_needed_inputs() -> None:
        for layer in reversed(layers):
            layer_channels = layer.layer_channels
            kept_outputs = keeps[layer_channels.outputs].reshape(layer_channels.groups, -1, 1)
            is_read = (layer.links & kept_outputs).any(1).flatten()
            is_removable = ~np.isnan(layer.constants) if _can_absorb_constants(layer) else layer.constants == 0
            keeps[layer_channels.inputs[is_read & ~is_removable]] = True

    def keep_shapes_valid() -> None:
        for name, matrices in channels.balances.items():
            kept_rows = np.any([keeps[rows].any(1) for rows in matrices], axis=0)
            kept_rows |= not (drop_conv_groups and name in channels.layer_channels)
            for rows in matrices:
                count = max(keeps[rows].sum(1).max(), 1)
                for row in rows[kept_rows]:
                    keeps[row[~keeps[row]][: max(count - keeps[row].sum(), 0)]] = True
        for value in channels.values.values():
            keeps[value.ids[0]] |= not keeps[value.ids].any()

    while True:
        before = keeps.sum()
        keep_needed_inputs()
        if keeps.sum() == before:  # balance last, so that channels which are needed anyway count towards it
            keep_shapes_valid()
        if keeps.sum() == before:
            return keeps


def _can_absorb_constants(connectivity: Connectivity) -> bool:
    """Whether a constant input adds the same value at every position, so that it can move into the layer's offset."""
    layer = connectivity.step
    if not isinstance(layer, Layer) or not layer.is_plain or not layer.has_offset or layer.groups > 1:
        return False
    return layer.window is None or not (layer.window.transposed or any(layer.window.pad_argument()))


def _absorb_constants(state: Mapping[str, Tensor], layers: list[Connectivity], keeps: np.ndarray) -> dict[str, Tensor]:
    """New biases, or BatchNorm running means, that make up for the constant inputs which are removed."""
    changed = {}
    for connectivity in filter(_can_absorb_constants, layers):
        layer, removed = (
            connectivity.step,
            np.nan_to_num(connectivity.constants) * ~keeps[connectivity.layer_channels.inputs],
        )
        if isinstance(layer, Layer) and removed.any():
            weight = swap_layout(layer, state[layer.weight], 1)
            offset = weight.reshape(*weight.shape[:2], -1).sum(2) @ torch.from_numpy(removed).to(weight)
            if layer.bias:
                changed[layer.bias] = state[layer.bias] + offset
            elif layer.norm:
                changed[layer.norm.running_mean] = state[layer.norm.running_mean] - offset
    return changed
