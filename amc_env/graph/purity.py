"""Rid an exported graph of in-place operators, so that every value has one meaning throughout."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from amc_env.graph.export import suppress_output

# In evaluation mode these return their input itself, though their schemas do not say so.
UNDECLARED_ALIASES = ("aten::dropout", "aten::feature_dropout", "aten::alpha_dropout")


def functionalize_(program: ExportedProgram) -> ExportedProgram:
    """Most writes, such as `relu_`, only need renaming. PyTorch's general pass takes three times the export."""
    order = {node: index for index, node in enumerate(program.graph.nodes)}
    writes = [node for node in order if hasattr(node.target, "_schema") and node.target._schema.is_mutable]
    if not all(_pure_twin(node) and not _write_is_seen(node, order) for node in writes):
        with suppress_output():
            return program.run_decompositions({})
    for node in writes:
        node.target = _pure_twin(node)
    return program


def _pure_twin(node: Any) -> Any:
    name = node.target._schema.name.removeprefix("aten::")
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None) if name.endswith("_") else None
    return getattr(packet, node.target._overloadname, None)


def _write_is_seen(write: Any, order: dict[Node, int]) -> bool:
    """Whether the written storage is read later under an earlier name."""
    root = write.args[0]
    while _is_alias(root):
        root = root.args[0]
    family = [root]
    for member in family:
        for user in member.users:
            if order[user] > order[write]:
                return True
            if user is not write and _is_alias(user) and user.args[0] is member:
                family.append(user)
    return False


def _is_alias(node: Any) -> bool:
    if not isinstance(node, Node) or node.op != "call_function":
        return False
    schema = getattr(node.target, "_schema", None)
    if schema is None:  # an item of a list of views, such as `chunk` returns
        return bool(node.args) and _is_alias(node.args[0])
    return schema.name in UNDECLARED_ALIASES or any(result.alias_info for result in schema.returns)
