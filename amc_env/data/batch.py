"""`Batch`: the inputs of one call of a network, and their target."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_leaves_with_path, tree_map_only, tree_structure

from amc_env.data.padding import PaddingMask

Output = TypeVar("Output")


@dataclass(frozen=True, eq=False)
class Batch:
    """Samples that a network takes as `model(*args, **kwargs)`.

    All three fields are pytrees (nested tuples, lists and dicts) whose tensors have the samples along axis 0. The data
    readers set `target` to a tensor of class indices, or to None where the data has no such labels.

    `parameters` names the first of `args`. `masks` are the inputs that mark padding. With `is_listed`, the network
    takes its first argument as a list of samples.

    If the samples differ in size, `sizes` has a row for each: the shapes of all its tensors, one after another. Each
    sample then fills only a corner of its place in the tensors, and must be taken out by sizes.py before it is run.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    target: Any = None
    parameters: tuple[str, ...] = ()
    masks: tuple[PaddingMask, ...] = ()
    is_listed: bool = False
    sizes: Tensor | None = None

    @property
    def leaves(self) -> list[Any]:
        """The flattened inputs, in the order in which `torch.export` numbers them."""
        return tree_leaves((self.args, self.kwargs))

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    @property
    def names(self) -> list[str]:
        """Each tensor's innermost key, or else the name of its parameter, or else ""."""
        named = [*zip((*self.parameters, *[""] * len(self.args)), self.args, strict=False), *self.kwargs.items()]
        return [
            next((str(entry.key) for entry in reversed(path) if hasattr(entry, "key")), name)
            for name, value in named
            for path, leaf in tree_leaves_with_path(value)
            if isinstance(leaf, Tensor)
        ]

    @property
    def structure(self) -> tuple[Any, ...]:
        """What two batches must share to be joined. Their sizes may differ."""
        return tree_structure((self.args, self.kwargs)), [tensor.ndim for tensor in self.tensors]

    @property
    def sample_shapes(self) -> list[tuple[int, ...]]:
        return [tuple(tensor.shape[1:]) for tensor in self.tensors]

    @property
    def sample_bytes(self) -> int:
        return max(sum(tensor[0].nbytes for tensor in self.tensors), 1)

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: slice | Tensor) -> Self:
        """The selected samples with their targets. A slice gives views, and a tensor of indices gives copies."""
        parts = {"args": self.args, "kwargs": self.kwargs, "target": self.target, "sizes": self.sizes}
        return replace(self, **tree_map_only(Tensor, lambda tensor: tensor[index], parts))

    def valid(self) -> list[Tensor]:
        """For each of `masks`, which positions are not padding."""
        return [mask.valid(self.tensors) for mask in self.masks]

    def split(self, size: int) -> list[Self]:
        return [self[start : start + size] for start in range(0, len(self), size)]

    def map(self, function: Callable[[Tensor], Any]) -> Self:
        """Apply `function` to every input tensor. The target is left as it is."""
        args, kwargs = tree_map_only(Tensor, function, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def to(self, device: torch.device) -> Self:
        """Move the inputs. The target stays on the CPU, where predictions are scored."""
        return self.map(lambda tensor: tensor.to(device))

    def clone(self) -> Self:
        """A compact copy. A slice would keep the whole storage that it is a view of."""
        return self[torch.arange(len(self))]

    def without_target(self) -> Self:
        return replace(self, target=None)

    def at_least_two(self) -> Self:
        """Copies of the inputs, safe to run any `forward` on.

        A single sample is doubled, because `squeeze()` in `forward` would remove a batch axis of size 1.
        """
        return self.map(lambda tensor: torch.cat([tensor] * (2 if len(tensor) == 1 else 1)))

    def feed(self, model: Callable[..., Output]) -> Output:
        assert self.sizes is None, "samples of different sizes cannot be run together"
        args = (list(self.args[0]), *self.args[1:]) if self.is_listed else self.args
        return model(*args, **self.kwargs)
