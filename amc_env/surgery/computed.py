"""Running single operations of a trace on a pruned network, and the weights that `forward` computes with them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from amc_env.graph.layers import Layer
from amc_env.graph.trace import Operation, Ref, Trace
from amc_env.surgery.plan import Selection


def run_operation(operation: Operation, value_of: Callable[[str], Any], selection: Selection) -> Any:
    """Call the operation with each `Ref` looked up by `value_of`, and with the selection's widths as its sizes."""

    def resolve(argument: Any) -> Any:
        return value_of(argument.name) if isinstance(argument, Ref) else argument

    given, kwargs = map_aggregate((operation.args, operation.kwargs), resolve)
    args: list[Any] = list(given)
    # The step that replaces a dropped block has the name of the block's last operation, but none of its sizes.
    is_replacement = operation.kind in ("clone", "zeros_like")
    for size in () if is_replacement else selection.channels.sizes.get(operation.output, ()):
        kept = selection.size(size.ids)
        if size.item is None:
            args[size.argument] = kept
        else:
            sizes = args[size.argument] = list(args[size.argument])
            if sizes[size.item] != -1:  # where heads are merged with the batch, the size is a multiple of their number
                is_merged = isinstance(operation.args[size.argument][size.item], Ref)
                sizes[size.item] = sizes[size.item] * kept // len(size.ids) if is_merged else kept
    if torch.Tag.nondeterministic_seeded not in getattr(operation.target, "tags", ()):
        return operation.target(*args, **kwargs)
    # Every network must draw the same noise, without advancing the user's generator.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return operation.target(*args, **kwargs)


def computed_weights(
    layer: Layer, trace: Trace, state: Mapping[str, Tensor], selection: Selection
) -> dict[str, Tensor]:
    """The weight and bias that `forward` computes for the layer, under the names of the tensors that it starts from."""
    return {source.stored: _constant(source.value, trace, state, selection) for source in layer.computed}


def stored_weights(layer: Layer, trace: Trace, state: Mapping[str, Tensor], selection: Selection) -> dict[str, Tensor]:
    """The inverse of `computed_weights`: the tensors to store, so that `forward` computes those in `state`."""
    return {
        name: (state[name] - shift) / gain
        for name, (gain, shift) in gains_and_shifts(layer, trace, state, selection).items()
    }


def gains_and_shifts(
    layer: Layer, trace: Trace, state: Mapping[str, Tensor], selection: Selection
) -> dict[str, tuple[Tensor, Tensor]]:
    """For each computed tensor f(stored), the gain f(1) - f(0) and the shift f(0)."""
    found = {}
    for source in layer.computed:
        at_zero, at_one = (
            _constant(
                source.value, trace, {**state, source.stored: torch.full_like(state[source.stored], x)}, selection
            )
            for x in (0, 1)
        )
        found[source.stored] = at_one - at_zero, at_zero
    return found


def _constant(name: str, trace: Trace, state: Mapping[str, Tensor], selection: Selection) -> Any:
    if name not in trace.producers:
        return state[name] if name in state else trace.constants[name]
    return run_operation(trace.producers[name], lambda other: _constant(other, trace, state, selection), selection)
