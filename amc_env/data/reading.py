"""Reading the forms of data that users pass (tensors, Datasets and DataLoaders) as `Batch`es."""

from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from amc_env.data.batch import Batch
from amc_env.errors import InputError

Data = Tensor | Sequence[Any] | Dataset[Any] | DataLoader[Any]
BATCH_SIZE = 125
ACCEPTED = "give tensors as x, (x, y) or ((x1, x2), y), or a Dataset or DataLoader of those"


def is_batch(data: Any) -> bool:
    """Whether `data` is arrays in memory, in the form x, (x,), (x, y) or ((x1, x2), y)."""
    if not isinstance(data, tuple | list) or len(data) not in (1, 2):
        return _is_array(data)
    several = isinstance(data[0], tuple | list) and len(data[0]) > 0 and all(map(_is_array, data[0]))
    return _is_array(data[0]) or several


def as_batch(data: Any) -> Batch:
    """Convert what `is_batch` accepts to CPU tensors, with floats in float32. Labels are kept if they are classes."""
    if not is_batch(data):
        raise InputError(f"the data yields a {type(data).__name__} that is not inputs and labels: {ACCEPTED}")
    inputs: Any
    labels: Any
    inputs, labels = (data, None) if _is_array(data) else (*data, None)[:2]
    parts = [torch.as_tensor(part).detach().cpu() for part in ([inputs] if _is_array(inputs) else inputs)]
    sizes = [len(part) if part.ndim else 0 for part in (*parts, *([labels] if _is_array(labels) else []))]
    if not sizes[0]:
        raise InputError(f"the data is empty: {ACCEPTED}")
    if len(set(sizes)) > 1:
        raise InputError(f"the data's inputs and labels have the lengths {sizes}: give one of each for every sample")
    args = tuple(part.float() if part.is_floating_point() else part for part in parts)
    return Batch(args, target=_class_indices(labels, sizes[0]))


def batches(data: Data) -> Iterator[Batch]:
    """Every sample of `data`, a batch at a time."""
    if is_batch(data):
        yield from as_batch(data).split(BATCH_SIZE)
    elif isinstance(data, DataLoader | Dataset) or _is_indexable(data):
        loader = data if isinstance(data, DataLoader) else DataLoader(data, BATCH_SIZE)  # type: ignore[arg-type]
        yield from map(as_batch, loader)
    else:
        raise InputError(f"the data is a {type(data).__name__}: {ACCEPTED}")


def indexable_dataset(data: Data) -> tuple[Any, Any] | None:
    """The data set behind `data` and its collate function, or None if samples cannot be read by index."""
    if isinstance(data, DataLoader) and _visits_whole_dataset(data):
        return data.dataset, data.collate_fn
    return (data, default_collate) if _is_indexable(data) else None


def known_labels(dataset: Any) -> Tensor | None:
    """All class labels, if they are available without reading the inputs."""
    if is_batch(dataset):
        return as_batch(dataset).target
    if not _is_indexable(dataset):
        return None
    if isinstance(dataset, Subset):
        labels = known_labels(dataset.dataset)
        return None if labels is None else labels[torch.as_tensor(dataset.indices, dtype=torch.long)]
    is_labelled_tensors = isinstance(dataset, TensorDataset) and len(dataset.tensors) == 2
    return _class_indices(
        dataset.tensors[1] if is_labelled_tensors else getattr(dataset, "targets", None), len(dataset)
    )


def _class_indices(labels: Any, size: int) -> Tensor | None:
    try:
        y = torch.as_tensor(labels).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        return None
    return y.long().flatten() if y.shape in ((size,), (size, 1)) and (y == y.long()).all() else None


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _is_indexable(data: Any) -> bool:
    if isinstance(data, IterableDataset | Tensor | np.ndarray | str | dict):
        return False
    return isinstance(data, Sized) and hasattr(data, "__getitem__")


def _visits_whole_dataset(loader: DataLoader[Any]) -> bool:
    """Whether `loader` yields each sample of an indexable data set once.

    Samples are then drawn from the data set itself, because the loader's first batches may all be of one class.
    """
    plain = type(loader.sampler) in (torch.utils.data.SequentialSampler, torch.utils.data.RandomSampler)
    return plain and loader.batch_size is not None and _is_indexable(loader.dataset)
