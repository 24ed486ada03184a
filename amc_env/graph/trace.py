"""`Trace`: the network as a flat list of ATen operations, the intermediate form that every pass reads."""

import inspect
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from amc_env.base.versions import FIRST_ANALYSIS
from amc_env.data.batch import Batch
from amc_env.graph.export import LIBRARY_FOLDERS, export_program
from amc_env.graph.nested import inline_nested_graphs_
from amc_env.graph.operators import FACTORIES
from amc_env.graph.products import rewrite_products_
from amc_env.graph.purity import functionalize_
from amc_env.graph.recurrent import UNCOUNTED, rewrite_recurrent_
from amc_env.graph.shuffles import rewrite_shuffles_
from amc_env.graph.simplifying import remove_no_ops_

aten = torch.ops.aten
FRAME = re.compile(r'File "(.+)", line (\d+)')


@dataclass(frozen=True)
class Ref:
    """An argument that refers to a value of the trace by name."""

    name: str


@dataclass(frozen=True)
class Operation:
    """`output = target(*args, **kwargs)`, where `output` names the result, and a `Ref` stands for each value used.

    `inputs` lists the names in those `Ref`s. `source` is the user's "file:line", for messages, and `module` is the path
    of the innermost module that made the call.
    """

    output: str
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: tuple[str, ...]
    source: str
    module: str

    @property
    def kind(self) -> str:
        """The operator without its overload: `conv2d`, `add`, `getitem`."""
        return self.target.__name__.split(".")[0]

    def argument_index(self, name: str) -> int:
        """The index of the named argument in the operator's schema, or -1 if it has no such argument."""
        names = list(_defaults(self.target))
        return names.index(name) if name in names else -1

    def argument(self, name: str, default: Any = None) -> Any:
        """An argument by its name in the operator's schema; `default` if it has no such argument."""
        index = self.argument_index(name)
        if index < 0:
            return default
        is_positional = index < len(self.args)
        return self.args[index] if is_positional else self.kwargs.get(name, _defaults(self.target)[name])

    def __str__(self) -> str:
        return f"{self.kind} at {self.source}" if self.source else self.kind


@dataclass(frozen=True)
class Trace:
    """The operations in the order of execution, and the values that they use, all by name.

    `state` has the parameters and buffers under their `state_dict` names. All other names start with "%". `shapes` are
    those for the traced example. `batched` has the batch axis of each value whose size depends on the batch size. It is
    empty if the network fixes its batch size, and `fixed_batch_source` is then the line that does, if it is known.
    `parameters` names the tensors of `state` that are not buffers, and `frozen` those of them that the user does not
    train, although others are. `version` is that of the analysis.

    `repeats` says, for some operations, how many times their MACs count. See recurrent.py, and parts/wiring.py.
    """

    operations: tuple[Operation, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    state: dict[str, Tensor]
    constants: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]
    batched: Mapping[str, int]
    parameters: frozenset[str]
    version: int
    repeats: Mapping[str, Fraction] = field(default_factory=dict)
    fixed_batch_source: str = ""
    frozen: frozenset[str] = frozenset()

    @cached_property
    def consumers(self) -> dict[str, list[Operation]]:
        consumers = defaultdict(list)
        for operation in self.operations:
            for name in operation.inputs:
                consumers[name].append(operation)
        return consumers

    @cached_property
    def producers(self) -> dict[str, Operation]:
        return {operation.output: operation for operation in self.operations}

    @cached_property
    def static(self) -> set[str]:
        """The values that do not depend on the network's inputs, except through the batch size."""
        static = {*self.state, *self.constants}
        for operation in self.operations:
            is_factory = operation.kind in FACTORIES and self.version > FIRST_ANALYSIS
            if operation.kind == "sym_size" or is_factory or static.issuperset(operation.inputs):
                static.add(operation.output)
        return static

    def sole_consumer(self, name: str) -> Operation | None:
        """The only operation that reads the value. None if there is no single one, or if the network returns it."""
        consumers = self.consumers[name]
        return consumers[0] if len(consumers) == 1 and name not in self.outputs else None

    def owns(self, operation: Operation, *arguments: str) -> bool:
        """Whether each of the named `arguments` is None, or is a parameter or buffer that only `operation` reads."""
        given = [value for value in map(operation.argument, arguments) if value is not None]
        return all(ref.name in self.state and self.sole_consumer(ref.name) is operation for ref in given)


