"""The inner features that a distillation matches beside the outputs: the last feature map before each head.

A feature map gives thousands of targets for each sample, where the class scores give a few (Romero et al., 2015).
"""

import math

from amc_env.graph.export import TRACED_BATCH
from amc_env.graph.layers import Layer
from amc_env.graph.operators import LINEARS
from amc_env.surgery.folded import FoldedNetwork


def last_features(network: FoldedNetwork) -> list[str]:
    """The names of the values at which a walk back from the outputs ends.

    A path first passes one layer, and then ends at a value with several positions, such as the feature map before a
    global pooling. A network with no such value, such as an MLP, has no features to match. Where a transformer's head
    reads only one token, the others need not stay right, and the input of the head's last layer is matched instead.
    """
    program, steps = network.program, {step.output: step for step in network.steps}

    def has_positions(name: str) -> bool:
        channels, shape = program.channels.values.get(name), program.trace.shapes.get(name, ())
        return len(shape) > 2 and (channels is None or math.prod(shape) > TRACED_BATCH * len(channels.ids))

    after_a_layer = set[str]()  # a mask, for example, is not
    for step in network.steps:
        if isinstance(step, Layer) or not after_a_layer.isdisjoint(step.inputs):
            after_a_layer.add(step.output)

    pending: list[tuple[str, str | None]] = [(name, None) for name in program.trace.outputs]
    seen, maps = set(pending), set()
    while pending:
        name, head_input = pending.pop()
        if name not in after_a_layer or name not in program.trace.batched:
            continue
        if head_input and has_positions(name):
            maps.add(name)
            continue
        step = steps[name]
        is_layer = isinstance(step, Layer) or step.kind in LINEARS  # a language model's head is no `Layer`
        if head_input and program.has_attention and not isinstance(step, Layer) and step.kind == "select":
            maps.add(head_input)
            continue
        inputs, head_input = (step.inputs[:1], head_input or step.inputs[0]) if is_layer else (step.inputs, head_input)
        earlier = {(each, head_input) for each in inputs}
        pending += earlier - seen
        seen |= earlier
    return [name for name in steps if name in maps]
