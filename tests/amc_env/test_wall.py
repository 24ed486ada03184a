import functools
import itertools

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from amc_env import Budget, InputError, analyze, prune
from amc_env.analysis.costs import ONE, Cost
from amc_env.constraints.widths import allowed_widths, nearest
from amc_env.graph.groups import Group
from amc_env.prior import allocation as prior
from amc_env.prior.allocation import sensitivity_widths, uniform_widths
from amc_env.problem.build_wall import build_wall
from amc_env.wall import Limit, Wall
from tests.networks import counted_macs, images, random_network


@st.composite
def problems(draw):
    """Up to four groups, with one or two random quadratic costs, few enough to list every plan."""
    choices = draw(st.lists(st.sets(st.integers(1, 40), min_size=1, max_size=7), min_size=1, max_size=4))
    choices = [np.array(sorted(options)) for options in choices]
    plans = np.array(list(itertools.product(*choices)))
    index = st.integers(ONE, len(choices) - 1)
    limits = []
    for _ in range(draw(st.integers(1, 2))):
        cost = Cost.from_terms(draw(st.dictionaries(st.tuples(index, index), st.integers(1, 500), min_size=1)))
        low, high = int(cost(plans[0])), int(cost(plans[-1]))
        limits.append(Limit(cost, draw(st.integers(low, high)), high))
    return choices, plans, limits


@settings(max_examples=300)
@given(problems(), st.lists(st.floats(0, 41), min_size=4, max_size=4))
def test_never_over_and_within_two_percent_whenever_any_plan_is(problem, wanted):
    choices, plans, limits = problem

    def fits(widths):
        return np.all([limit.cost(widths) <= limit.most for limit in limits], axis=0)

    def is_near(widths):
        return np.any([limit.cost(widths) >= limit.most - 0.02 * limit.original for limit in limits], axis=0)

    widths = Wall(choices, limits).admit(wanted[: len(choices)])
    assert all(width in options for width, options in zip(widths, choices, strict=True))
    assert fits(widths)
    assert is_near(widths) or not (fits(plans) & is_near(plans)).any()


@given(st.integers(700, 5000), st.integers(0, 2**16))
def test_the_feasible_widths_are_exactly_those_of_some_good_plan(most, seed):
    choices = [np.arange(8, 65, 8), np.arange(4, 33, 4), np.arange(2, 17, 2)]
    cost = Cost.from_terms({(0, ONE): 27, (0, 1): 1, (1, 2): 3, (2, ONE): 10})
    plans = np.array(list(itertools.product(*choices)))
    original = int(cost(plans[-1]))
    good = plans[(cost(plans) <= most) & (cost(plans) >= most - 0.02 * original)]
    assume(len(good))  # where no plan lies in the window, the wall widens it
    wall, chosen, generator = Wall(choices, [Limit(cost, most, original)]), [], np.random.default_rng(seed)
    for index in range(3):
        assert wall.feasible(chosen).tolist() == sorted(set(good[:, index]))
        for wanted in generator.integers(70, size=8):  # whole numbers, so that some lie midway between two widths
            assert wall.step(chosen, wanted) == min(good[:, index], key=lambda width: (abs(width - wanted), -width))
        chosen.append(generator.choice(wall.feasible(chosen)))
        good = good[good[:, index] == chosen[-1]]


@functools.cache
def analysed(seed):
    return analyze(random_network(seed), images(1))


@settings(max_examples=150)
@given(st.integers(0, 7), st.floats(0.5, 0.9), st.floats(0.5, 0.9), st.lists(st.floats(0, 1), min_size=12, max_size=12))
def test_random_networks_budgets_and_actions(seed, macs, params, ratios):
    analysis = analysed(seed)
    wall = build_wall(analysis, allowed_widths(analysis.groups), Budget(macs, params))
    widths = wall.admit([ratio * width for ratio, width in zip(ratios, analysis.widths, strict=False)])
    unused = [
        share - analysis.costs[c](widths) / getattr(analysis, c) for c, share in (("macs", macs), ("params", params))
    ]
    assert -1e-12 <= min(unused) <= 0.02


def test_the_least_reachable_budget_is_named_and_is_reachable():
    analysis = analysed(0)
    choices = allowed_widths(analysis.groups)
    ratios = [options[0] / group.width for options, group in zip(choices, analysis.groups, strict=True)]
    least = counted_macs(prune(random_network(0), images(1), ratios).eval(), images(2))
    with pytest.raises(InputError, match=f"least reachable is macs=.* \\({least:,}\\)") as error:
        build_wall(analysis, choices, Budget(macs=least - 1))
    build_wall(analysis, choices, Budget.parse(str(error.value).split("reachable is ")[1].split()[0]))


def test_priors_on_a_problem_with_a_known_answer():
    choices, cost = [np.arange(1, 9)] * 2, Cost.from_terms({(0, ONE): 1, (1, ONE): 1})
    wall, lost = Wall(choices, [Limit(cost, 8, 16)]), (8 - np.arange(9.0)) ** 2
    assert uniform_widths(wall, [8, 8]) == [4, 4]
    # 3 a^2 + b^2 with a + b = 8 channels removed is least at a = 2.
    assert sensitivity_widths(wall, [3 * lost, lost]) == [6, 2]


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
    monkeypatch.setattr(wall, "admit", list)  # its own trials would be counted too
    results = []
    for shortlist in (4, count):
        monkeypatch.setattr(prior, "SHORTLIST", shortlist)
        priced.clear()
        results.append((sensitivity_widths(wall, sensitivity), sum(priced)))
    (few, rows), (every, all_rows) = results
    assert few == every and 0 in few and rows < all_rows / 2


def groups(**widths):
    return [Group(name, width, (f"{name}.conv",), ()) for name, width in widths.items()]


def test_rounding_is_to_eight_only_where_that_leaves_choices():
    wide, narrow, odd = allowed_widths(groups(a=128, b=16, c=70))
    assert (wide.tolist(), narrow.tolist()) == (list(range(8, 129, 8)), list(range(1, 17)))
    assert odd.tolist() == [*range(4, 69, 4), 70]
    assert nearest(wide, 12) == 16


def test_bounds_exclusions_and_multiples():
    found = allowed_widths(groups(a=64, b=64, c=20), bounds=["*=0.5:1", "a=0.25:0.5"], exclude="b", round_to=16)
    assert [options.tolist() for options in found] == [[16, 32], [64], [16, 20]]
    assert allowed_widths(groups(a=64), bounds={"a": (0.32, 0.35)})[0].tolist() == [21, 22]


@pytest.mark.parametrize("bounds", [["a=0.9:0.1"], ["a"], ["a=0:2"], ["nothing=0:1"], ["a=0.301:0.302"], {"a": 0.5}])
def test_bad_bounds(bounds):
    with pytest.raises(InputError):
        allowed_widths(groups(a=64), bounds=bounds)
