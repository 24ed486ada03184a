"""Finds the axis of the attention heads in each tensor, by walking back from attention's products.

A reshape that splits channels into heads does not show which new axis counts the heads, but the product that uses
them does: it is computed for each head separately.
"""

import math
from collections.abc import Iterator

from amc_env.base.versions import FIRST_ANALYSIS
from amc_env.graph.export import TRACED_BATCH
from amc_env.graph.operators import ATTENTION, CONVOLUTIONS, LINEARS, PERMUTATIONS, PRODUCTS, RESHAPES, axis_order
from amc_env.graph.trace import Operation, Trace


def find_head_axes(trace: Trace) -> dict[str, int]:
    """By the value's name. Axis 0 means that the heads are merged with the batch."""
    axes: dict[str, int] = {}
    for operation in reversed(trace.operations) if trace.version > FIRST_ANALYSIS else ():
        if operation.kind in (*PRODUCTS, ATTENTION):
            found = list(product_axes(operation, trace).items())
        else:
            found = list(_operand_axes(operation, axes[operation.output], trace)) if operation.output in axes else []
        axes |= {name: axis for name, axis in found if trace.shapes[name][axis] > 1 and name not in axes}
    return axes


def product_axes(operation: Operation, trace: Trace) -> dict[str, int]:
    """The heads' axis in a product's result and in each operand that has one. Empty if the product has no heads."""
    names = [name for name in (*operation.inputs, operation.output) if name in trace.shapes]
    shape = trace.shapes.get(operation.output, ())
    if operation.kind == "einsum":
        given, _, result = operation.args[0].replace(" ", "").partition("->")
        terms = [term.replace("...", "0") for term in (*given.split(","), result)]
        shared = [letter for letter in terms[-1][1:] if all(letter in term for term in terms)]
        if len(terms) != 3 or not shared or [len(trace.shapes[name]) for name in names] != list(map(len, terms)):
            return {}
        return {name: term.index(shared[-1]) for name, term in zip(names, terms, strict=True)}
    if len(shape) < 3 or (len(shape) == 3 and shape[0] <= TRACED_BATCH):
        return {}
    return {name: len(trace.shapes[name]) - 3 for name in names if len(trace.shapes[name]) >= 3}


def _operand_axes(operation: Operation, axis: int, trace: Trace) -> Iterator[tuple[str, int]]:
    """Where the operands have the heads that lie along `axis` of the result."""
    shape = trace.shapes[operation.output]
    if operation.kind in (*CONVOLUTIONS, *LINEARS, "embedding"):
        return
    for name in filter(trace.shapes.get, operation.inputs):
        source = trace.shapes[name]
        if operation.kind in RESHAPES:
            # The number of elements up to the heads' first step or, where they follow the batch, up to their last.
            position = math.prod(shape[:axis]) + 1 if axis else shape[0]
            found = next((each for each in range(len(source)) if math.prod(source[: each + 1]) >= position), -1)
        elif operation.kind in PERMUTATIONS:
            found = axis_order(operation, len(shape))[axis]
        elif operation.kind in ("select", "unbind"):
            found = axis + (operation.argument("dim") % len(source) <= axis)
        elif operation.kind == "stack":
            found = axis - (operation.argument("dim") % len(shape) < axis)
        else:
            found = axis + len(source) - len(shape)
        if found >= 0:
            yield name, found
