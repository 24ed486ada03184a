"""A network's inputs: one tensor, or one for each argument of `forward`, with the samples along axis 0."""

import torch
from torch import Tensor

Inputs = Tensor | tuple[Tensor, ...]


def as_tuple(x: Inputs) -> tuple[Tensor, ...]:
    return x if isinstance(x, tuple) else (x,)


def count(x: Inputs) -> int:
    return len(as_tuple(x)[0])


def take(x: Inputs, index: slice | Tensor) -> Inputs:
    return tuple(part[index] for part in x) if isinstance(x, tuple) else x[index]


def split(x: Inputs, size: int) -> list[tuple[Tensor, ...]]:
    """The arguments for each batch of `size` samples."""
    return list(zip(*(part.split(size) for part in as_tuple(x)), strict=True))


def at_least_two(arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Copies to run a network on. A lone sample is doubled, since `squeeze()` would take its axis away."""
    return tuple(torch.cat([part] * (2 if len(part) == 1 else 1)) for part in arguments)


def sample_shapes(x: Inputs) -> list[tuple[int, ...]]:
    return [tuple(part.shape[1:]) for part in as_tuple(x)]
