"""Finds dead channels: those whose value does not depend on the network's input.

They are proved dead from the weights. Running samples would not be enough, because a ReLU that is inactive on all of
them may still be active on another input.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from amc_env.data.batch import Batch
from amc_env.graph.layers import Layer, Step
from amc_env.graph.operators import CHANNEL_NORMS, CONVOLUTIONS, INPUT_MAJOR, TRANSPOSED_CONVOLUTIONS
from amc_env.graph.trace import Operation
from amc_env.graph.tracker import LayerChannels
from amc_env.surgery.folded import FoldedNetwork, ForwardPass
from amc_env.surgery.program import Program

# On a constant channel, the result of these operators depends on the input's size, such as an image's height.
# The accumulating ones keep an all-zero channel at zero, whatever the size. The normalising ones do not.
NORMALISING = ("softmax", "log_softmax", "logsumexp")
ACCUMULATING = ("sum", "cumsum", "linalg_vector_norm", "pad")
# These read or write positions that another input chooses.
SCATTERING = ("deform_conv2d", "max_unpool2d", "max_unpool3d")


@dataclass(frozen=True)
class Connectivity:
    """Which inputs of a convolution or Linear affect which outputs, and which inputs are constant.

    `links` is groups x outputs x inputs, and is true where the kernel has a non-zero weight. `constants` has each input
    channel's value if that is the same at every position and for every sample, and NaN otherwise.
    """

    step: Step
    layer_channels: LayerChannels
    links: np.ndarray
    constants: np.ndarray


@torch.no_grad()
def find_connectivity(program: Program, example: Batch, fixed: np.ndarray) -> list[Connectivity]:
    """The connectivity of each convolution and Linear, in the order of execution.

    One pass propagates which channels may vary with the input. The other channels are constant, so their values can be
    read from the run on `example`. `fixed` masks the channel ids that cannot be removed, which count as varying.
    """
    network, channels = FoldedNetwork(program), program.channels
    values = ForwardPass(network, example)
    # For each tracked value, a mask over all channel ids: true for those of its channels that may vary.
    varying: dict[str, np.ndarray] = {}
    everything, layers = np.ones(channels.count, dtype=bool), []

    def varies(name: str) -> np.ndarray:
        return ~everything if name in program.trace.static else varying.get(name, everything)

    for step in program.steps:
        operation = step.operation if isinstance(step, Layer) else step
        may_vary = fixed.copy()
        # A constant channel whose effect depends on the input's size cannot be removed, so it counts as varying.
        if _depends_on_input_size(step) and step.inputs[0] in varying:
            inputs = channels.values[step.inputs[0]]
            is_zero = ~_by_channel(values[step.inputs[0]], inputs.axis).any(1).numpy()
            stays_zero = is_zero & (operation.kind not in NORMALISING)
            varying[step.inputs[0]][inputs.ids[~stays_zero]] = True
        if layer_channels := channels.layer_channels.get(operation.output):
            input_varies = varies(step.inputs[0])[layer_channels.inputs]
            connectivity = _layer_connectivity(step, layer_channels, network, values, input_varies)
            layers.append(connectivity)
            live_links = connectivity.links & input_varies.reshape(layer_channels.groups, 1, -1)
            may_vary[layer_channels.outputs[live_links.any(2).flatten()]] = True
            for name in step.inputs[1:]:
                may_vary |= varies(name)
        elif step.output in channels.values:
            # An untracked operand of `cat` affects only its own channels, which are locked and so already in `fixed`.
            # Indices only choose among a channel's values.
            for name in step.inputs:
                if name in varying or operation.kind not in ("cat", "index", "gather"):
                    may_vary |= varies(name)
            may_vary[_zeroed_channels(operation, network, values, [varies(name) for name in step.inputs])] = False
        if output := channels.values.get(step.output):
            varying[step.output] = np.zeros_like(may_vary)
            varying[step.output][output.ids] = (may_vary | fixed)[output.ids]
        values.advance(step)
        for name in program.released[step.output]:
            varying.pop(name, None)
    return layers


def _depends_on_input_size(step: Step) -> bool:
    """Whether the step's result on a constant channel depends on the input's size, as it does with padding."""
    operation = step.operation if isinstance(step, Layer) else step
    if operation.kind in (*NORMALISING, *ACCUMULATING, *TRANSPOSED_CONVOLUTIONS, *SCATTERING):
        return True
    if operation.kind not in CONVOLUTIONS and not operation.kind.startswith("avg_pool"):
        return False
    if isinstance(step, Layer) and step.window:
        return any(step.window.pad_argument())
    padding = operation.argument("padding")
    return padding == "same" or (padding != "valid" and any(padding))


def _layer_connectivity(
    step: Step, layer_channels: LayerChannels, network: FoldedNetwork, values: ForwardPass, varying: np.ndarray
) -> Connectivity:
    if isinstance(step, Layer):
        weight, transposed = network.weights[step.name].weight, False
    else:
        weight, transposed = values[step.argument("weight").name], step.kind in INPUT_MAJOR
    links = (
        (weight != 0).reshape(layer_channels.groups, len(weight) // layer_channels.groups, weight.shape[1], -1).any(3)
    )
    x = values[step.inputs[0]]
    low, high = _by_channel(x, x.ndim - weight.ndim + 1).aminmax(dim=1)
    constants = np.where(varying | (low != high).numpy(), np.nan, low.numpy())
    return Connectivity(step, layer_channels, (links.mT if transposed else links).numpy(), constants)


def _zeroed_channels(
    operation: Operation, network: FoldedNetwork, values: ForwardPass, varying: list[np.ndarray]
) -> np.ndarray:
    """The ids of the channels that the operation multiplies by a constant zero everywhere."""
    output = network.program.channels.values[operation.output]
    zero = np.zeros(len(output.ids), dtype=bool)
    if operation.kind in CHANNEL_NORMS and (scale := operation.argument("weight")):
        zero = (values[scale.name] == 0).numpy() & ~varying[1][output.ids]
    elif operation.kind == "mul":
        operands = torch.broadcast_tensors(*(torch.as_tensor(values[n]) for n in operation.inputs))
        for operand, may_vary in zip(operands, varying, strict=True):
            if not may_vary[output.ids].all():
                zero |= ~may_vary[output.ids] & ~_by_channel(operand, output.axis).any(1).numpy()
    return np.setdiff1d(output.ids, output.ids[~zero]) if zero.any() else output.ids[:0]


def _by_channel(x: Tensor, axis: int) -> Tensor:
    """`x` as a matrix with one row for each index along `axis`."""
    return x.movedim(axis, 0).reshape(x.shape[axis], -1)
