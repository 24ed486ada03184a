"""Finds which of a network's outputs count, their batch axes, and the axes that follow the input's size."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves_with_path

from amc_env.base.outputs import plain_output
from amc_env.data.batch import Batch
from amc_env.data.padding import valid_on
from amc_env.data.sizes import resized, sample_at
from amc_env.graph.export import run_checked

CACHE_KEYS = ("past_key_values", "cache", "cache_params", "mems")
Leaves = list[tuple[list[str], Tensor]]


@dataclass(frozen=True)
class Output:
    """The output's tensor number `index`, whose samples lie along `batch_axis`.

    `varying` are the axes, counted with the batch's first, whose length follows the input's size. They have up to
    `positions` positions, some of which may be padding.
    """

    index: int
    batch_axis: int = 0
    varying: tuple[int, ...] = ()
    positions: int = 1

    def batch_first(self, tensor: Tensor, batch_size: int) -> Tensor:
        moved = tensor.movedim(self.batch_axis, 0).float()
        return moved if len(moved) == batch_size else moved.unflatten(0, (batch_size, -1))

    def by_position(self, tensor: Tensor, masks: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """A `batch_first` tensor as samples x positions x channels, and which of its positions are not padding."""
        moved = tensor.movedim(self.varying, tuple(range(1, len(self.varying) + 1)))
        grid = moved.shape[1 : len(self.varying) + 1]
        valid = valid_on(masks, grid, may_resample=True)
        if valid is None:
            valid = torch.ones(len(tensor), math.prod(grid), dtype=torch.bool)
        return moved.reshape(*valid.shape, -1), valid.to(tensor.device)


def find_outputs(network: Callable[..., Any], samples: Batch, is_chosen: bool = False) -> tuple[Output, ...]:
    """Every floating output that has a batch axis and is no cache or loss. The likeliest class scores come first.

    With `is_chosen`, `network` returns a pair as `put_first_` makes it. The first of the pair then comes first, and
    alone if the samples have no class labels.
    """
    first = sample_at(samples, 0)
    three = resized(samples[torch.arange(3) % len(samples)], first.sample_shapes)
    small, large = _leaves(network, three[:2]), _leaves(network, three)
    if len(small) != len(large):
        return ()
    others = [leaves for leaves in _at_other_sizes(network, samples, three[:2]) if len(leaves) == len(small)]
    found, seen = [], set()
    for index, ((keys, two), (_, more)) in enumerate(zip(small, large, strict=True)):
        axes = [axis for axis, sizes in enumerate(zip(two.shape, more.shape, strict=False)) if sizes[0] != sizes[1]]
        is_batched = len(axes) == 1 and 3 * two.shape[axes[0]] == 2 * more.shape[axes[0]] and two.numel()
        is_picked = is_chosen and keys[0] == "0"
        is_left_out = is_chosen and samples.target is None and not is_picked
        if is_batched and not is_left_out and two.is_floating_point() and id(two) not in seen:
            seen.add(id(two))
            output = _output(index, axes[0], [two, *(leaves[index][1] for leaves in others)], first)
            found.append((not is_picked and any(map(_is_cache_or_loss, keys)), not is_picked, _rank(keys, two), output))
    # If nothing else is returned, an output with such a key is the network's result.
    counted = [each for each in found if not each[0]] or found
    return tuple(each[-1] for each in sorted(counted, key=lambda each: each[:-1]))


def _output(index: int, batch_axis: int, tensors: Sequence[Tensor], sample: Batch) -> Output:
    """`tensors` are the output at each input size tried. With only one, a sequence is told by its mask's length."""
    shapes = [Output(index, batch_axis).batch_first(tensor, 2).shape for tensor in tensors]
    varying = tuple(axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1)
    if len(tensors) == 1 and len(shapes[0]) > 2 and any(valid.shape[1:] == shapes[0][1:2] for valid in sample.valid()):
        varying = (1,)
    return Output(index, batch_axis, varying, max(math.prod(shape[axis] for axis in varying) for shape in shapes))


def _at_other_sizes(network: Callable[..., Any], samples: Batch, pair: Batch) -> Iterator[Leaves]:
    """The outputs for the smallest and the largest samples or, if all have one size, for a shorter mask."""
    if samples.sizes is not None:
        varies = samples.sizes.amin(0) < samples.sizes.amax(0)
        for index in torch.cat([samples.sizes.argmin(0)[varies], samples.sizes.argmax(0)[varies]]).unique().tolist():
            yield _leaves(network, sample_at(samples, index).at_least_two())
    elif lengths := {length for valid in pair.valid() for length in valid.shape[1:]}:
        shapes = [tuple(-(-size // 2) if size in lengths else size for size in shape) for shape in pair.sample_shapes]
        with contextlib.suppress(Exception):  # the network may take only one length
            yield _leaves(network, resized(pair, shapes))


def _leaves(network: Callable[..., Any], batch: Batch) -> Leaves:
    """The output's tensors, each with the keys and indices that lead to it."""
    found = tree_leaves_with_path(plain_output(run_checked(network, batch)))
    return [
        ([str(getattr(entry, "key", getattr(entry, "idx", ""))).lower() for entry in path], leaf)
        for path, leaf in found
        if isinstance(leaf, Tensor)
    ]


def _is_cache_or_loss(key: str) -> bool:
    return key in CACHE_KEYS or not {"loss", "losses"}.isdisjoint(key.split("_"))


def _rank(keys: Sequence[str], tensor: Tensor) -> tuple[bool, bool, bool]:
    """Class scores are a matrix, and are preferably named logits and not auxiliary."""
    return tensor.ndim != 2, any(key.startswith("aux") for key in keys), keys[-1:] != ["logits"]
