"""Non-linear least squares on a layer's output after its activation, so that errors which a ReLU clips are ignored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from amc_env.graph.layers import Layer
from amc_env.graph.operators import ACTIVATIONS
from amc_env.graph.trace import Trace

Activation = Callable[[Tensor], Tensor]
# The weight of the pre-activation error in the loss. Without it, an output that is always clipped has no unique fit.
LEAK = 0.02
# The activation's slope is a finite difference, whose step is this share of the mean absolute pre-activation.
SLOPE_STEP = 2**-7


@dataclass(frozen=True)
class Rows:
    """A chunk of a layer's regression data. Each tensor is groups x rows x columns, with a row for each position.

    `x()` returns the input patches, which `refine` needs centred. `target` is the original network's value
    before the activation, and `shortcut` is what a residual sum adds to the layer's output. `weights` is a column.
    """

    x: Callable[[], Tensor]
    target: Tensor
    shortcut: Tensor | None
    weights: Tensor | None = None

    @property
    def branch_target(self) -> Tensor:
        """What the layer itself should output."""
        return self.target if self.shortcut is None else self.target - self.shortcut


@dataclass(frozen=True)
class Equations:
    """What `refine` takes from the linear fit.

    `solve` multiplies by the inverse of the damped X'X. `damping` is the d of the penalty d |W - start|^2.
    """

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
    """Improve the weights W = `matrix` and the output means m = `mean` in `rounds` iterations, and return both.

    With activation f, target t and z = W'x + m + shortcut, the loss of each output is
    E(f(z) - f(t))^2 + LEAK E(z - t)^2 + d |W - start|^2 (after Zhang et al., 2016). The method is non-linear conjugate
    gradients (Fletcher-Reeves), preconditioned by `equations.solve`, with the Gauss-Newton step length.
    """
    activation = activation or torch.positive
    rows = sum(part.target.shape[1] if part.weights is None else part.weights.sum() for part in parts)
    values = [
        torch.baddbmm(mean if part.shortcut is None else mean + part.shortcut, part.x(), matrix) for part in parts
    ]
    scale = values[0].abs().mean()
    step = SLOPE_STEP * torch.where(scale > 0, scale, 1.0)
    previous, direction = None, matrix.new_zeros(())
    for number in range(rounds):
        # `descent` is minus half the loss's gradient. Its last row is for m, and the others are for W.
        descent = matrix.new_zeros(len(matrix), matrix.shape[1] + 1, matrix.shape[2])
        slopes = []
        for part, z in zip(parts, values, strict=True):
            activated = activation(z)
            slopes.append(activation(z + step).sub_(activated).div_(step))
            residual = (activation(part.target) - activated).mul_(slopes[-1]).add_(part.target - z, alpha=LEAK)
            residual = residual if part.weights is None else residual.mul_(part.weights)
            descent[:, :-1] += (residual.mT @ part.x()).mT
            descent[:, -1] += residual.sum(1) * equations.has_offset
        descent /= rows
        descent[:, :-1] -= equations.damping * (matrix - equations.start)
        preconditioned = torch.cat([equations.solve(descent[:, :-1]), descent[:, -1:]], 1)
        squared_norm = _dot(descent, preconditioned)
        direction = preconditioned if previous is None else preconditioned + direction * _ratio(squared_norm, previous)
        previous = squared_norm

        moves = [torch.baddbmm(direction[:, -1:], part.x(), direction[:, :-1]) for part in parts]
        curvature = equations.damping * _dot(direction[:, :-1], direction[:, :-1])
        for part, slope, move in zip(parts, slopes, moves, strict=True):
            weighted = move if part.weights is None else move * part.weights
            curvature += _dot(slope.square_().add_(LEAK).mul_(weighted), move) / rows
        length = _ratio(_dot(descent, direction), curvature)
        matrix, mean = matrix + length * direction[:, :-1], mean + length * direction[:, -1:]
        if number + 1 < rounds:
            for z, move in zip(values, moves, strict=True):
                z.addcmul_(length, move)
    return matrix, mean


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, keepdim=True)


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator > 1e-30, numerator / denominator, 0)
