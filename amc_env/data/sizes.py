"""Samples of different sizes: storing them in one `Batch`, running them, and bringing them to one size."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from amc_env.data.batch import Batch
from amc_env.errors import InputError

Shapes = Sequence[tuple[int, ...]]
# The one size at which a network is traced and refitted holds this share of the samples. A few very long ones would
# otherwise make all the others slow.
COVERED_SHARE = 0.95


def concatenate(batches: Iterable[Batch], max_count: Callable[[Shapes], int]) -> Batch | None:
    """The first samples of `batches`, as many as `max_count` allows for the largest shapes so far.

    They are copied into preallocated tensors, because `torch.cat` would need twice the memory.
    """
    stored, filled = None, 0
    labels, sizes = list[Tensor | None](), list[Tensor]()
    for batch in batches:
        if stored is not None:
            check_structure(batch, stored, "one batch's")
        shapes = batch.sample_shapes if stored is None else _enclosing(stored.sample_shapes, batch.sample_shapes)
        if stored is None or shapes != stored.sample_shapes:
            stored = _enlarged(batch[:0] if stored is None else stored[:filled], shapes, max_count(shapes))
        batch = batch[: max(len(stored) - filled, 0)]
        for destination, values in zip(stored.tensors, batch.tensors, strict=True):
            _corner(destination[filled:], values.shape).copy_(values)
        labels.append(batch.target)
        sizes.append(_sizes(batch))
        stored = replace(stored, masks=tuple(mask for mask in stored.masks if mask in batch.masks))
        if (filled := min(filled + len(batch), len(stored))) == len(stored):
            break
    if stored is None:
        return None
    table, known = torch.cat(sizes)[:filled], [y for y in labels if y is not None]
    target = torch.cat(known)[:filled] if len(known) == len(labels) else None
    return replace(stored[:filled], target=target, sizes=None if table.equal(_sizes(stored[:filled])) else table)


def check_structure(samples: Batch, others: Batch, name: str) -> None:
    if samples.structure != others.structure:
        found, expected = (dict(zip(each.names, each.sample_shapes, strict=True)) for each in (samples, others))
        raise InputError(f"{name} inputs are {found} and the others {expected}: give all data the same form")


def by_size(samples: Batch, max_count: int) -> Iterator[tuple[Tensor, Batch]]:
    """Batches of up to `max_count` samples of one size, as they were given, each with its indices in `samples`."""
    if samples.sizes is None:
        yield from zip(torch.arange(len(samples)).split(max_count), samples.split(max_count), strict=True)
        return
    members = defaultdict(list)
    for index, size in enumerate(samples.sizes.tolist()):
        members[tuple(size)].append(index)
    for size, indices in members.items():
        trimmed = _trimmed(samples, size)
        for some in torch.tensor(indices).split(max_count):
            yield some, trimmed[some]


def sample_at(samples: Batch, index: int) -> Batch:
    """One sample, at its own size."""
    return next(by_size(samples[index : index + 1], 1))[1]


def at_usual_size(samples: Batch) -> Batch:
    """The samples at the smallest size that holds `COVERED_SHARE` of them, on each axis."""
    if samples.sizes is None:
        return samples
    size = samples.sizes.double().quantile(COVERED_SHARE, 0, interpolation="higher").long().tolist()
    return resized(samples, _trimmed(samples, size).sample_shapes)


def resized(samples: Batch, shapes: Shapes) -> Batch:
    """Samples of one size. A larger one is cropped. A smaller one is repeated, and a mask marks the repeat as padding.

    Repeating keeps the statistics of real data, where zeros would not. The refit compares the pruned network with the
    original on the same input, so it needs no more than that.
    """
    if samples.sizes is None and samples.sample_shapes == list(shapes):
        return samples
    parts = list(by_size(samples, len(samples)))
    whole = _enlarged(samples[:0], shapes, len(samples))
    for indices, part in parts:
        for destination, values in zip(whole.tensors, _resized_tensors(part, shapes), strict=True):
            destination[indices] = values
    return replace(whole, target=samples.target)


def _resized_tensors(samples: Batch, shapes: Shapes) -> list[Tensor]:
    # Sequences that are padded on the left keep their ends, which is where a network reads its result.
    keeps_end = any(valid.ndim == 2 and not valid[:, 0].all() for valid in samples.valid())
    masks, tensors = {mask.index: mask for mask in samples.masks}, []
    for index, (values, shape) in enumerate(zip(samples.tensors, shapes, strict=True)):
        mask = masks.get(index)
        for axis, length in enumerate(shape, 1):
            if (old := values.shape[axis]) != length:
                positions = torch.arange(length, device=values.device) + (old - length) * keeps_end
                values = values.index_select(axis, positions % old)
                if mask:
                    values.movedim(axis, 0)[(positions < 0) | (positions >= old)] = mask.kind == "padding"
        tensors.append(values.clamp_max(shapes[0][mask.axis - 1]) if mask and mask.kind == "lengths" else values)
    return tensors


def _sizes(samples: Batch) -> Tensor:
    if samples.sizes is not None:
        return samples.sizes
    size = [length for shape in samples.sample_shapes for length in shape]
    return torch.tensor(size, dtype=torch.long).expand(len(samples), -1)


def _enclosing(first: Shapes, second: Shapes) -> Shapes:
    return [tuple(map(max, one, other)) for one, other in zip(first, second, strict=True)]


def _corner(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor[tuple(map(slice, shape))]


def _trimmed(samples: Batch, size: Sequence[int]) -> Batch:
    lengths = iter(size)
    trimmed = samples.map(lambda tensor: _corner(tensor, [len(tensor), *(next(lengths) for _ in tensor.shape[1:])]))
    return replace(trimmed, sizes=None)


def _enlarged(samples: Batch, shapes: Shapes, count: int) -> Batch:
    """Room for `count` samples of these shapes, which starts with `samples`."""
    remaining = iter(shapes)

    def enlarge(tensor: Tensor) -> Tensor:
        room = tensor.new_empty(count, *next(remaining))
        if len(tensor):
            _corner(room, tensor[:count].shape).copy_(tensor[:count])
        return room

    return replace(samples.map(enlarge), target=None, sizes=None)
