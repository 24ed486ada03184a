import numpy as np
import pytest

from amc_env.analysis.costs import ONE, Cost
from amc_env.prior import allocation
from amc_env.prior.allocation import greedy_levels, uniform_levels
from amc_env.wall import Limit, Wall


def test_priors_on_a_problem_with_a_known_optimum():
    choices, cost = [np.arange(1, 9)] * 2, Cost.from_terms({(0, ONE): 1, (1, ONE): 1})
    wall, errors = Wall(choices, [Limit(cost, 8, 16)]), (8 - np.arange(9.0)) ** 2
    assert uniform_levels(wall, [8, 8]) == [4, 4]
    # 3 a^2 + b^2 with a + b = 8 channels removed is smallest at a = 2.
    assert greedy_levels(wall, [3 * errors, errors]) == [6, 2]


@pytest.mark.parametrize("seed", range(4))
def test_lazy_greedy_evaluates_fewer_moves_and_matches_the_full_greedy(seed, monkeypatch):
    generator, count, evaluated = np.random.default_rng(seed), 60, []
    gates = np.array([index - (index % 3 == 1) for index in range(count)])  # a block of two, then a plain group
    terms = {(i, i + 1, gates[i] if i % 3 < 2 else ONE): int(generator.integers(1, 50)) for i in range(count - 1)}
    cost, choices = Cost.from_terms(terms), [np.arange(index % 3 > 0, 9) for index in range(count)]
    sensitivity = [
        generator.random() * (8 - np.arange(9.0)) ** 2 * (np.arange(9) >= (i % 3 == 1)) for i in range(count)
    ]

    def counted(levels):
        evaluated.append(np.size(levels) // count)
        return cost(levels)

    wall = Wall(choices, [Limit(counted, 0.2 * cost([8] * count), cost([8] * count))], gates)
    monkeypatch.setattr(wall, "project", list)  # or its cost evaluations would be counted too
    results = []
    for shortlist in (4, count):
        monkeypatch.setattr(allocation, "SHORTLIST", shortlist)
        evaluated.clear()
        results.append((greedy_levels(wall, sensitivity), sum(evaluated)))
    (lazy, rows), (full, all_rows) = results
    assert lazy == full and 0 in lazy and rows < all_rows / 2
