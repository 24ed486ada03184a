"""Kernels: a single convolution or Linear of a given shape, built so that it can be timed alone."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from amc_env.deploy.onnx_file import session
from amc_env.graph.export import TRACED_BATCH
from amc_env.graph.layers import Layer
from amc_env.graph.trace import Trace
from amc_env.latency.timing import Timed, timed, timed_on

# A layer that would exceed this many MACs is timed on fewer samples than the batch, and its time is scaled up.
MAX_MACS = 2 * 10**8
# ONNX Runtime converts the memory layout of a graph's inputs and outputs. To amortise that overhead, a layer with few
# weights is timed as several copies in one graph.
COPIES = 4
MAX_COPIED_WEIGHTS = 2**18
OPSET, IR_VERSION = 17, 8


@dataclass(frozen=True)
class Kernel:
    """A convolution on inputs of spatial size `sides`, or a Linear on `samples` rows if `sides` is empty.

    Its repr is its key in the latency cache, so renaming the class or a field invalidates users' caches.
    """

    inputs: int
    outputs: int
    samples: int
    sides: tuple[int, ...] = ()
    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    transposed: bool = False
    copies: int = COPIES

    @classmethod
    def of(cls, layer: Layer, trace: Trace, batch: int) -> tuple["Kernel", float]:
        """The layer's kernel, and the factor that scales its time to `batch` samples."""
        window, shape = layer.window, trace.shapes[layer.input]
        weights, outputs = math.prod(trace.shapes[layer.weight]), trace.shapes[layer.output][1 if window else -1]
        samples = min(batch, max(MAX_MACS // (weights * layer.positions), 1))
        copies = COPIES if weights <= MAX_COPIED_WEIGHTS else 1
        if window is None:
            return cls(shape[-1], outputs, samples * layer.positions, copies=copies), batch / samples
        padding = (0,) * len(window.kernel) if window.transposed else tuple(map(max, window.padding))
        geometry = window.kernel, window.stride, padding, window.dilation, layer.groups, window.transposed
        return cls(
            shape[1], outputs, max(samples * shape[0] // TRACED_BATCH, 1), shape[2:], *geometry, copies
        ), batch / samples

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.inputs

    def resized(self, inputs: int, outputs: int) -> "Kernel":
        if self.is_depthwise:
            return replace(self, inputs=inputs, outputs=inputs * self.outputs // self.inputs, groups=inputs)
        return replace(self, inputs=inputs, outputs=outputs)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.samples, self.inputs, *self.sides

    @property
    def weight_shape(self) -> tuple[int, ...]:
        first, second = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        return first, second // self.groups, *self.kernel

    @property
    def nbytes(self) -> int:
        """Roughly the memory that its weights and activations take while it is being timed."""
        values = self.samples * math.prod(self.sides) * (self.inputs + self.outputs)
        return 8 * self.copies * (math.prod(self.weight_shape) + values)


# A machine's speed drifts, so each kernel is timed alongside this one, and cached as a multiple of this one's time.
REFERENCE_KERNEL = Kernel(32, 32, 1, (24, 24), (3, 3), (1, 1), (1, 1), (1, 1))


def timed_in_torch(kernel: Kernel, device: torch.device) -> Timed:
    x, weight = torch.rand(kernel.input_shape).to(device), torch.rand(kernel.weight_shape).to(device)
    if not kernel.sides:
        return timed_on(device, lambda: F.linear(x, weight))
    geometry = kernel.stride, kernel.padding, kernel.dilation, kernel.transposed, [0] * len(kernel.sides), kernel.groups
    return timed_on(device, lambda: torch.convolution(x, weight, None, *geometry))


def timed_in_onnx(kernel: Kernel, threads: int) -> Timed:
    from onnx import TensorProto, helper, numpy_helper

    operator, attributes = "Gemm", dict[str, Any](transB=1)
    if kernel.sides:
        operator = "ConvTranspose" if kernel.transposed else "Conv"
        attributes = {
            "strides": kernel.stride,
            "pads": kernel.padding * 2,
            "dilations": kernel.dilation,
            "group": kernel.groups,
        }
    nodes, weights, total = [], [], "y0"
    for copy in range(kernel.copies):
        weights.append(numpy_helper.from_array(torch.rand(kernel.weight_shape).numpy(), f"w{copy}"))
        nodes.append(helper.make_node(operator, ["input", f"w{copy}"], [f"y{copy}"], **attributes))
        if copy:
            nodes.append(helper.make_node("Add", [f"y{copy}", total], [total := f"sum{copy}"]))
    interface = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("input", kernel.input_shape), (total, None))
    )
    graph = helper.make_graph(nodes, "kernel", next(interface), next(interface), weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    all_copies = timed(session(model.SerializeToString(), threads), torch.rand(kernel.input_shape).numpy())
    return lambda: all_copies() / kernel.copies
