"""Units, which a schedule orders and merges: a layer with its norm and activation, or any other operation."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from amc_env.graph.layers import Layer, Step, fuse_layers
from amc_env.graph.operators import ACTIVATIONS
from amc_env.graph.trace import Operation, Trace

# The search is exact within a window of this many units. A longer segment is cut into windows, by depth.
MAX_UNITS = 12
# Siblings are layers that read the same input. Up to this many, every subset is tried as a merge. With more, only the
# whole set and the subset of each kernel size are tried.
MAX_SIBLINGS = 5


@dataclass(frozen=True, eq=False)
class Unit:
    step: Step
    activation: Operation | None = None

    @property
    def output(self) -> str:
        return (self.activation or self.step).output


def find_units(trace: Trace) -> list[Unit]:
    units, absorbed = [], set()
    for step in fuse_layers(trace, lambda layer: layer.is_plain, with_sums=False):
        consumer = trace.sole_consumer(step.output) if isinstance(step, Layer) else None
        if consumer and consumer.kind in ACTIVATIONS and len(consumer.inputs) == 1:
            absorbed.add(consumer.output)
            units.append(Unit(step, consumer))
        elif step.output not in absorbed:
            units.append(Unit(step))
    return units


def windows(units: Sequence[Unit], trace: Trace) -> Iterator[list[Unit]]:
    """Split `units` into windows that are scheduled separately.

    The units are first split into *segments*, each of which ends where later units need at most one of the values so
    far. Each segment is then cut into windows of up to `MAX_UNITS`.
    """
    last_read = {name: index for index, unit in enumerate(units) for name in unit.step.inputs}
    live, segment = set(trace.inputs), []
    for index, unit in enumerate(units):
        segment.append(unit)
        live = {name for name in (*live, unit.output) if last_read.get(name, 0) > index} - trace.static
        if len(live) <= 1:
            yield from _split_by_depth(segment)
            segment = []


def _split_by_depth(segment: list[Unit]) -> Iterator[list[Unit]]:
    depths: dict[str, int] = {}
    for unit in segment:
        depths[unit.output] = 1 + max((depths.get(name, 0) for name in unit.step.inputs), default=0)
    ordered = sorted(segment, key=lambda unit: depths[unit.output])
    yield from (ordered[start : start + MAX_UNITS] for start in range(0, len(ordered), MAX_UNITS))


def merges(window: Sequence[Unit]) -> list[tuple[int, ...]]:
    """The sets of sibling layers that could be merged into one layer, as indices into `window`."""
    families: dict[Hashable, dict[int, Layer]] = defaultdict(dict)
    for index, unit in enumerate(window):
        if isinstance(unit.step, Layer) and (key := _merge_key(unit.step)):
            families[key][index] = unit.step
    found: list[tuple[int, ...]] = []
    for family in families.values():
        if len(family) <= MAX_SIBLINGS:
            found += [subset for count in range(len(family) + 1) for subset in combinations(family, count)]
        else:
            same_geometry = (tuple(i for i in family if family[i].window == layer.window) for layer in family.values())
            found += [tuple(family), *same_geometry]
    return [subset for subset in dict.fromkeys(found) if len(subset) > 1]


def _merge_key(layer: Layer) -> Hashable:
    """Layers with equal keys can be merged. None marks a layer that cannot be.

    Kernels of different sizes can be zero-padded to one size if their strides, and (size - 2 * padding), are equal.
    """
    window = layer.window
    if window is None:
        return (layer.input,)
    if layer.groups > 1 or window.transposed or any(before != after for before, after in window.padding):
        return None
    if any(step > 1 for step in window.dilation):
        return layer.input, window
    reach = tuple(size - 2 * padding for size, (padding, _) in zip(window.kernel, window.padding, strict=True))
    return layer.input, window.stride, reach
