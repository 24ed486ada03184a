"""`shrink`: from a network masked by zeros to a smaller one with the same outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from amc_env.analysis.analyze import analyze
from amc_env.base.copying import Module, copy_module, without_masks, working_copy
from amc_env.graph.export import Example, output_tensors, run_example
from amc_env.graph.groups import ChannelMap, Group
from amc_env.graph.layers import Layer
from amc_env.graph.trace import Trace
from amc_env.surgery.dead_channels import Connectivity, find_connectivity
from amc_env.surgery.dry_run import find_failing, outputs_match
from amc_env.surgery.explicit_masks import masked_state
from amc_env.surgery.module import cut_module
from amc_env.surgery.optimizer import check_optimizer, move_optimizer_
from amc_env.surgery.plan import Selection
from amc_env.surgery.program import Program


def shrink(
    model: Module, example: Example, optimizer: Optimizer | None = None, *, masks: Mapping[str, Any] | None = None
) -> Module:
    """A copy of `model` without the channels that its zeros have made idle. Its outputs do not change.

    The zeros may be in the weights, come from `torch.nn.utils.prune`, or be given in `masks`: by layer name, a mask
    with one entry for each output channel, or with the shape of the weight; 0 removes and 1 keeps.

    An `optimizer` is pointed at the copy, with its state and the gradients cut as the parameters are.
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
    readings = find_connectivity(program, batch, _fixed_channels(channels, analysis.groups))
    expected = output_tensors(run_example(working_copy(model), batch))

    def cut(groups: Sequence[Group], drop_groups: bool) -> tuple[Module, Selection]:
        keeps = _needed(readings, channels, _fixed_channels(channels, groups), drop_groups)
        absorbed = copy_module(model, _absorb_constants(model.state_dict(), readings, keeps), share=True)
        selection = Selection(keeps, channels)
        return cut_module(absorbed, program, selection), selection

    def failure(smaller: Module) -> str | None:
        try:
            alike = outputs_match(expected, output_tensors(run_example(working_copy(smaller), batch)))
        except Exception:  # the user's forward can raise anything
            alike = False
        return None if alike else "its outputs change"

    # The analysis has tried neither these very widths nor fewer groups, and `forward` may depend on either.
    smaller, selection = cut(analysis.groups, drop_groups=True)
    if not failure(smaller) or not outputs_match(expected, expected):  # NaN outputs prove nothing
        return smaller, selection
    failing = find_failing(analysis.groups, lambda some: failure(cut(some, drop_groups=False)[0]))
    return cut([group for group in analysis.groups if group.name not in failing], drop_groups=False)


def _with_weights(trace: Trace, model: torch.nn.Module) -> Trace:
    state = model.state_dict()
    return replace(trace, state={name: state[name] for name in trace.state})


def _fixed_channels(channels: ChannelMap, cuttable: Sequence[Group]) -> np.ndarray:
    free = np.zeros(channels.count, dtype=bool)
    for group in cuttable:
        free[channels.span(group)] = True
    return np.asarray(~free | channels.mixed)


def _needed(readings: list[Connectivity], channels: ChannelMap, fixed: np.ndarray, drop_groups: bool) -> np.ndarray:
    """Start from the fixed channels alone, and add what those read and what keeps the layers whole, until stable."""
    keeps = fixed.copy()

    def grow_by_reading() -> None:
        for reading in reversed(readings):
            sides = reading.layer_channels
            read = (reading.links & keeps[sides.outputs].reshape(sides.groups, -1, 1)).any(1).flatten()
            replaceable = ~np.isnan(reading.constants) if _absorbs(reading) else reading.constants == 0
            keeps[sides.inputs[read & ~replaceable]] = True

    def grow_by_shape() -> None:
        for name, matrices in channels.balances.items():
            alive = np.any([keeps[rows].any(1) for rows in matrices], axis=0)
            alive |= not (drop_groups and name in channels.layer_channels)
            for rows in matrices:
                wanted = max(keeps[rows].sum(1).max(), 1)
                for row in rows[alive]:
                    keeps[row[~keeps[row]][: max(wanted - keeps[row].sum(), 0)]] = True
        for value in channels.values.values():
            keeps[value.ids[0]] |= not keeps[value.ids].any()

    while True:
        before = keeps.sum()
        grow_by_reading()
        if keeps.sum() == before:  # only now, so that what is needed anyway does the balancing
            grow_by_shape()
        if keeps.sum() == before:
            return keeps


def _absorbs(reading: Connectivity) -> bool:
    """Whether a constant input adds the same at every place, so that the layer's offset can stand in for it."""
    layer = reading.step
    if not isinstance(layer, Layer) or not layer.has_offset or layer.groups > 1:
        return False
    return layer.window is None or not (layer.window.transposed or any(layer.window.pad_argument()))


def _absorb_constants(
    state: Mapping[str, Tensor], readings: list[Connectivity], keeps: np.ndarray
) -> dict[str, Tensor]:
    changed = {}
    for reading in filter(_absorbs, readings):
        layer, lost = reading.step, np.nan_to_num(reading.constants) * ~keeps[reading.layer_channels.inputs]
        if isinstance(layer, Layer) and lost.any():
            weight = state[layer.weight]
            offset = weight.reshape(*weight.shape[:2], -1).sum(2) @ torch.from_numpy(lost).to(weight)
            if layer.bias:
                changed[layer.bias] = state[layer.bias] + offset
            elif layer.norm:
                changed[layer.norm.running_mean] = state[layer.norm.running_mean] - offset
    return changed
