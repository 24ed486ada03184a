"""Which channels carry nothing of the input, proved from the weights.

Running samples could not tell: a ReLU that none of them opens may still open for another.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from amc_env.data.batch import Batch
from amc_env.graph.layers import Layer, Step
from amc_env.graph.operators import CHANNEL_NORMS, CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS
from amc_env.graph.trace import Operation
from amc_env.graph.tracker import LayerChannels
from amc_env.surgery.folded import FoldedNetwork, ForwardPass
from amc_env.surgery.program import Program

# Along an axis whose length varies, these turn a constant into another for each length; the first three, zeros too.
NORMALISING = ("softmax", "log_softmax", "logsumexp")
ACCUMULATING = ("sum", "cumsum", "linalg_vector_norm", "pad")


@dataclass(frozen=True)
class Connectivity:
    """A convolution or Linear. `links` is groups x outputs x inputs, true where any weight is not zero.

    `constants` has each input's value where that is the same everywhere and for every sample, and NaN elsewhere.
    """

    step: Step
    layer_channels: LayerChannels
    links: np.ndarray
    constants: np.ndarray


@torch.no_grad()
def find_connectivity(program: Program, example: Batch, fixed: np.ndarray) -> list[Connectivity]:
    """Follow which channels vary with the input, and read the others' values off one run. `fixed` ones all vary."""
    network, channels = FoldedNetwork(program), program.channels
    values = ForwardPass(network, example)
    varying: dict[str, np.ndarray] = {}
    everything, readings = np.ones(channels.count, dtype=bool), []

    def varies(name: str) -> np.ndarray:
        return ~everything if name in program.trace.static else varying.get(name, everything)

    for step in program.steps:
        operation = step.origin if isinstance(step, Layer) else step
        flags = fixed.copy()
        if _depends_on_size(step) and step.inputs[0] in varying:
            read = channels.values[step.inputs[0]]
            is_zero = ~_rows(values[step.inputs[0]], read.axis).any(1).numpy() & (operation.kind not in NORMALISING)
            varying[step.inputs[0]][read.ids[~is_zero]] = True
        if layer_channels := channels.layer_channels.get(operation.output):
            reading = _reading(step, layer_channels, network, values, varies(step.inputs[0])[layer_channels.inputs])
            readings.append(reading)
            fed = reading.links & varies(step.inputs[0])[layer_channels.inputs].reshape(layer_channels.groups, 1, -1)
            flags[layer_channels.outputs[fed.any(2).flatten()]] = True
            for name in step.inputs[1:]:
                flags |= varies(name)
        elif step.output in channels.values:
            # What `cat` adds of untracked tensors is among the fixed channels.
            for name in step.inputs:
                if name in varying or operation.kind != "cat":
                    flags |= varies(name)
            flags[_zeroed(operation, network, values, [varies(name) for name in step.inputs])] = False
        if output := channels.values.get(step.output):
            varying[step.output] = np.zeros_like(flags)
            varying[step.output][output.ids] = (flags | fixed)[output.ids]
        values.advance(step)
        for name in program.released[step.output]:
            varying.pop(name, None)
    return readings


def _depends_on_size(step: Step) -> bool:
    """Whether a constant that passes through comes out differently for an input of another size."""
    operation = step.origin if isinstance(step, Layer) else step
    if operation.kind in (*NORMALISING, *ACCUMULATING, *TRANSPOSED_CONVOLUTIONS):
        return True
    if operation.kind not in CONVOLUTIONS and not operation.kind.startswith("avg_pool"):
        return False
    if isinstance(step, Layer) and step.window:
        return any(step.window.pad_argument())
    padding = operation.argument("padding")
    return padding == "same" or (padding != "valid" and any(padding))


def _reading(
    step: Step, layer_channels: LayerChannels, network: FoldedNetwork, values: ForwardPass, varying: np.ndarray
) -> Connectivity:
    if isinstance(step, Layer):
        weight, transposed = network.weights[step.name].weight, False
    else:
        weight, transposed = values[step.argument("weight").name], step.kind in TRANSPOSED_CONVOLUTIONS
    links = (
        (weight != 0).reshape(layer_channels.groups, len(weight) // layer_channels.groups, weight.shape[1], -1).any(3)
    )
    x = values[step.inputs[0]]
    low, high = _rows(x, x.ndim - weight.ndim + 1).aminmax(dim=1)
    constants = np.where(varying | (low != high).numpy(), np.nan, low.numpy())
    return Connectivity(step, layer_channels, (links.mT if transposed else links).numpy(), constants)


def _zeroed(operation: Operation, network: FoldedNetwork, values: ForwardPass, varying: list[np.ndarray]) -> np.ndarray:
    """The channels that the operation multiplies by a constant zero at all their positions."""
    output = network.program.channels.values[operation.output]
    zero = np.zeros(len(output.ids), dtype=bool)
    if operation.kind in CHANNEL_NORMS and (scale := operation.argument("weight")):
        zero = (values[scale.name] == 0).numpy() & ~varying[1][output.ids]
    elif operation.kind == "mul":
        operands = torch.broadcast_tensors(*(torch.as_tensor(values[n]) for n in operation.inputs))
        for operand, flags in zip(operands, varying, strict=True):
            if not flags[output.ids].all():
                zero |= ~flags[output.ids] & ~_rows(operand, output.axis).any(1).numpy()
    return np.setdiff1d(output.ids, output.ids[~zero]) if zero.any() else output.ids[:0]


def _rows(x: Tensor, axis: int) -> Tensor:
    return x.movedim(axis, 0).reshape(x.shape[axis], -1)
