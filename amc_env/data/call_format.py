"""`CallFormat`: which parts of a loader's batch are inputs, how `forward` takes them, and which are labels."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from amc_env.base.outputs import CONSTANTS
from amc_env.data.batch import Batch
from amc_env.data.padding import find_masks
from amc_env.data.sizes import concatenate
from amc_env.errors import InputError

ACCEPTED = "give tensors as x, (x, y), ((x1, x2), y) or a dict, or a Dataset or DataLoader of those"
# Class labels are looked for under these keys, in this order.
TARGET_KEYS = ("labels", "label", "targets", "target", "y", "label_ids", "class", "cls", "category")


@dataclass(frozen=True)
class CallFormat:
    """A batch is a sequence of elements, or else one element. The first `inputs` elements are passed to `forward`.

    `first` says how the first of them is passed:

    - "argument": as it is. Of a mapping, only `keys` are kept.
    - "unpacked": it is a sequence of arguments.
    - "keywords": its `keys` are keyword arguments.
    - "field": its only key names the argument.
    - "listed": it is a list with a tensor for each sample, as a detector takes its images.
    - "whole": the batch is itself the one argument.

    `names` are `forward`'s positional parameters. With `is_plain`, there are no masks and no one-hot labels.
    """

    first: Literal["argument", "unpacked", "keywords", "field", "listed", "whole"] = "argument"
    inputs: int = 1
    keys: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    is_plain: bool = False

    def __call__(self, item: Any) -> Batch:
        """The batch as CPU tensors, with floats in float32. Labels are kept only if they are classes."""
        elements = [as_tensors(item)] if self.first == "whole" else elements_of(item)
        if self.first == "listed":
            images = elements if isinstance(elements[0], Tensor) else elements[0]
            listed = concatenate((self._batch((x[None],), {}, []) for x in images), lambda _: len(images))
            assert listed is not None
            target = self._labels([] if images is elements else elements[1:], len(images))
            return replace(listed, target=target, is_listed=True)
        head, others, rest = elements[0], tuple(elements[1 : self.inputs]), elements[self.inputs :]
        if isinstance(head, dict):
            if missing := [key for key in self.keys if key not in head]:
                raise InputError(f"one batch has no {missing[0]!r}: give all batches the same keys")
            by_name = {str(key).lower(): value for key, value in head.items() if key not in self.keys}
            rest = [*(by_name[key] for key in TARGET_KEYS if key in by_name), *rest]
            head = {key: head[key] for key in self.keys}
        if self.first == "keywords":
            return self._batch((), head, rest)
        first = head.values() if self.first == "field" else head if self.first == "unpacked" else [head]
        return self._batch((*first, *others), {}, rest)

    def _batch(self, args: tuple[Any, ...], kwargs: dict[str, Any], rest: Sequence[Any]) -> Batch:
        batch = Batch(args, kwargs, parameters=self.names)
        if odd := [leaf for leaf in batch.leaves if not isinstance(leaf, (Tensor, *CONSTANTS))]:
            raise InputError(f"the data yields a {type(odd[0]).__name__} where a tensor is needed: {ACCEPTED}")
        if not batch.tensors:
            raise InputError(f"the data yields no tensors: {ACCEPTED}")
        labels = [each for each in rest[:1] if isinstance(each, Tensor) and isinstance(args[0] if args else 0, Tensor)]
        sizes = [len(part) if part.ndim else 0 for part in (*batch.tensors, *labels)]
        if not sizes[0]:
            raise InputError(f"the data is empty: {ACCEPTED}")
        # A target of another form, such as a row for each box, may have any length.
        if len(set(sizes if labels and labels[0].ndim < 2 else sizes[: len(batch.tensors)])) > 1:
            raise InputError(
                f"the data's inputs and labels have the lengths {sizes}: give one of each for every sample, on axis 0"
            )
        batch = batch.map(lambda x: x.detach().cpu().float() if x.is_floating_point() else x.detach().cpu())
        masks = () if self.is_plain else find_masks(batch.tensors, batch.names)
        return replace(batch, target=self._labels(rest, sizes[0]), masks=masks)

    def _labels(self, candidates: Sequence[Any], size: int) -> Tensor | None:
        return class_indices(candidates[0], size, not self.is_plain) if candidates else None


def elements_of(item: Any) -> list[Any]:
    item = as_tensors(item)
    if isinstance(item, tuple | list) and not item:
        raise InputError(f"the data is empty: {ACCEPTED}")
    return list(item) if isinstance(item, tuple | list) else [item]


def as_tensors(value: Any) -> Any:
    """Arrays and lists of numbers become tensors, and mappings and dataclasses become dicts."""
    if isinstance(value, Mapping):
        return {key: as_tensors(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: as_tensors(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, list) and value and all(isinstance(leaf, Number) for leaf in tree_leaves(value)):
        try:
            return torch.tensor(value)
        except (TypeError, ValueError, RuntimeError):  # its rows differ in length, or are dicts
            return value
    if isinstance(value, tuple | list):
        items = [as_tensors(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return tree_map_only(np.ndarray, lambda x: to_tensor(x) if x.dtype.kind in "biuf" else x, value)


def to_tensor(value: Any) -> Tensor:
    """`torch.as_tensor`, which refuses an array with negative strides or a foreign byte order."""
    if isinstance(value, np.ndarray) and (min(value.strides, default=0) < 0 or not value.dtype.isnative):
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    return torch.as_tensor(value)


def is_target_name(name: str) -> bool:
    name = name.lower()
    return name in (*TARGET_KEYS, "start_positions", "end_positions") or name.endswith(("_label", "_labels"))


def class_indices(labels: Any, size: int, allow_one_hot: bool = True) -> Tensor | None:
    """`labels` as one class index for each of `size` samples, or None if they are anything else."""
    try:
        y = to_tensor(labels).detach().cpu()
    except (TypeError, ValueError, RuntimeError, KeyError):
        return None
    if y.shape in ((size,), (size, 1)):
        return y.long().flatten() if (y == y.long()).all() else None
    is_one_hot = y.shape[:-1] == (size,) and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all()
    return y.long().argmax(1) if is_one_hot and allow_one_hot else None
