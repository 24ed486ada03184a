"""Divides a small graph into stages with the lowest total time, by dynamic programming.

Units are numbered in topological order, and a set of units is a bit mask. `needs[u]` is the set of units whose outputs
unit u reads.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    """`lanes` run concurrently, and each runs its units in order. A `merged` stage runs as a single layer."""

    lanes: tuple[tuple[int, ...], ...]
    merged: bool = False

    @property
    def units(self) -> list[int]:
        return [unit for lane in self.lanes for unit in lane]


def mask_of(units: Sequence[int]) -> int:
    return sum(1 << unit for unit in set(units))


def cheapest_order(needs: Sequence[int], stages: Sequence[Stage], costs: Sequence[float]) -> list[Stage]:
    """The cheapest sequence of `stages` that runs every unit once. `stages` must include each single unit.

    For each set S that contains its own dependencies:

        cost(S) = min over the stages T that can run last in S of cost(S - T) + cost(T)
    """
    masks = [mask_of(stage.units) for stage in stages]
    external_needs = [_union(needs, stage.units) & ~mask for stage, mask in zip(stages, masks, strict=True)]
    best: dict[int, tuple[float, list[Stage]]] = {0: (0.0, [])}
    for done in range(1 << len(needs)):  # a set comes after all its subsets
        if done in best:
            so_far, order = best[done]
            for stage, mask, external, cost in zip(stages, masks, external_needs, costs, strict=True):
                is_ready = not mask & done and external & done == external
                if is_ready and (done | mask not in best or so_far + cost < best[done | mask][0]):
                    best[done | mask] = so_far + cost, [*order, stage]
    return best[(1 << len(needs)) - 1][1]


def concurrent_stages(needs: Sequence[int], times: Sequence[float], lanes: int) -> Iterator[tuple[float, Stage]]:
    """Yield (saving, stage) for each set of units that can be one stage and has several connected components.

    Components are assigned longest first to the least loaded of `lanes` lanes. The saving is the sum of the lanes'
    times minus the longest, which ignores the overhead of concurrency.
    """
    ancestors: list[int] = []
    for direct in needs:
        ancestors.append(direct | _union(ancestors, _units(direct)))
    for mask in range(1, 1 << len(needs)):
        units = _units(mask)
        if _union(ancestors, _units(_union(needs, units) & ~mask)) & mask:  # a path leaves the set and re-enters it
            continue
        parts: list[int] = []
        for unit in units:
            parts = [p for p in parts if not p & needs[unit]] + [sum(p for p in parts if p & needs[unit]) | 1 << unit]
        if len(parts) > 1:
            assigned: list[list[int]] = [[] for _ in range(min(lanes, len(parts)))]
            for part in sorted(map(_units, parts), key=lambda part: -sum(times[unit] for unit in part)):
                min(assigned, key=lambda lane: sum(times[unit] for unit in lane)).extend(part)
            loads = [sum(times[unit] for unit in lane) for lane in assigned]
            yield sum(loads) - max(loads), Stage(tuple(map(tuple, assigned)))


def _units(mask: int) -> list[int]:
    return [unit for unit in range(mask.bit_length()) if mask >> unit & 1]


def _union(masks: Sequence[int], units: Sequence[int]) -> int:
    mask = 0
    for unit in units:
        mask |= masks[unit]
    return mask
