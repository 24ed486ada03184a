"""Muon (Jordan et al., 2024): momentum whose update is orthogonalised, for weight matrices, and Adam for the rest.

`torch.optim.Muon` takes only two-dimensional weights and computes in bfloat16, which most CPUs emulate slowly.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
NEWTON_SCHULZ_STEPS = 5
# The coefficients of the quintic iteration, which brings every singular value near 1.
A, B, C = 3.4445, -4.7750, 2.0315
# Orthogonalising costs (shorter side)^2 * (longer side), so a larger matrix is split into blocks of this shorter side.
MAX_SIDE = 256


class Muon(torch.optim.Adam):
    """A parameter group with `is_matrix` gets Muon's update, whose root mean square is the group's `lr`."""

    def __init__(self, groups: Iterable[dict[str, Any]], max_side: int = MAX_SIDE) -> None:
        super().__init__(groups, betas=(MOMENTUM, 0.99))
        self._max_side = max_side

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"] if group["is_matrix"] else ():
                if weight.grad is None:
                    continue
                if group.get("is_sparse"):  # the zeros' gradients never shrink, and would take over the update
                    weight.grad.mul_(weight != 0)
                if "momentum" not in self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                momentum = self.state[weight]["momentum"]
                momentum.lerp_(weight.grad, 1 - MOMENTUM)
                nesterov = weight.grad.lerp(momentum, MOMENTUM)
                weight.sub_(orthogonalise(nesterov.flatten(1), self._max_side).reshape(weight.shape), alpha=group["lr"])
                weight.grad = None  # so that Adam skips it
        super().step()


def orthogonalise(matrix: Tensor, max_side: int = MAX_SIDE) -> Tensor:
    """About UV', for the singular value decomposition USV' of `matrix`, scaled to a root mean square of 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T, max_side).T
    if len(matrix) > max_side:
        blocks = matrix.tensor_split(math.ceil(len(matrix) / max_side))
        return torch.cat([orthogonalise(block, max_side) for block in blocks])
    x = matrix / matrix.abs().max().clamp_min(1e-30)  # the norm of a tiny gradient would underflow
    x = x / x.norm().clamp_min(1)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=B, alpha=C), x, beta=A)
    return x * (math.sqrt(x.numel()) / x.norm().clamp_min(1e-3))


def parameter_group(parameter: Tensor, learning_rate: float, is_matrix: bool, min_rms: float = 0.0) -> dict[str, Any]:
    """A group whose `peak` learning rate is `learning_rate` times the RMS of the parameter's non-zero elements.

    Steps are then relative to the weights' scale, so that one `learning_rate` suits every network.
    """
    rms = float((parameter.detach().square().sum() / parameter.count_nonzero().clamp_min(1)).sqrt())
    return {"params": [parameter], "peak": learning_rate * max(rms, min_rms), "is_matrix": is_matrix}
