"""Rewrites a channel shuffle (Zhang et al., 2018), written as a reshape, a transposition and a reshape, as one call."""

from typing import Any

import torch
from torch.fx import Graph

from amc_env.graph.operators import RESHAPES
from amc_env.graph.rewriting import insert_, kind_of, replace_, shape_of


def rewrite_shuffles_(graph: Graph) -> None:
    for merge in list(graph.nodes):
        if kind_of(merge) not in RESHAPES:
            continue
        swap: Any = merge.args[0]
        swap = swap.args[0] if kind_of(swap) in ("contiguous", "clone") else swap
        if not _swaps_axes_one_and_two(swap) or kind_of(split := swap.args[0]) not in RESHAPES:
            continue
        # Every size but the batch's is a plain number.
        before, parts, after = (list(map(str, shape_of(node))) for node in (split.args[0], split, merge))
        if before == after and len(before) > 2 and [parts[0], *parts[3:]] == [before[0], *before[2:]]:
            replace_(merge, insert_(merge, torch.ops.aten.channel_shuffle.default, split.args[0], shape_of(split)[1]))


def _swaps_axes_one_and_two(node: Any) -> bool:
    if kind_of(node) == "permute":
        return list(node.args[1]) == [0, 2, 1, *range(3, len(node.args[1]))]
    return kind_of(node) == "transpose" and {axis % len(shape_of(node)) for axis in node.args[1:]} == {1, 2}
