"""Finds sublayers: an attention or feed-forward branch of a residual sum, which can be dropped by itself.

A sublayer is seldom one module. Dropping it replaces each module that works only for it with a stand-in that returns
zeros. The dry run must prove that the code between those modules accepts this.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import nn

from amc_env.data.batch import Batch
from amc_env.graph.blocks import Block, ancestors, is_within, operations_by_module
from amc_env.graph.export import run_example
from amc_env.graph.groups import ChannelMap, Group
from amc_env.graph.operators import LINEARS
from amc_env.graph.trace import Operation, Trace

# The attributes in which an attention keeps its place in a key-value cache.
CACHE_INDICES = ("layer_idx", "layer_id")


class SublayerFinder:
    """`model` is the traced module, and `example` an input for it."""

    def __init__(self, model: nn.Module, example: Batch, trace: Trace, channels: ChannelMap) -> None:
        self._model, self._trace, self._channels = model, trace, channels
        self._members = operations_by_module(trace) | {"": list(trace.operations)}
        self._output_lengths, self._with_cache = _observe_calls(model, example)

    def sublayers(self, groups: Sequence[Group]) -> list[Block]:
        """One for each of `groups` that a single Linear consumes, whose result is then added to a shortcut."""
        found = filter(None, map(self._sublayer, groups))
        return [block for block in found if sum(block.holds(group) for group in groups) == 1]

    def whole_layers(self, groups: Sequence[Group], sublayers: Sequence[Block]) -> list[Block]:
        """The numbered modules that hold `sublayers`, as blocks whose stand-in passes its input on."""
        counts: dict[str, int] = defaultdict(int)
        for block in sublayers:
            for path in ancestors(block.name):
                counts[path] += path.rpartition(".")[2].isdigit()
        # The innermost numbered module with the most sublayers: T5 also numbers the sublayers of one layer.
        names = {max(ancestors(block.name), key=lambda path: min(counts[path], 2)): block for block in sublayers}
        return [layer for name in names if counts[name] and (layer := self._whole_layer(name, groups))]

    def _sublayer(self, group: Group) -> Block | None:
        trace = self._trace
        consumers = [
            trace.producers[name]
            for name, layer in self._channels.layer_channels.items()
            if self._channels.occurs_in(group, layer.inputs)
        ]
        if len(consumers) != 1 or consumers[0].kind not in LINEARS or not (ends := self._branch(consumers[0].output)):
            return None
        output, total = ends
        scope = next((path for path in ancestors(total.module) if all(is_within(n, path) for n in group.layers)), "")
        values = {output}
        for operation in reversed(self._members.get(scope, ())):
            readers = trace.consumers[operation.output]
            if operation.output not in trace.outputs and all(reader.output in values for reader in readers):
                values.add(operation.output)
        operations = [trace.producers[name] for name in sorted(values)]
        read = (name for operation in operations for name in operation.inputs if name not in values)
        inputs = [name for name in read if name not in trace.static and self._is_like(name, output)]
        modules = list(dict.fromkeys(filter(None, (self._outermost(op.module, values) for op in operations))))
        name = next((module for module in modules if is_within(group.producers[0], module)), None)
        if not inputs or name is None:
            return None
        sources = {op.inputs[0] for op in operations if op.kind in LINEARS and op is not consumers[0]} - trace.static
        cross = {"is_cross": True} if group.has_heads and len(sources) > 1 else {}
        stand_ins = {module: self._stand_in(module) | cross for module in modules}
        if name in self._with_cache and group.has_heads and stand_ins[name]["cache_index"] is None:
            return None  # its stand-in could not keep the cache in step
        block = Block(name, (group.name,), inputs[0], output, frozenset(values), stand_ins, is_sublayer=True)
        return block if block.holds(group) else None

    def _whole_layer(self, name: str, groups: Sequence[Group]) -> Block | None:
        trace = self._trace
        operations = [op for op in self._members[name] if op.output not in trace.static]
        values = frozenset(op.output for op in operations)
        outputs = [value for value in values if any(use.output not in values for use in trace.consumers[value])]
        outputs = [value for value in outputs if any(use.kind != "sym_size" for use in trace.consumers[value])]
        outputs = list(dict.fromkeys([*outputs, *values.intersection(trace.outputs)]))
        read = (value for op in operations for value in op.inputs if value not in values and value not in trace.static)
        inputs = [value for value in read if outputs and self._is_like(value, outputs[0])]
        inner = tuple(group.name for group in groups if all(is_within(layer, name) for layer in group.layers))
        if len(outputs) != 1 or not inputs or not inner:
            return None
        return Block(name, inner, inputs[0], outputs[0], values, {name: self._stand_in(name) | {"passes_input": True}})

    def _branch(self, value: str) -> tuple[str, Operation] | None:
        """The residual sum that `value` leads to through no other layer, and that sum's operand."""
        trace, reached = self._trace, {value}
        for operation in trace.operations[trace.operations.index(trace.producers[value]) :]:
            if operation.kind == "sym_size" or reached.isdisjoint(operation.inputs):
                continue
            if operation.output in self._channels.layer_channels:
                return None
            if others := set(operation.inputs) - reached - trace.static:
                operand = next(name for name in operation.inputs if name in reached)
                return (
                    (operand, operation) if operation.kind == "add" and self._is_like(others.pop(), operand) else None
                )
            reached.add(operation.output)
        return None

    def _is_like(self, value: str, other: str) -> bool:
        """Whether the two values have the same shape, however the network is cut."""
        ids = [self._channels.values[name].ids.tolist() for name in (value, other) if name in self._channels.values]
        return self._trace.shapes.get(value) == self._trace.shapes[other] and ids[:1] == ids[-1:]

    def _outermost(self, module: str, values: set[str]) -> str | None:
        """The outermost called module around `module` that computes nothing but `values`."""
        static = self._trace.static
        for path in reversed(list(ancestors(module))):
            own = [op for op in self._members[path] if op.output not in static or _reads_state(op, path)]
            if path in self._output_lengths and own and all(op.output in values for op in own):
                return path
        return None

    def _stand_in(self, name: str) -> dict[str, Any]:
        """The keywords of `Dropped`."""
        indices = (vars(each).get(key) for each in self._model.get_submodule(name).modules() for key in CACHE_INDICES)
        index = next((index for index in indices if isinstance(index, int)), None)
        return {"outputs": self._output_lengths.get(name, 0), "cache_index": index}


def _reads_state(operation: Operation, module: str) -> bool:
    return any(is_within(name, module) for name in operation.inputs)


def _observe_calls(model: nn.Module, example: Batch) -> tuple[dict[str, int], set[str]]:
    """The length of the tuple that each called submodule returns (0 for other results), and those that get a cache."""
    names, lengths = {module: name for name, module in model.named_modules()}, dict[str, int]()
    with_cache = set[str]()

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        lengths[names[module]] = len(output) if isinstance(output, tuple) else 0
        if any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values())):
            with_cache.add(names[module])

    handles = [module.register_forward_hook(record, with_kwargs=True) for module in names]
    run_example(model, example)
    for handle in handles:
        handle.remove()
    return lengths, with_cache
