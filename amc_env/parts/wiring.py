"""`Wiring`: runs some parts of a network without the code around them, which cannot be traced.

A part's input is either another part's output, or is *captured*: recorded while the whole original network runs.
A captured input may have many rows for one sample, such as a detector's regions. Only `MAX_ROWS` of them are kept.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_unflatten

from amc_env.base.outputs import output_tensors, plain_output
from amc_env.base.reads import TensorReads
from amc_env.data.batch import Batch
from amc_env.data.padding import PaddingMask
from amc_env.data.samples import first_samples
from amc_env.data.sizes import by_size
from amc_env.graph.export import example_batch
from amc_env.parts.calls import Call, record_calls

MAX_ROWS = 16
CAPTURE_BYTES = 2**20


@dataclass(frozen=True)
class Captured:
    """A captured input, stored as samples x `rows` x the rest, or without that axis if it has one row."""

    rows: int


@dataclass(frozen=True)
class Passed:
    """The output number `index` of the call number `call`."""

    call: int
    index: int


@dataclass(frozen=True)
class Step:
    """A call of the part `name`. Each leaf is `Captured`, `Passed`, or a constant."""

    name: str
    leaves: tuple[Any, ...]
    spec: TreeSpec


@dataclass(frozen=True)
class Wiring:
    """`internal` are the outputs that only other parts read. Only their channels can be cut."""

    steps: tuple[Step, ...]
    internal: frozenset[Passed]

    @classmethod
    def of(cls, model: nn.Module, names: Collection[str], example: Batch, is_complete: bool) -> Self:
        """`is_complete` says that the example runs every layer. Otherwise a branch not taken could read any output."""
        with TensorReads() as reads:
            calls, output = record_calls(model, names, example_batch(example, 1), reads)
        returned = {id(tensor) for tensor in output_tensors(output)}

        def leaf(call: Call, index: int) -> Any:
            if index in call.sources:
                return Passed(*call.sources[index])
            value = call.leaves[index]
            return Captured(min(len(value), MAX_ROWS)) if isinstance(value, Tensor) else value

        steps = tuple(Step(c.name, tuple(leaf(c, index) for index in range(len(c.leaves))), c.spec) for c in calls)
        passed = {
            each: calls[each.call].outputs[each.index] for s in steps for each in s.leaves if isinstance(each, Passed)
        }
        internal = (each for each, tensor in passed.items() if tensor not in reads and id(tensor) not in returned)
        return cls(steps, frozenset(internal if is_complete else ()))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(step.name for step in self.steps))

    def capture(self, model: nn.Module, samples: Batch) -> Batch | None:
        """The captured inputs, followed by the samples' masks. None if no sample could be captured.

        A sample is left out if the network makes other calls for it, or has no rows for a part.
        """
        order: list[Tensor] = []

        def batches() -> Iterator[Batch]:
            for indices, captured in self._capture_each(model, samples):
                order.append(indices)
                yield captured

        stream = batches()
        if (first := next(stream, None)) is None:
            return None
        captured = first_samples(chain([first], stream), len(samples))
        return captured[torch.cat(order)[: len(captured)].argsort()]

    def _capture_each(self, model: nn.Module, samples: Batch) -> Iterator[tuple[Tensor, Batch]]:
        """Rows can be assigned to their sample only if it runs alone."""
        has_rows = any(isinstance(leaf, Captured) and leaf.rows > 1 for step in self.steps for leaf in step.leaves)
        for indices, batch in by_size(samples, 1 if has_rows else max(CAPTURE_BYTES // samples.sample_bytes, 1)):
            if captured := self._captured(model, batch):
                yield indices, captured
            elif len(batch) > 1:
                singles = zip(indices.split(1), (self._captured(model, one) for one in batch.split(1)), strict=True)
                yield from ((index, single) for index, single in singles if single)

    def _captured(self, model: nn.Module, batch: Batch) -> Batch | None:
        calls, tensors = record_calls(model, self.names, batch)[0], []
        if [(call.name, call.spec) for call in calls] != [(step.name, step.spec) for step in self.steps]:
            return None
        for call, step in zip(calls, self.steps, strict=True):
            for value, leaf in zip(call.leaves, step.leaves, strict=True):
                if not isinstance(leaf, Captured):
                    continue
                if not len(value) or (len(batch) > 1 and len(value) != len(batch)):
                    return None
                if len(batch) == 1:
                    value = value[torch.arange(leaf.rows) * len(value) // leaf.rows]
                tensors.append(value[None] if leaf.rows > 1 else value)
        valid = batch.valid()
        masks = tuple(PaddingMask(len(tensors) + number, "valid") for number in range(len(valid)))
        return Batch((*tensors, *valid), target=batch.target, masks=masks)


class Parts(nn.Module):
    """The parts of `model` under their own names, so that a tensor has one name here and in `model`.

    It takes the captured inputs, and returns the parts' outputs that are not internal.
    """

    def __init__(self, model: nn.Module, wiring: Wiring) -> None:
        super().__init__()
        self._wiring = wiring
        for name in wiring.names:
            parent: nn.Module = self
            *path, last = name.split(".")
            for step in path:
                parent = parent._modules.setdefault(step, nn.Module()) or parent
            parent._modules[last] = model.get_submodule(name)
        self.training = model.training

    def forward(self, *captured: Tensor) -> list[Tensor]:
        inputs, outputs = iter(captured), dict[Passed, Tensor]()

        def value(leaf: Any) -> Any:
            if isinstance(leaf, Captured):
                return next(inputs).flatten(0, 1) if leaf.rows > 1 else next(inputs)
            return outputs[leaf] if isinstance(leaf, Passed) else leaf

        for number, step in enumerate(self._wiring.steps):
            args, kwargs = tree_unflatten(list(map(value, step.leaves)), step.spec)
            results = output_tensors(plain_output(self.get_submodule(step.name)(*args, **kwargs)))
            outputs |= {Passed(number, index): result for index, result in enumerate(results)}
        return [result for key, result in outputs.items() if key not in self._wiring.internal]
