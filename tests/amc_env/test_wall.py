import functools
import itertools

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from amc_env import Budget, InputError, analyze, prune
from amc_env.analysis.choices import choices_for
from amc_env.analysis.costs import ONE, Cost
from amc_env.problem.build_wall import build_wall
from amc_env.settings import WidthSettings
from amc_env.wall import Limit, Wall
from tests.networks import counted_macs, images, random_network


@st.composite
def problems(draw):
    """Up to four decisions, with one or two random quadratic costs, few enough to list every plan."""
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
def test_a_projected_plan_fits_and_is_within_two_percent_of_a_limit_if_any_plan_is(problem, wanted):
    choices, plans, limits = problem

    def fits(levels):
        return np.all([limit.cost(levels) <= limit.maximum for limit in limits], axis=0)

    def is_near(levels):
        return np.any([limit.cost(levels) >= limit.maximum - 0.02 * limit.original for limit in limits], axis=0)

    levels = Wall(choices, limits).project(wanted[: len(choices)])
    assert all(level in options for level, options in zip(levels, choices, strict=True))
    assert fits(levels)
    assert is_near(levels) or not (fits(plans) & is_near(plans)).any()


@given(st.integers(700, 5000), st.integers(0, 2**16))
def test_the_feasible_levels_are_exactly_those_of_plans_that_end_in_the_window(maximum, seed):
    choices = [np.arange(8, 65, 8), np.arange(4, 33, 4), np.arange(2, 17, 2)]
    cost = Cost.from_terms({(0, ONE): 27, (0, 1): 1, (1, 2): 3, (2, ONE): 10})
    plans = np.array(list(itertools.product(*choices)))
    original = int(cost(plans[-1]))
    good = plans[(cost(plans) <= maximum) & (cost(plans) >= maximum - 0.02 * original)]
    assume(len(good))  # where no plan lies in the window, the wall widens it
    wall, chosen, generator = Wall(choices, [Limit(cost, maximum, original)]), [], np.random.default_rng(seed)
    for index in range(3):
        assert wall.feasible(chosen).tolist() == sorted(set(good[:, index]))
        for wanted in generator.integers(70, size=8):  # whole numbers, so that some lie midway between two levels
            assert wall.step(chosen, wanted) == min(good[:, index], key=lambda level: (abs(level - wanted), -level))
        chosen.append(generator.choice(wall.feasible(chosen)))
        good = good[good[:, index] == chosen[-1]]


@functools.cache
def analysed(seed):
    return analyze(random_network(seed), images(1))


@settings(max_examples=150)
@example(2, 0.578125, 0.75, [0.0] * 12)  # none of its 65 plans comes within 2%
@given(st.integers(0, 7), st.floats(0.5, 0.9), st.floats(0.5, 0.9), st.lists(st.floats(0, 1), min_size=12, max_size=12))
def test_random_networks_budgets_and_actions(seed, macs, params, ratios):
    analysis = analysed(seed)
    wall = build_wall(analysis, choices_for(analysis, WidthSettings(keep_blocks=True)), Budget(macs, params))
    widths = wall.project([ratio * width for ratio, width in zip(ratios, analysis.widths, strict=False)])

    def is_good(widths):
        shares = {"macs": macs, "params": params}
        unused = min(share - analysis.costs[c](widths) / getattr(analysis, c) for c, share in shares.items())
        return unused >= -1e-12, unused <= 0.02

    fits, is_near = is_good(widths)
    assert fits
    assert is_near or not any(all(is_good(plan)) for plan in itertools.product(*wall.choices))


def test_the_smallest_reachable_budget_is_named_and_is_reachable():
    analysis = analysed(0)
    choices = choices_for(analysis, WidthSettings(keep_blocks=True))
    ratios = [options[0] / group.width for options, group in zip(choices, analysis.groups, strict=True)]
    min_macs = counted_macs(prune(random_network(0), images(1), ratios).eval(), images(2))
    with pytest.raises(InputError, match=f"smallest reachable is macs=.* \\({min_macs:,}\\)") as error:
        build_wall(analysis, choices, Budget(macs=min_macs - 1))
    build_wall(analysis, choices, Budget.parse(str(error.value).split("reachable is ")[1].split()[0]))
