"""`--stock-config`: a wall over the few plans in which all layers are equal, and the best of them as the prior."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from amc_env.prior.sensitivity import Probe
from amc_env.wall import Limit, Wall

# The ties other than the finest are tried at so few levels that they have at most this many combinations.
MAX_COMBINATIONS = 32
# This many of the plans that the sensitivities favour are measured, and as many of the best for each depth.
PROBED_PLANS = 8


class StockWall(Wall):
    """Allows only the rows of `plans`. The decisions in each of `ties` share one level, unless their layer is dropped.

    A plan drops the first few layers in one of the `orders`, which list the gates. For each such set of layers and each
    level of the other ties, the tie with the most levels is as high as the limits allow.
    """

    def __init__(
        self,
        choices: Sequence[np.ndarray],
        limits: Sequence[Limit],
        gates: np.ndarray,
        ties: Sequence[Sequence[int]],
        orders: Sequence[Sequence[int]] = (),
    ) -> None:
        self._set_limits(choices, limits, gates)
        self.ties = sorted(map(list, ties), key=lambda members: -len(self._levels(members)))
        # Until the layers are measured, the late ones go first, and the very last one last.
        late_first = np.flatnonzero(self.min_levels == 0)[::-1].tolist()
        self.orders = list(orders) or [late_first[1:] + late_first[:1]]
        plans = np.unique([self.apply_gates(self.min_levels), *self._fullest_plans()], axis=0)
        self.plans = plans[[(plans >= plan).all(1).sum() == 1 for plan in plans]]

    def with_limits_of(self, other: Wall) -> Wall:
        return StockWall(self.choices, other.limits, self.gates, self.ties, self.orders)

    def with_order(self, order: Sequence[int]) -> "StockWall":
        return StockWall(self.choices, self.limits, self.gates, self.ties, [order, *self.orders])

    def _next_choices(self, chosen: Sequence[int]) -> tuple[np.ndarray, Callable[[int], bool]]:
        matching = (self.plans[:, : len(chosen)] == np.array(chosen, dtype=np.int64)).all(1)
        return np.unique(self.plans[matching, len(chosen)]), lambda row: True

    def _levels(self, members: Sequence[int]) -> np.ndarray:
        return np.setdiff1d(self.choices[members[0]], [0])

    def _fullest_plans(self) -> Iterator[np.ndarray]:
        finest, *others = self.ties or [[0]]
        count = max(math.floor(MAX_COMBINATIONS ** (1 / max(len(others), 1))), 2)
        tried = [
            levels[np.unique(np.linspace(0, len(levels) - 1, count).round().astype(int))]
            for levels in map(self._levels, others)
        ]
        dropped = {frozenset(order[:depth]) for order in self.orders for depth in range(len(order) + 1)}
        for layers, levels in itertools.product(dropped, itertools.product(*tried)):
            rows = np.tile(self.max_levels, (len(self._levels(finest)), 1))
            for members, level in zip((finest, *others), (self._levels(finest)[:, None], *levels), strict=True):
                rows[:, members] = level
            rows[:, list(layers)] = 0
            rows = self.apply_gates(rows)
            yield from rows[self.fits(rows)][-1:]


def best_stock_plan(wall: StockWall, sensitivities: Sequence[np.ndarray], probe: Probe) -> tuple[StockWall, list[int]]:
    """The wall with its layers in the order of the divergence that dropping each one causes, and its best plan."""
    gates, curves = np.flatnonzero(wall.min_levels == 0), [curve.copy() for curve in sensitivities]
    if len(gates):
        alone = probe([(wall.max_levels * (wall.gates != gate)).tolist() for gate in gates])
        for gate, divergence in zip(gates, alone, strict=True):
            curves[gate][0] = divergence
        wall = wall.with_order(gates[np.argsort(alone, kind="stable")].tolist())
    expected = sum(curve[levels] for curve, levels in zip(curves, wall.plans.T, strict=True))
    ranked = wall.plans[np.argsort(expected, kind="stable")]
    # The sensitivities of dropped layers do not add up, so plans of other depths are measured too.
    first_of_depth = np.sort(np.unique((ranked > 0).sum(1), return_index=True)[1])
    plans = ranked[np.union1d(np.arange(len(ranked))[:PROBED_PLANS], first_of_depth[:PROBED_PLANS])].tolist()
    return wall, plans[int(np.argmin(probe(plans)))]
