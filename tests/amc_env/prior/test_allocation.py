import numpy as np
import pytest

from amc_env.analysis.costs import ONE, Cost
from amc_env.prior import allocation
from amc_env.prior.allocation import greedy_levels, uniform_levels
from amc_env.wall import Limit, Wall


def test_priors_on_a_problem_with_a_known_answer():
    choices, cost = [np.arange(1, 9)] * 2, Cost.from_terms({(0, ONE): 1, (1, ONE): 1})
    wall, lost = Wall(choices, [Limit(cost, 8, 16)]), (8 - np.arange(9.0)) ** 2
    assert uniform_levels(wall, [8, 8]) == [4, 4]
    # 3 a^2 + b^2 with a + b = 8 channels removed is least at a = 2.
    assert greedy_levels(wall, [3 * lost, lost]) == [6, 2]


@pytest.mark.parametrize("seed", range(4))
def test_a_deep_networks_prior_prices_few_moves_and_makes_those_of_pricing_all(seed, monkeypatch):
    chance, count, priced = np.random.default_rng(seed), 60, []
    gates = np.array([index - (index % 3 == 1) for index in range(count)])  # a block of two, then a plain group
    terms = {(i, i + 1, gates[i] if i % 3 < 2 else ONE): int(chance.integers(1, 50)) for i in range(count - 1)}
    cost, choices = Cost.from_terms(terms), [np.arange(index % 3 > 0, 9) for index in range(count)]
    sensitivity = [chance.random() * (8 - np.arange(9.0)) ** 2 * (np.arange(9) >= (i % 3 == 1)) for i in range(count)]

    def counted(widths):
        priced.append(np.size(widths) // count)
        return cost(widths)

    wall = Wall(choices, [Limit(counted, 0.2 * cost([8] * count), cost([8] * count))], gates)
    monkeypatch.setattr(wall, "project", list)  # its own trials would be counted too
    results = []
    for shortlist in (4, count):
        monkeypatch.setattr(allocation, "SHORTLIST", shortlist)
        priced.clear()
        results.append((greedy_levels(wall, sensitivity), sum(priced)))
    (few, rows), (every, all_rows) = results
    assert few == every and 0 in few and rows < all_rows / 2
