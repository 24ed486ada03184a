"""Inlines the nested graphs that `torch.export` makes of `no_grad` and `autocast` blocks and of checkpointed calls."""

import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_aggregate

WRAPPERS = ("wrap_with_set_grad_enabled", "wrap_with_autocast", "tag_activation_checkpoint")


def inline_nested_graphs_(program: ExportedProgram) -> None:
    """Afterwards the graph computes in float32 where the network uses `autocast`."""
    module = program.graph_module
    wrapped = [node for node in module.graph.nodes if _is_wrapper(node)]
    has_autocast = False
    with module._set_replace_hook(program.graph_signature.get_replace_hook()):
        for node in wrapped:  # the list grows, because an inlined graph may hold further wrappers
            has_autocast |= node.target.__name__ == "wrap_with_autocast" and bool(node.args[2])
            wrapped += filter(_is_wrapper, _inline_(node, module))
    if has_autocast:
        for node in module.graph.nodes:
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _as_float32)
    if wrapped:
        module.recompile()


def _is_wrapper(node: Node) -> bool:
    return node.op == "call_function" and getattr(node.target, "__name__", "") in WRAPPERS


def _inline_(node: Any, module: Any) -> list[Node]:
    """Replace the wrapper `node` with the nodes of its graph, and return those."""
    position = next(index for index, argument in enumerate(node.args) if isinstance(argument, Node))
    attribute, *operands = node.args[position:]
    inner = module.get_submodule(attribute.target).graph
    copies = dict(zip(inner.find_nodes(op="placeholder"), operands, strict=True))
    with module.graph.inserting_before(node):
        results = module.graph.graph_copy(inner, copies)
    for original, copy in copies.items():
        if original.op == "get_attr":
            copy.target = f"{attribute.target}.{copy.target}"
    if isinstance(results, Node):
        node.replace_all_uses_with(results)
    for user in [user for user in node.users if user.target is operator.getitem]:
        user.replace_all_uses_with(results[user.args[1]])
        module.graph.erase_node(user)
    module.graph.erase_node(node)
    module.graph.erase_node(attribute)
    return [copy for original, copy in copies.items() if original.op != "placeholder"]


def _as_float32(argument: Any) -> Any:
    return torch.float32 if argument is torch.bfloat16 or argument is torch.float16 else argument
