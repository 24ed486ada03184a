"""Traces the whole network or, if that fails, the largest submodules that can be traced."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from amc_env.base.copying import copy_module
from amc_env.base.outputs import output_tensors
from amc_env.base.versions import FIRST_ANALYSIS
from amc_env.data.batch import Batch
from amc_env.errors import InputError, TraceError, suggest
from amc_env.graph.blocks import is_within
from amc_env.graph.export import TRACED_BATCH, example_batch, run_checked, run_example
from amc_env.graph.trace import Trace, trace_network
from amc_env.parts.calls import call_shapes
from amc_env.parts.scope import Scope
from amc_env.parts.wiring import Wiring

# A part may get no rows for a sample, as a mask head does if nothing is detected. So this many samples are tried.
EXAMPLES = 8
PER_SAMPLE = "the network takes or returns a list with an entry for each sample"


@dataclass(frozen=True)
class Traced:
    """`example` is a batch for the whole network, and `inputs` the same batch for the traced module.

    If parts were chosen because the whole network's trace failed, `failure` is that error.
    """

    scope: Scope
    trace: Trace
    example: Batch
    inputs: Batch
    failure: TraceError | None = None


def trace_whole_or_parts(working: nn.Module, samples: Batch, scope: Scope, submodules: Sequence[str]) -> Traced:
    """`working` is a working copy, and `samples` have one size. `submodules` names the parts, if the user does."""
    example = example_batch(samples)
    output = run_checked(working, example)
    if submodules:
        return _Chooser(working, samples, scope).named(submodules)
    error: TraceError | None = None
    reason = PER_SAMPLE
    if scope.version == FIRST_ANALYSIS or not (example.is_listed or _returns_list(working, example, output)):
        try:
            return _whole(working, example, scope)
        except TraceError as failure:
            error, reason = failure, str(failure).rpartition(": ")[0]
    if error and scope.version == FIRST_ANALYSIS:
        raise error
    if found := _Chooser(working, samples, replace(scope, reason=reason)).largest():
        return replace(found, failure=error)
    return without_parts(working, example, scope, error)


def without_parts(working: nn.Module, example: Batch, scope: Scope, failure: TraceError | None) -> Traced:
    """For when the parts are of no use. A network that only returns a list can be traced whole, for one batch size."""
    if failure or example.is_listed:
        raise failure or TraceError(
            f"{PER_SAMPLE}, and no submodule can be pruned alone: stack the samples in a tensor"
        )
    return _whole(working, example, scope)


def _whole(working: nn.Module, example: Batch, scope: Scope) -> Traced:
    trace = trace_network(scope.traced_(copy_module(working, share=True)), example, scope.version)
    return Traced(scope, trace, example, example)


def _returns_list(working: nn.Module, example: Batch, output: Any) -> bool:
    with contextlib.suppress(Exception):  # a `squeeze()` in `forward` may break a batch of 1
        return len(output_tensors(run_example(working, example_batch(example, 1)))) != len(output_tensors(output))
    return False


class _Chooser:
    def __init__(self, working: nn.Module, samples: Batch, scope: Scope) -> None:
        self._model, self._scope, tried = working, scope, []
        for index in range(min(len(samples), EXAMPLES)):
            tried.append((call_shapes(working, example_batch(samples[index : index + 1], 1)), index))
            if not _empty_calls(tried[-1][0]):
                break
        self._single, index = min(tried, key=lambda pair: _empty_calls(pair[0]))
        self._example = example_batch(samples[index : index + 1])
        self._double = call_shapes(working, self._example)
        owners = {name.rpartition(".")[0] for name, weight in working.named_parameters() if weight.ndim > 1}
        self._not_run = {name for name in owners if name and name not in self._single}

    def named(self, names: Sequence[str]) -> Traced:
        known = dict(self._model.named_modules())
        for name in names:
            if not name or name not in known:
                raise InputError(f"the network has no submodule {name!r}{suggest(name, known)}: print it for the names")
        parts = [part for name in dict.fromkeys(names) for part in self._called(name)]
        parts = [part for part in parts if not any(part != other and is_within(part, other) for other in parts)]
        for name in names:
            if not any(is_within(part, name) or is_within(name, part) for part in parts):
                raise InputError(f"the network never calls a layer in {name}: give --submodule one that it does call")
        if unusable := [part for part in parts if not self._takes_batches(part)]:
            inner = ", ".join(self._usable_inside(unusable[0])) or "another submodule"
            raise InputError(f"{unusable[0]} is not given batches of tensors: give --submodule {inner}")
        return self._traced(parts)

    def largest(self) -> Traced | None:
        """All candidates are first traced together, because usually that works."""
        parts = list(self._usable_inside(""))
        with contextlib.suppress(TraceError):
            return self._traced(parts) if parts else None
        parts = list(self._traceable(parts))
        with contextlib.suppress(TraceError):
            return self._traced(parts) if parts else None
        return None

    def _traceable(self, names: Sequence[str]) -> Iterator[str]:
        for name in names:
            try:
                self._traced([name])
                yield name
            except TraceError:
                yield from self._traceable(list(self._usable_inside(name)))

    def _traced(self, parts: Sequence[str]) -> Traced:
        is_complete = all(any(is_within(name, part) for part in parts) for name in self._not_run)
        scope = replace(self._scope, wiring=Wiring.of(self._model, parts, self._example, is_complete))
        inputs = example_batch(scope.inputs(self._model, self._example[:1]))
        trace = trace_network(scope.traced_(copy_module(self._model, share=True)), inputs, scope.version)
        if not trace.batched and scope.reason:
            raise TraceError("the part fixes its batch size")
        return Traced(scope, trace, self._example, inputs)

    def _children(self, name: str) -> list[str]:
        return [f"{name}.{child}".lstrip(".") for child, _ in self._model.get_submodule(name).named_children()]

    def _called(self, name: str) -> list[str]:
        """The module itself or, if it is only a container such as a `ModuleList`, its members."""
        return [name] if name in self._single else [part for c in self._children(name) for part in self._called(c)]

    def _usable_inside(self, name: str) -> Iterator[str]:
        for child in self._children(name):
            if child in self._single and self._takes_batches(child):
                yield child
            else:
                yield from self._usable_inside(child)

    def _takes_batches(self, name: str) -> bool:
        """Whether every argument is a constant, or a tensor whose axis 0 doubles with the batch."""

        def doubled(leaf: Any) -> Any:
            return torch.Size([TRACED_BATCH * leaf[0], *leaf[1:]]) if isinstance(leaf, torch.Size) else leaf

        calls = self._single[name]
        if any(isinstance(x, type) or (isinstance(x, torch.Size) and not (x and x[0])) for call in calls for x in call):
            return False
        return [list(map(doubled, call)) for call in calls] == self._double.get(name)


def _empty_calls(shapes: dict[str, list[list[Any]]]) -> int:
    leaves = (leaf for calls in shapes.values() for call in calls for leaf in call)
    return sum(isinstance(leaf, torch.Size) and leaf[:1] == (0,) for leaf in leaves)
