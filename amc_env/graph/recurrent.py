"""Rewrites LSTM, GRU and RNN layers and cells as Linears and a small remainder, so that they are cut and refitted.

For each layer and direction, with x the inputs and h the hidden states:

    h, c = recurrence(linear(x, W_ih), linear(h0, W_hh), h0, c0, W_hh, ...)
    linear(h shifted by one step, W_hh)

`recurrence` applies W_hh itself, and nothing reads the last line's result. That line shows the refit what W_hh is
applied to, and carries its MACs. W_hh is then a shared weight, which is refitted before its first use.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node

from amc_env.graph.operators import FACTORIES, RECURRENT
from amc_env.graph.rewriting import erase_unused_, insert_, kind_of, replace_

aten = torch.ops.aten
# The key in a node's `meta` that marks the first use of W_hh, whose MACs the other use already carries.
UNCOUNTED = "uncounted"


def cell(from_input: Tensor, from_state: Tensor, h: Tensor, c: Tensor | None, kind: str) -> tuple[Tensor, Tensor]:
    """One step, from the results of W_ih and W_hh. It returns the new h and c. Without a cell state, c is h."""
    if kind == "lstm":
        assert c is not None
        write, forget, candidate, read = (from_input + from_state).chunk(4, -1)
        c = forget.sigmoid() * c + write.sigmoid() * candidate.tanh()
        return read.sigmoid() * c.tanh(), c
    if kind == "gru":
        (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = from_input.chunk(3, -1), from_state.chunk(3, -1)
        h = torch.lerp((x_new + (x_reset + h_reset).sigmoid() * h_new).tanh(), h, (x_keep + h_keep).sigmoid())
    else:
        h = (torch.tanh if kind == "rnn_tanh" else torch.relu)(from_input + from_state)
    return h, h


def recurrence(
    from_input: Tensor,
    from_state: Tensor,
    h: Tensor,
    c: Tensor | None,
    kind: str,
    weight: Tensor,
    bias: Tensor | None,
    is_reversed: bool,
    as_wide_as: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """All steps along axis 1. It returns the h after and the h before each step, and the last h and c.

    `as_wide_as` is only for the analysis: the result of another layer of the same module, which has one hidden size.
    """
    states, order = [h], slice(None, None, -1 if is_reversed else 1)
    for number, step in enumerate(from_input.unbind(1)[order]):
        h, c = cell(step, F.linear(h, weight, bias) if number else from_state, h, c, kind)
        states.append(h)
    assert c is not None
    return torch.stack(states[1:][order], 1), torch.stack(states[:-1][order], 1), h, c


def rewrite_recurrent_(graph: Graph) -> None:
    for node in list(graph.nodes):
        kind = kind_of(node)
        if kind in RECURRENT and node.target._overloadname == "input":
            _rewrite_layers_(node)
        elif kind.endswith("_cell") and kind.removesuffix("_cell") in RECURRENT:
            _rewrite_cell_(node)


def _rewrite_cell_(node: Any) -> None:
    x, state = node.args[:2]
    w_ih, w_hh, b_ih, b_hh = (*node.args[2:], None, None)[:4]
    h, c = (*([state] if isinstance(state, Node) else state), None)[:2]
    products = insert_(node, aten.linear.default, x, w_ih, b_ih), insert_(node, aten.linear.default, h, w_hh, b_hh)
    result = insert_(node, cell, *products, h, c, kind_of(node).removesuffix("_cell"))
    replace_(node, result if c else insert_(node, operator.getitem, result, 0))


def _rewrite_layers_(node: Any) -> None:
    x, state, tensors, has_bias, layers, _, _, is_bidirectional, is_batch_first = node.args
    directions, count = 1 + is_bidirectional, 4 if has_bias else 2
    if len(tensors) != layers * directions * count:  # an LSTM with `proj_size` has more, and stays locked
        return
    x = x if is_batch_first else insert_(node, aten.transpose.int, x, 0, 1)
    results: list[list[Node]] = []
    for _ in range(layers):
        for direction in range(directions):
            index = len(results)
            h, c = (*(_row(node, each, index) for each in ([state] if isinstance(state, Node) else state)), None)[:2]
            weights = (*tensors[index * count : (index + 1) * count], None, None)[:4]
            results.append(_direction(node, x, h, c, weights, bool(direction), results[0][0] if results else None))
        sequences = [each[0] for each in results[-directions:]]
        x = insert_(node, aten.cat.default, sequences, 2) if is_bidirectional else sequences[0]
    for user in list(node.users):
        if user.args[1] == 0:
            replace_(user, x if is_batch_first else insert_(user, aten.transpose.int, x, 0, 1))
        else:
            _replace_last_states_(user, [each[1 + user.args[1]] for each in results])


def _direction(
    node: Node, x: Node, h: Any, c: Node | None, weights: tuple[Any, ...], is_reversed: bool, as_wide_as: Node | None
) -> list[Node]:
    """The four results of one `recurrence`."""
    w_ih, w_hh, b_ih, b_hh = weights
    products = insert_(node, aten.linear.default, x, w_ih, b_ih), insert_(node, aten.linear.default, h, w_hh, b_hh)
    products[1].meta[UNCOUNTED] = True
    last = h.meta["val"]
    with detect_fake_mode(last):  # type: ignore[union-attr]
        sequence = last[:, None].expand(-1, x.meta["val"].shape[1], -1).contiguous()
    arguments = *products, h, c, kind_of(node), w_hh, b_hh, is_reversed, as_wide_as
    steps = insert_(node, recurrence, *arguments, example=(sequence, sequence, last, last))
    results = [insert_(node, operator.getitem, steps, index) for index in range(4)]
    insert_(node, aten.linear.default, results[1], w_hh, b_hh)
    return results


def _row(before: Node, states: Any, index: int) -> Node:
    """One layer's initial state. Where possible it is not read from `states`, which would tie all layers' channels."""
    if kind_of(states) == "stack":
        return states.args[0][index] if states.args[1:] in ((), (0,)) else _select(before, states, index)
    if kind_of(states) in ("to", "detach", "contiguous"):
        return _row(before, states.args[0], index)
    if kind_of(states) in FACTORIES and kind_of(states).endswith("zeros"):
        size = states.args[kind_of(states) == "new_zeros"][1:]
        row = insert_(states, aten.zeros.default, size)
        row.kwargs = {"device": torch.device("cpu")}
        return row
    return _select(before, states, index)


def _select(before: Node, states: Node, index: int) -> Node:
    return insert_(before, aten.select.int, states, 0, index)


def _replace_last_states_(stacked: Any, rows: list[Node]) -> None:
    """`stacked` is h_n or c_n. A reader of one row gets that row itself, for the same reason as in `_row`."""
    for user in list(stacked.users):
        if kind_of(user) == "select" and user.args[1] == 0:
            replace_(user, rows[user.args[2]])
    if stacked.users:
        replace_(stacked, insert_(stacked, aten.stack.default, rows))
    erase_unused_(stacked)
