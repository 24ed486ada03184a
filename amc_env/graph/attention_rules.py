"""Rules for attention: the reshapes that make heads, and the products that are computed for each head.

All channels of one head are tied into one channel of the group. Query heads that share a key are tied too.
"""

import math

import numpy as np

from amc_env.graph import shape_rules
from amc_env.graph.export import TRACED_BATCH
from amc_env.graph.heads import product_axes
from amc_env.graph.operators import ATTENTION
from amc_env.graph.trace import Operation, Ref
from amc_env.graph.tracker import Channels, Product, Tracker, Unsupported


def product(operation: Operation, tracker: Tracker) -> Channels | None:
    """`scaled_dot_product_attention`, and `matmul`, `bmm` or `einsum` of two activations."""
    axes = product_axes(operation, tracker.trace)
    tracked = {name: tracker.values[name] for name in operation.inputs if name in tracker.values}
    if not any(axes.get(name) == channels.axis for name, channels in tracked.items()):
        raise Unsupported("has no heads that could be cut one by one")
    axis = axes.pop(operation.output)
    ids = tracker.new_ids(tracker.shape(operation)[axis])
    for name in operation.inputs:
        if name in axes and (count := tracker.trace.shapes[name][axes[name]]) > 1:
            tracker.tie(ids, tracker.ids_along(operation, Ref(name), axes[name]).repeat(len(ids) // count))
        else:
            tracker.lock([name], f"{operation} shares it between all heads")
    tracker.products[operation.output] = Product(ids, _macs(operation, tracker))
    return Channels(axis, ids)


def reshaping(operation: Operation, tracker: Tracker) -> Channels | None:
    """A reshape that splits the channels into heads, or merges the heads with the batch, or undoes that merge."""
    channels, after = tracker.channels_of(operation.args[0]), tracker.shape(operation)
    axis = tracker.head_axes.get(operation.output)
    if channels and channels.axis == 0 and after[:2] == (TRACED_BATCH, len(channels.ids) // TRACED_BATCH):
        axis = 1
    if channels is None or axis is None:
        return shape_rules.reshaping(operation, tracker)
    old, new = math.prod(tracker.shape(operation.args[0])[: channels.axis]), math.prod(after[:axis])
    ids, heads = channels.ids, after[axis]
    if new % old == 0 and len(ids) % (new // old * heads) == 0:
        grid = ids.reshape(new // old, heads, -1)
        tracker.tie(ids, np.broadcast_to(grid[:1, :, :1], grid.shape).flatten())
        return shape_rules.with_sizes(operation, tracker, Channels(axis, grid[0, :, 0]))
    if axis == 0 and heads == old * len(ids):
        return shape_rules.with_sizes(operation, tracker, Channels(0, np.tile(ids, old)))
    return shape_rules.reshaping(operation, tracker)


def _macs(operation: Operation, tracker: Tracker) -> int:
    shapes, result = [tracker.trace.shapes.get(name, ()) for name in operation.inputs], tracker.shape(operation)
    if operation.kind == ATTENTION:
        query, key, value = shapes[:3]
        total = math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    elif operation.kind == "einsum":
        letters = "".join(operation.args[0].replace(" ", "").replace("...", "0").partition("->")[0].split(","))
        total = math.prod(dict(zip(letters, (*shapes[0], *shapes[1]), strict=True)).values())
    else:
        total = math.prod(result) * shapes[-2][-1]
    return total // TRACED_BATCH
