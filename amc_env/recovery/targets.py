"""Reconstruction targets for dropped blocks: the layer before such a block is fitted to the block's output."""

from collections.abc import Sequence
from typing import Any

from amc_env.graph.blocks import Block
from amc_env.graph.layers import Layer
from amc_env.graph.operators import ACTIVATIONS
from amc_env.recovery.least_squares import MAX_FAN_IN
from amc_env.surgery.program import Program


def find_targets(program: Program, dropped: Sequence[Block]) -> dict[str, Layer]:
    """Maps a layer's name to the later layer whose original output it should reproduce.

    Only dropped layers run between the two.
    """
    trace, order = program.trace, {layer.output: index for index, layer in enumerate(program.layers)}

    def source(value: str) -> tuple[int, Any]:
        """The index of the layer that produces `value`, or -1, and the activation between that layer and `value`."""
        producer = trace.producers.get(value)
        if producer and producer.kind in ACTIVATIONS and trace.sole_consumer(producer.inputs[0]):
            return order.get(producer.inputs[0], -1), (producer.target, producer.args[1:], producer.kwargs)
        return order.get(value, -1), None

    targets: dict[str, Layer] = {}
    for block in (block for block in reversed(dropped) if not block.is_sublayer):
        (first, before), (last, after) = source(block.input), source(block.output)
        feeds_only_block = block.input not in trace.outputs and all(
            consumer.output in block.values for consumer in trace.consumers[block.input]
        )
        if 0 <= first < last and before == after and feeds_only_block:
            layer, *between = program.layers[first : last + 1]
            is_same_kind = (layer.window is None) == (between[-1].window is None)
            is_solvable = not layer.is_shared and program.folded(layer.name).weight[0].numel() <= MAX_FAN_IN
            if is_same_kind and is_solvable and all(inner.output in block.values for inner in between):
                targets[layer.name] = targets.get(between[-1].name, between[-1])
    return targets
