"""Least squares on what passes a layer's activation. An error that a ReLU clips costs nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from amc_env.graph.layers import Layer
from amc_env.graph.operators import ACTIVATIONS
from amc_env.graph.trace import Trace

Activation = Callable[[Tensor], Tensor]
# The error before the activation keeps this weight, so that an output which is always clipped stays determined.
LEAK = 0.02
SLOPE_STEP = 2**-7


@dataclass(frozen=True)
class Rows:
    """Some of a layer's places, each tensor as groups x rows x columns. `x` gives the inputs less their mean.

    `target` is the original's value before the activation, and `shortcut` what is added to the layer's output.
    """

    x: Callable[[], Tensor]
    target: Tensor
    shortcut: Tensor | None


@dataclass(frozen=True)
class Equations:
    """The linear fit: `solve` applies the inverse of X'X plus its `damping` towards `start`."""

    solve: Callable[[Tensor], Tensor]
    damping: Tensor
    start: Tensor
    has_offset: bool


def activation_after(layer: Layer, trace: Trace) -> Activation | None:
    consumer = trace.sole_consumer(layer.output)
    if consumer is None or consumer.kind not in ACTIVATIONS or len(consumer.inputs) > 1:
        return None
    return lambda values: consumer.target(values, *consumer.args[1:], **consumer.kwargs)


def refine(
    activation: Activation | None,
    parts: Sequence[Rows],
    equations: Equations,
    matrix: Tensor,
    mean: Tensor,
    rounds: int,
) -> tuple[Tensor, Tensor]:
    """A better W than `matrix`, and a better `mean` m of the outputs, for each output on its own.

    With z = W'x + m + shortcut, they lower E(f(z) - f(t))^2 + LEAK E(z - t)^2 + d |W - start|^2 (after Zhang et al.,
    2016). Each round solves the linear fit's equations again for what is left, and takes the Gauss-Newton length along
    the conjugate of that solution.
    """
    activation, rows = activation or torch.positive, sum(part.target.shape[1] for part in parts)
    values = [
        torch.baddbmm(mean if part.shortcut is None else mean + part.shortcut, part.x(), matrix) for part in parts
    ]
    level = values[0].abs().mean()
    step = SLOPE_STEP * torch.where(level > 0, level, 1.0)
    previous, direction = None, matrix.new_zeros(())
    for number in range(rounds):
        # The mean is one more unknown, in the last row.
        shortfall = matrix.new_zeros(len(matrix), matrix.shape[1] + 1, matrix.shape[2])
        slopes = []
        for part, z in zip(parts, values, strict=True):
            passed = activation(z)
            slopes.append(activation(z + step).sub_(passed).div_(step))
            left = (activation(part.target) - passed).mul_(slopes[-1]).add_(part.target - z, alpha=LEAK)
            shortfall[:, :-1] += (left.mT @ part.x()).mT
            shortfall[:, -1] += left.sum(1) * equations.has_offset
        shortfall /= rows
        shortfall[:, :-1] -= equations.damping * (matrix - equations.start)
        solved = torch.cat([equations.solve(shortfall[:, :-1]), shortfall[:, -1:]], 1)
        gain = _dot(shortfall, solved)
        direction = solved if previous is None else solved + direction * _ratio(gain, previous)
        previous = gain

        moves = [torch.baddbmm(direction[:, -1:], part.x(), direction[:, :-1]) for part in parts]
        curvature = equations.damping * _dot(direction[:, :-1], direction[:, :-1])
        for slope, move in zip(slopes, moves, strict=True):
            curvature += _dot(slope.square_().add_(LEAK).mul_(move), move) / rows
        length = _ratio(_dot(shortfall, direction), curvature)
        matrix, mean = matrix + length * direction[:, :-1], mean + length * direction[:, -1:]
        if number + 1 < rounds:
            for z, move in zip(values, moves, strict=True):
                z.addcmul_(length, move)
    return matrix, mean


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, keepdim=True)


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    return torch.where(bottom > 1e-30, top / bottom, 0)