def trace_network(model: nn.Module, example: Batch, version: int = FIRST_ANALYSIS) -> Trace:
    """In the first version, the operations are those that the network runs. A later one rewrites some of them."""
    program = export_program(model, example, sources=True)
    fixed_batch_source = _fixed_batch_source(program)
    program = functionalize_(program) if version == FIRST_ANALYSIS else _simplify_(program)
    graph = program.graph
    stored = {name: value for name, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
    # A shared tensor has several names in the `state_dict`. The trace uses the first.
    first_name = {id(tensor): name for name, tensor in reversed(stored.items())}

    # The "%" keeps the names of computed values apart from those of the state.
    names = {node: f"%{node.name}" for node in graph.nodes}
    inputs, constants = [], {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            inputs.append(names[node])
        elif spec.target in stored:
            names[node] = first_name[id(stored[spec.target])]
        else:
            constants[names[node]] = program.constants[str(spec.target)]

    operations = []
    for node in graph.nodes:
        if node.op == "get_attr":
            constants[names[node]] = operator.attrgetter(node.target)(program.graph_module)
        elif node.op == "call_function" and "_assert" not in str(node.target):
            operations += _operations(node, names)

    results = zip(graph.output_node().args[0], program.graph_signature.output_specs, strict=True)
    return Trace(
        tuple(operations),
        tuple(inputs),
        tuple(names[n] for n, spec in results if spec.kind is OutputKind.USER_OUTPUT and isinstance(n, Node)),
        {name: stored[name].detach() for name in reversed(first_name.values())},
        constants,
        {names[node]: shape for node in graph.nodes if (shape := _shape(node)) is not None},
        {names[node]: axis for node in graph.nodes if (axis := _batch_axis(node)) is not None},
        frozenset(name for name in first_name.values() if isinstance(stored[name], nn.Parameter)),
        version,
        {names[node]: Fraction(0) for node in graph.nodes if node.meta.get(UNCOUNTED)},
        fixed_batch_source,
    )


def _simplify_(program: ExportedProgram) -> ExportedProgram:
    inline_nested_graphs_(program)
    program = functionalize_(program)
    nodes = list(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
    kinds = InputKind.PARAMETER, InputKind.USER_INPUT
    rewrite_products_(program.graph, *([node for node, spec in nodes if spec.kind is kind] for kind in kinds))
    remove_no_ops_(program.graph)
    rewrite_shuffles_(program.graph)
    rewrite_recurrent_(program.graph)
    return program


@cache
def _defaults(target: Any) -> dict[str, Any]:
    """The names of an operator's or a function's arguments, in order, with their default values."""
    if hasattr(target, "_schema"):
        return {argument.name: argument.default_value for argument in target._schema.arguments}
    return {name: parameter.default for name, parameter in inspect.signature(target).parameters.items()}


def _fixed_batch_source(program: ExportedProgram) -> str:
    """The "file:line" at which the exporter found that a dynamic size must equal a number."""
    mode = detect_fake_mode([node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")])
    for guard in mode.shape_env.guards if mode and mode.shape_env else ():
        frame: Any = guard.sloc.framework_loc
        if guard.expr.is_Equality and guard.expr.args[1].is_number and hasattr(frame, "filename"):
            return "" if frame.filename.startswith(LIBRARY_FOLDERS) else f"{Path(frame.filename).name}:{frame.lineno}"
    return ""


def _operations(node: Any, names: dict[Node, str]) -> list[Operation]:
    """The node as zero or one operations. A decomposed BatchNorm and its `getitem` become one `batch_norm`."""
    fused_norm = aten._native_batch_norm_legit_no_training.default
    target, args = node.target, node.args
    if target is fused_norm:
        return []
    if target is operator.getitem and args[0].target is fused_norm:
        *tensors, momentum, eps = args[0].args
        target, args = aten.batch_norm.default, (*tensors, False, momentum, eps, False)
    inputs: list[str] = []

    def refer(value: Node) -> Any:
        inputs.append(names[value])
        return Ref(names[value])

    args, kwargs = map_arg(args, refer), map_arg(node.kwargs, refer)
    return [Operation(names[node], target, tuple(args), dict(kwargs), tuple(inputs), _source(node), _module(node))]


def _source(node: Node) -> str:
    """The innermost "file:line" of the user's code that created the node, or else the node's module."""
    for path, line in reversed(FRAME.findall(node.meta.get("stack_trace") or "")):
        if not path.startswith(LIBRARY_FOLDERS):
            return f"{Path(path).name}:{line}"
    return f"module {_module(node)}" if _module(node) else ""


def _module(node: Node) -> str:
    return next((path for path, _ in reversed(node.meta.get("nn_module_stack", {}).values())), "")


def _shape(node: Node) -> tuple[int, ...] | None:
    """The shape of the node's tensor, or of its first if it has several. A data-dependent size is given as 0."""
    tensors = [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, Tensor)]
    if not tensors:
        return None
    return tuple((size.node.hint or 0) if isinstance(size, torch.SymInt) else size for size in tensors[0].shape)


def _batch_axis(node: Node) -> int | None:
    sizes = enumerate(getattr(node.meta.get("val"), "shape", ()))
    return next((axis for axis, size in sizes if isinstance(size, torch.SymInt) and not size.node.expr.is_number), None)
