"""Removes in-place operators from an exported graph, so that no value changes after it is computed."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from amc_env.graph.export import suppress_output

# In evaluation mode these return their input itself, although their schemas do not say so.
UNDECLARED_ALIASES = ("aten::dropout", "aten::feature_dropout", "aten::alpha_dropout")


def functionalize_(program: ExportedProgram) -> ExportedProgram:
    """The program without in-place operators. Use the result, which may or may not be `program` itself.

    Most can simply be swapped for their out-of-place form, such as `relu` for `relu_`. PyTorch's general pass is only
    the fallback, because it takes three times as long as the export.
    """
    order = {node: index for index, node in enumerate(program.graph.nodes)}
    writes = [node for node in order if hasattr(node.target, "_schema") and node.target._schema.is_mutable]
    if not all(_out_of_place(node) and not _is_read_after_write(node, order) for node in writes):
        with suppress_output():
            return program.run_decompositions({})
    for node in writes:
        node.target = _out_of_place(node)
    return program


def _out_of_place(node: Any) -> Any:
    """The out-of-place form of the node's operator, or None if there is none."""
    name = node.target._schema.name.removeprefix("aten::")
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None) if name.endswith("_") else None
    return getattr(packet, node.target._overloadname, None)


def _is_read_after_write(write: Any, order: dict[Node, int]) -> bool:
    """Whether the tensor that `write` changes is read afterwards other than through the result of `write`."""
    root = write.args[0]
    while _is_alias(root):
        root = root.args[0]
    aliases = [root]
    for alias in aliases:
        for user in alias.users:
            if order[user] > order[write]:
                return True
            if user is not write and _is_alias(user) and user.args[0] is alias:
                aliases.append(user)
    return False


def _is_alias(node: Any) -> bool:
    """Whether the node's result may share storage with its first argument."""
    if not isinstance(node, Node) or node.op != "call_function":
        return False
    schema = getattr(node.target, "_schema", None)
    if schema is None:  # an item of a list of views, such as `chunk` returns
        return bool(node.args) and _is_alias(node.args[0])
    return schema.name in UNDECLARED_ALIASES or any(result.alias_info for result in schema.returns)
