"""One layer's shape, timed on its own."""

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

# A heavy layer is timed on fewer samples than the batch, and its time scaled.
MAX_MACS = 2 * 10**8
# ONNX Runtime changes the layout of what enters and leaves a graph. Copies of a light layer share that cost.
COPIES = 4
MAX_COPIED_WEIGHTS = 2**18
OPSET, IR_VERSION = 17, 8


@dataclass(frozen=True)
class Kernel:
    """A convolution or, with no `sides`, a Linear on `samples` rows."""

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
        """The layer's kernel, and how many of it make the batch."""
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
        """Roughly what it holds while it waits for its turn."""
        values = self.samples * math.prod(self.sides) * (self.inputs + self.outputs)
        return 8 * self.copies * (math.prod(self.weight_shape) + values)


# Every kernel is timed beside this one, and kept as a multiple of it: a machine's speed changes from hour to hour.
REFERENCE_KERNEL = Kernel(32, 32, 1, (24, 24), (3, 3), (1, 1), (1, 1), (1, 1))


def in_torch(kernel: Kernel, device: torch.device) -> Timed:
    x, weight = torch.rand(kernel.input_shape).to(device), torch.rand(kernel.weight_shape).to(device)
    if not kernel.sides:
        return timed_on(device, lambda: F.linear(x, weight))
    geometry = kernel.stride, kernel.padding, kernel.dilation, kernel.transposed, [0] * len(kernel.sides), kernel.groups
    return timed_on(device, lambda: torch.convolution(x, weight, None, *geometry))


def in_onnx(kernel: Kernel, threads: int) -> Timed:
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
    ends = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("input", kernel.input_shape), (total, None))
    )
    graph = helper.make_graph(nodes, "kernel", next(ends), next(ends), weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    all_copies = timed(session(model.SerializeToString(), threads), torch.rand(kernel.input_shape).numpy())
    return lambda: all_copies() / kernel.copies
