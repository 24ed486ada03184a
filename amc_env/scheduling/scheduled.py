"""`Scheduled`: wraps the built stages, so that they take and return what the original network does."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from amc_env.base.outputs import output_tensors, plain_output
from amc_env.data.batch import Batch
from amc_env.graph.export import run_example
from amc_env.surgery.dry_run import outputs_match


class Scheduled(nn.Module):
    """Runs `stages` on inputs shaped like the example, at any batch size. Any other call falls back to `original`.

    `forward` may branch or loop on the batch size, so the first call at each size is checked against the original.
    """

    def __init__(self, stages: nn.Module, original: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        super().__init__()
        self.stages = stages
        self._original = [original]  # the list hides its weights from exports and from `state_dict`
        self._is_flat = all(map(torch.is_tensor, arguments))
        self._form = self._form_of(arguments)[1]
        self._output = _refill(output, repeat(torch.empty(0)))
        self._is_right: dict[tuple[Any, ...], bool] = {}
        self.eval()

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        leaves, form = self._form_of(arguments)
        is_recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if keywords or form != self._form or not (is_recorded or self.is_right_for(arguments)):
            return self._original[0](*arguments, **keywords)
        return self._run(*leaves)

    def is_right_for(self, arguments: tuple[Any, ...]) -> bool:
        """Whether the stages reproduce the original's outputs. The check runs once for each batch size."""
        leaves = arguments if self._is_flat else tree_leaves(arguments)
        sizes = tuple(leaf.shape[:1] for leaf in leaves if isinstance(leaf, Tensor))
        if sizes not in self._is_right:
            self._is_right[sizes] = self._agrees(arguments)
        return self._is_right[sizes]

    def _run(self, *leaves: Any) -> Any:
        return _refill(self._output, map(Tensor.contiguous, self.stages(*leaves)))

    def _form_of(self, arguments: tuple[Any, ...]) -> tuple[Sequence[Any], Any]:
        """The flattened arguments, and their signature: the pytree structure, sample shapes and non-tensor values."""
        leaves, structure = (arguments, None) if self._is_flat else tree_flatten(arguments)
        return leaves, (structure, [leaf.shape[1:] if isinstance(leaf, Tensor) else leaf for leaf in leaves])

    @torch.no_grad()
    def _agrees(self, arguments: tuple[Any, ...]) -> bool:
        generator = torch.Generator().manual_seed(0)

        def perturbed(x: Tensor) -> Tensor:  # an all-zero example would hide a wrong weight
            return x + torch.rand(x.shape, generator=generator).to(x) if x.is_floating_point() else x

        arguments = tree_map_only(Tensor, perturbed, arguments)
        try:
            outputs = (
                run_example(self._original[0], Batch(arguments)),
                run_example(self._run, Batch(tuple(tree_leaves(arguments)))),
            )
        except Exception:  # the stages hard-code another size, or an operator does not support this dtype
            return False
        return outputs_match(*(output_tensors(plain_output(output)) for output in outputs))

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._original[0]._apply(fn)
        return super()._apply(fn, recurse)


def _refill(template: Any, tensors: Iterator[Tensor]) -> Any:
    """`template` with each of its tensors replaced by the next of `tensors`."""
    if isinstance(template, Tensor):
        return next(tensors)
    if isinstance(template, Mapping):
        filled: Any = copy.copy(template)
        for key, value in template.items():
            filled[key] = _refill(value, tensors)
        return filled
    if dataclasses.is_dataclass(template):
        filled = copy.copy(template)
        for field in dataclasses.fields(template):
            object.__setattr__(filled, field.name, _refill(getattr(template, field.name), tensors))
        return filled
    if isinstance(template, tuple | list):
        items = [_refill(item, tensors) for item in template]
        return type(template)(*items) if hasattr(template, "_fields") else type(template)(items)
    return template
