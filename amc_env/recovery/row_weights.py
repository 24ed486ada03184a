"""Weights for the rows of a transformer's least-squares fits.

A few tokens, such as a language model's first, have residual values that are dozens of times the others'. They would
dominate a plain fit, although the norm that follows sees only each token's relative error.
"""

from torch import Tensor

from amc_env.graph.layers import Layer
from amc_env.surgery.program import Program


def has_row_weights(layer: Layer, program: Program) -> bool:
    return program.has_attention and layer.window is None and layer.shortcut is not None and layer.positions > 1


def row_weights(target: Tensor) -> Tensor:
    """min(1, median / |t|^2) for each row t of the original's value after the residual sum, as a column."""
    squares = target.square().sum(-1, keepdim=True).clamp_min(1e-30)
    return (squares.median() / squares).clamp_max(1)
