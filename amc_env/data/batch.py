"""`Batch`: the inputs of one call of a network, and their target."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Output = TypeVar("Output")


@dataclass(frozen=True, eq=False)
class Batch:
    """Samples that a network takes as `model(*args, **kwargs)`.

    All three fields are pytrees (nested tuples, lists and dicts) whose tensors have the samples along axis 0. The data
    readers set `target` to a tensor of class indices, or to None where the data has no such labels.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    target: Any = None

    @property
    def leaves(self) -> list[Any]:
        """The flattened inputs, in the order in which `torch.export` numbers them."""
        return tree_leaves((self.args, self.kwargs))

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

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
        parts = tree_map_only(Tensor, lambda tensor: tensor[index], (self.args, self.kwargs, self.target))
        return type(self)(*parts)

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
        """A compact copy. Pickling a slice would write the whole storage that it is a view of."""
        return self[torch.arange(len(self))]

    def without_target(self) -> Self:
        return replace(self, target=None)

    def at_least_two(self) -> Self:
        """Copies of the inputs, safe to run any `forward` on.

        A single sample is doubled, because `squeeze()` in `forward` would remove a batch axis of size 1.
        """
        return self.map(lambda tensor: torch.cat([tensor] * (2 if len(tensor) == 1 else 1)))

    def feed(self, model: Callable[..., Output]) -> Output:
        return model(*self.args, **self.kwargs)
