"""The cheapest division of a small graph into stages. A set of its units is a bit mask."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    """Each of `lanes` runs its units in order, and the lanes run at once. A `merged` stage is one operator."""

    lanes: tuple[tuple[int, ...], ...]
    merged: bool = False

    @property
    def units(self) -> list[int]:
        return [unit for lane in self.lanes for unit in lane]


def mask_of(units: Sequence[int]) -> int:
    return sum(1 << unit for unit in set(units))


def cheapest_order(needs: Sequence[int], stages: Sequence[Stage], costs: Sequence[float]) -> list[Stage]:
    """`needs[u]` has the units that u reads. `stages` must hold each unit alone.

    cost(S) = min over the stages T that can end S of cost(S - T) + cost(T), for each S that holds all it needs.
    """
    masks = [mask_of(stage.units) for stage in stages]
    waits = [_needed(needs, stage.units) & ~mask for stage, mask in zip(stages, masks, strict=True)]
    best: dict[int, tuple[float, list[Stage]]] = {0: (0.0, [])}
    for done in range(1 << len(needs)):  # a set comes after all its subsets
        if done in best:
            so_far, order = best[done]
            for stage, mask, wait, cost in zip(stages, masks, waits, costs, strict=True):
                is_ready = not mask & done and wait & done == wait
                if is_ready and (done | mask not in best or so_far + cost < best[done | mask][0]):
                    best[done | mask] = so_far + cost, [*order, stage]
    return best[(1 << len(needs)) - 1][1]


def concurrent_stages(needs: Sequence[int], times: Sequence[float], lanes: int) -> Iterator[tuple[float, Stage]]:
    """Every set with independent parts, those shared among the lanes, and the most time that this could save.

    The units are numbered in an order in which they can run.
    """
    ancestors: list[int] = []
    for direct in needs:
        ancestors.append(direct | _needed(ancestors, _units(direct)))
    for mask in range(1, 1 << len(needs)):
        units = _units(mask)
        if _needed(ancestors, _units(_needed(needs, units) & ~mask)) & mask:  # it would wait for itself
            continue
        parts: list[int] = []
        for unit in units:
            parts = [p for p in parts if not p & needs[unit]] + [sum(p for p in parts if p & needs[unit]) | 1 << unit]
        if len(parts) > 1:
            filled: list[list[int]] = [[] for _ in range(min(lanes, len(parts)))]
            for part in sorted(map(_units, parts), key=lambda part: -sum(times[unit] for unit in part)):
                min(filled, key=lambda lane: sum(times[unit] for unit in lane)).extend(part)
            loads = [sum(times[unit] for unit in lane) for lane in filled]
            yield sum(loads) - max(loads), Stage(tuple(map(tuple, filled)))


def _units(mask: int) -> list[int]:
    return [unit for unit in range(mask.bit_length()) if mask >> unit & 1]


def _needed(needs: Sequence[int], units: Sequence[int]) -> int:
    mask = 0
    for unit in units:
        mask |= needs[unit]
    return mask
