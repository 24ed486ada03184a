"""Removes the operations that stand between a Linear and its residual sum without changing any value."""

from typing import Any

from torch.fx import Graph

from amc_env.graph.operators import LINEARS, RESHAPES
from amc_env.graph.rewriting import insert_, kind_of, replace_, shape_of


def remove_no_ops_(graph: Graph) -> None:
    """These are a dropout in evaluation mode, and the reshapes with which `addmm` is applied to a sequence."""
    node: Any
    for node in list(graph.nodes):
        if any(user.op == "output" for user in node.users):
            continue
        if kind_of(node) == "dropout" and node.args[2:] == (False,) and kind_of(node.args[0]):
            replace_(node, node.args[0])
        elif kind_of(node) in RESHAPES and kind_of(linear := node.args[0]) in LINEARS and len(linear.users) == 1:
            rows = linear.args[0]
            if kind_of(rows) in RESHAPES and len(shape_of(rows)) == 2:
                before, after = (list(map(str, shape_of(each))) for each in (rows.args[0], node))
                if before[:-1] == after[:-1] and before[-1] == str(shape_of(rows)[-1]):
                    replace_(node, insert_(linear, linear.target, rows.args[0], *linear.args[1:]))
