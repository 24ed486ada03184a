"""Rewrites a product with a weight matrix (`addmm`, `matmul`, `einsum`) as a Linear, which can be cut and refitted."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from amc_env.graph.rewriting import insert_, kind_of, replace_, shape_of

aten = torch.ops.aten


def linear_in_out(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A Linear whose weight is stored as inputs x outputs."""
    return F.linear(input, weight.T, bias)


def rewrite_products_(graph: Graph, parameters: Collection[Node], inputs: Collection[Node]) -> None:
    dynamic, learnt = set(inputs), set(parameters)
    for node in graph.nodes:
        for values in (dynamic, learnt):
            if not values.isdisjoint(node.all_input_nodes):
                values.add(node)
    weights = {node for node in learnt - dynamic if isinstance(node.meta.get("val"), Tensor)}
    for node in list(graph.nodes):
        if node in dynamic and not node.kwargs and (result := _as_linear(node, weights)):
            replace_(node, result)
            _absorb_bias_(result, weights)


def _as_linear(node: Any, weights: Collection[Node]) -> Node | None:
    kind = kind_of(node)
    if kind not in ("addmm", "mm", "matmul", "einsum"):
        return None
    operands = node.args[1] if kind == "einsum" else node.args[-2:]
    sides = [side for side, operand in enumerate(operands) if operand in weights and len(shape_of(operand)) == 2]
    if len(operands) != 2 or len(sides) != 1 or len(shape_of(operands[1 - sides[0]])) < 2:
        return None
    weight, x = operands[sides[0]], operands[1 - sides[0]]
    if kind == "einsum":
        return _einsum(node, x, weight, sides[0])
    if kind == "addmm":
        is_bias = sides == [1] and node.args[0] in weights and shape_of(node.args[0]) == shape_of(weight)[1:]
        return _linear(node, x, weight, 0, node.args[0]) if is_bias else None
    if sides == [1]:
        return _linear(node, x, weight, 0)
    result = _linear(node, insert_(node, aten.transpose.int, x, -1, -2), weight, 1)
    return insert_(node, aten.transpose.int, result, -1, -2)


def _einsum(node: Any, x: Node, weight: Node, side: int) -> Node | None:
    """The product must sum over one axis of `x`, and keep all the others."""
    given, _, result = node.args[0].replace(" ", "").partition("->")
    terms = given.split(",")
    others = "".join(map(str, range(len(shape_of(x)) - len(terms[1 - side].replace("...", "")))))
    x_axes, weight_axes, result = terms[1 - side].replace("...", others), terms[side], result.replace("...", others)
    summed, new = set(x_axes) - set(result), set(result) - set(x_axes)
    if len(summed) != 1 or summed | new != set(weight_axes) or not len(set(x_axes)) == len(x_axes) == len(result):
        return None
    kept = [axis for axis in x_axes if axis in result]
    moved = _permute(node, x, [x_axes.index(axis) for axis in (*kept, *summed)])
    product = _linear(node, moved, weight, weight_axes.index(*summed))
    return _permute(node, product, [[*kept, *new].index(axis) for axis in result])


def _permute(before: Node, x: Node, order: list[int]) -> Node:
    return x if order == sorted(order) else insert_(before, aten.permute.default, x, order)


def _linear(before: Node, x: Node, weight: Any, input_axis: int, bias: Node | None = None) -> Node:
    if _is_transposition(weight):
        return _linear(before, x, weight.args[0], 1 - input_axis, bias)
    return insert_(before, aten.linear.default if input_axis else linear_in_out, x, weight, bias)


def _is_transposition(matrix: Any) -> bool:
    if kind_of(matrix) == "permute":
        return bool(matrix.args[1][0] % 2)
    swaps = kind_of(matrix) == "transpose" and (matrix.args[1] - matrix.args[2]) % 2 == 1
    return swaps or kind_of(matrix) in ("t", "numpy_T", "mT")


def _absorb_bias_(linear: Any, weights: Collection[Node]) -> None:
    """Turn `linear(x, w) + b` into `linear(x, w, b)`."""
    if kind_of(linear) not in ("linear", "linear_in_out") or linear.args[2] is not None or len(linear.users) != 1:
        return
    (total,) = linear.users
    biases = [bias for bias in total.all_input_nodes if bias in weights and shape_of(bias) == shape_of(linear)[-1:]]
    if kind_of(total) == "add" and biases and not total.kwargs:
        replace_(total, insert_(total, linear.target, *linear.args[:2], biases[0]))
