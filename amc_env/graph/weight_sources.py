"""Finds the stored tensor behind a layer's weight or bias, so that a refitted value can be written back to it."""

from dataclasses import dataclass

from amc_env.graph.trace import Operation, Ref, Trace

# Operators that are an affine, elementwise function of their first operand. The first two are so of either operand.
COMMUTATIVE = ("mul", "add")
AFFINE = (*COMMUTATIVE, "div", "sub", "neg", "clone", "contiguous", "detach", "alias", "to", "_to_copy", "type_as")


@dataclass(frozen=True)
class Source:
    """The layer reads `value`, which is gain * `stored` + shift, element by element, as in `self.weight * scale`.

    `operations` compute `value`, and are empty if the layer reads `stored` itself.
    """

    stored: str
    value: str
    operations: tuple[Operation, ...] = ()


def find_source(value: str, trace: Trace) -> Source | None:
    """None unless `value` is a stored tensor, or an affine function of a parameter that nothing else reads."""
    if value in trace.state:
        return Source(value, value)
    producer = trace.producers.get(value)
    if producer is None or producer.kind not in AFFINE or not _is_constant(value, trace):
        return None
    if producer.argument("rounding_mode") is not None:
        return None
    for operand in producer.args[: 2 if producer.kind in COMMUTATIVE else 1]:
        if not isinstance(operand, Ref) or trace.shapes.get(operand.name) != trace.shapes[value]:
            continue
        inner = find_source(operand.name, trace) if trace.sole_consumer(operand.name) else None
        if inner and inner.stored in trace.parameters:
            return Source(inner.stored, value, (*inner.operations, producer))
    return None


def _is_constant(value: str, trace: Trace) -> bool:
    """Whether the value depends on neither the inputs nor the batch size."""
    if value not in trace.static:
        return False
    producer = trace.producers.get(value)
    return producer is None or (producer.kind != "sym_size" and all(_is_constant(v, trace) for v in producer.inputs))
