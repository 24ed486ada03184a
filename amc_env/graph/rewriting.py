"""Helpers for the passes that replace nodes of an exported graph with simpler ones."""

from collections.abc import Callable
from typing import Any

from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import Node
from torch.fx.node import map_arg


def kind_of(node: Any) -> str:
    """The node's operator without its overload, or "" if it is not a call."""
    return str(node.target.__name__.split(".")[0]) if isinstance(node, Node) and node.op == "call_function" else ""  # type: ignore[union-attr]


def shape_of(node: Any) -> Any:
    return node.meta["val"].shape


def insert_(before: Node, target: Callable[..., Any], *args: Any, example: Any = None) -> Node:
    """Add the call `target(*args)` to the graph, with the source line and the module of the node `before`.

    Its result's shape is computed on fake tensors, unless an `example` of the result is given.
    """
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    node.meta = {key: before.meta[key] for key in ("stack_trace", "nn_module_stack") if key in before.meta}
    if example is None:
        # Without the Python dispatcher, torch 2.12's matmul fails on a symbolic batch size.
        with detect_fake_mode(before.meta["val"]), enable_python_dispatcher():  # type: ignore[union-attr]
            example = target(*map_arg(args, lambda argument: argument.meta["val"]))
    node.meta["val"] = example
    return node


def replace_(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    erase_unused_(old)


def erase_unused_(node: Node) -> None:
    """Erase the node if nothing reads it, and likewise its operands. An unused reader would lock a weight."""
    if node.op == "call_function" and not node.users and not node._erased:
        operands = node.all_input_nodes
        node.graph.erase_node(node)
        for operand in operands:
            erase_unused_(operand)
