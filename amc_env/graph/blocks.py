"""Finds blocks: submodules with a skip connection, which can be dropped by replacing them with an identity."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from amc_env.graph.groups import Group
from amc_env.graph.operators import ACTIVATIONS, CHANNEL_NORMS
from amc_env.graph.trace import Operation, Trace

SUMS = ("add", "sub")
SCALINGS = ("mul", "div")
ALLOWED_ON_SKIP_PATH = (
    *ACTIVATIONS,
    *CHANNEL_NORMS,
    "prelu",
    "layer_norm",
    "group_norm",
    "dropout",
    "clone",
    "contiguous",
    "alias",
    "to",
)


@dataclass(frozen=True)
class Block:
    """A submodule that can be dropped.

    `groups` are those that lie wholly inside it. The first is the gate: its level 0 drops the block. `input` and
    `output` name values of the trace, and `values` names all that the block computes, including `output`.

    An identity replaces the module `name`, unless there are `stand_ins`: the keywords of a `Dropped` for each module
    to replace. If the block `is_sublayer`, its output becomes zeros and not its input.
    """

    name: str
    groups: tuple[str, ...]
    input: str = field(repr=False)
    output: str = field(repr=False)
    values: frozenset[str] = field(repr=False)
    stand_ins: Mapping[str, dict[str, Any]] = field(default_factory=dict, repr=False, compare=False)
    is_sublayer: bool = field(default=False, repr=False)

    @property
    def modules(self) -> tuple[str, ...]:
        return tuple(self.stand_ins) or (self.name,)

    def holds(self, group: Group) -> bool:
        return all(any(is_within(layer, module) for module in self.modules) for layer in group.layers)


def is_within(name: str, module: str) -> bool:
    """Whether the dotted path `name` is `module` or lies inside it."""
    return name == module or name.startswith(f"{module}.")


def ancestors(path: str) -> Iterator[str]:
    """The dotted path itself, and then each module that holds it."""
    while path:
        yield path
        path = path.rpartition(".")[0]


def operations_by_module(trace: Trace) -> dict[str, list[Operation]]:
    """For each submodule, the operations that it or its own submodules run."""
    members: dict[str, list[Operation]] = defaultdict(list)
    for operation in trace.operations:
        for path in ancestors(operation.module):
            members[path].append(operation)
    return dict(members)


def find_blocks(trace: Trace, groups: Sequence[Group]) -> tuple[tuple[Block, ...], dict[str, str]]:
    """The innermost blocks that contain at least one of `groups`, in the order of execution.

    The second result says, for each other module that adds two branches, why it is not a block.
    """
    members = operations_by_module(trace)
    blocks: dict[str, Block] = {}
    reasons: dict[str, str] = {}
    for name in sorted(members, key=lambda path: -path.count(".")):
        if not any(is_within(inner, name) for inner in blocks):
            found = _as_block(name, members[name], trace, groups)
            if isinstance(found, Block):
                blocks[name] = found
            else:
                reasons[name] = found
    residual = [
        op.module
        for op in trace.operations
        if op.kind in SUMS and len(set(op.inputs) - trace.static) == 2 and op.module in reasons
        if any(is_within(tensor, op.module) for tensor in trace.parameters)
        if not any(is_within(op.module, block) for block in blocks)
    ]
    return tuple(blocks[name] for name in members if name in blocks), {name: reasons[name] for name in residual}


def _as_block(name: str, operations: list[Operation], trace: Trace, groups: Sequence[Group]) -> Block | str:
    """The submodule `name` as a block, or the reason why it is not one.

    A block has one input and one output of the same shape, a skip path between them, and at least one inner group. It
    shares no parameter or buffer with the rest of the network.
    """
    # Leave out static values that use none of the block's tensors, such as the batch size: later blocks may read them.
    own = {tensor for tensor in trace.state if is_within(tensor, name)}
    for operation in operations:
        if operation.output not in trace.static or not own.isdisjoint(operation.inputs):
            own.add(operation.output)
    operations = [operation for operation in operations if operation.output in own]
    values = frozenset(operation.output for operation in operations)
    read = {value for operation in operations for value in operation.inputs} - values

    def is_read_outside(value: str) -> bool:
        return value in trace.outputs or any(consumer.output not in values for consumer in trace.consumers[value])

    inputs, outputs = list(read - trace.static), list(filter(is_read_outside, values))
    if len(inputs) != 1 or len(outputs) != 1:
        return f"it takes {len(inputs)} tensor(s) and gives {len(outputs)}, and an identity has one of each"
    if trace.shapes.get(inputs[0]) != trace.shapes.get(outputs[0], ()):
        return "its output's shape differs from its input's"
    if not _has_skip_path(inputs[0], outputs[0], operations, trace):
        return "no skip connection without a layer leads from its input to its output"
    shares_state = any(is_read_outside(tensor) if is_within(tensor, name) else tensor in read for tensor in trace.state)
    inner = tuple(group.name for group in groups if all(is_within(layer, name) for layer in group.layers))
    if shares_state:
        return "it shares weights with the rest of the network"
    return Block(name, inner, inputs[0], outputs[0], values) if inner else "it has no group of its own that can be cut"


def _has_skip_path(start: str, end: str, operations: list[Operation], trace: Trace) -> bool:
    """Whether a path leads from `start` to `end` through no layer, and has a residual branch added on the way."""
    # For each value on such a path, whether a branch has been added yet.
    is_joined = {start: False}
    for operation in operations:
        reached = [is_joined[name] for name in operation.inputs if name in is_joined]
        has_branch = sum(name not in trace.static for name in operation.inputs) > 1
        if reached and (
            operation.kind in (*SUMS, *ALLOWED_ON_SKIP_PATH) or (operation.kind in SCALINGS and not has_branch)
        ):
            is_joined[operation.output] = any(reached) or (operation.kind in SUMS and has_branch)
    return is_joined.get(end, False)
