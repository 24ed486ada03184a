"""Stage times come from a formula, so that no test depends on what really runs faster."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_leaves

from amc_env import InputError, schedule
from amc_env.base.devices import num_threads
from amc_env.base.outputs import plain_output
from amc_env.latency.timing import Timing
from amc_env.scheduling import scheduler
from amc_env.scheduling.scheduler import Scheduler
from amc_env.scheduling.stages import Stage, cheapest_order, concurrent_stages, mask_of
from tests import awkward
from tests.networks import Net, calibrate_norms_, conv, images, siblings, unit

X = images(2)


@st.composite
def graphs(draw):
    size = draw(st.integers(1, 5))
    return [draw(st.integers(0, 2**unit - 1)) for unit in range(size)]


def runs_in_order(needs, stages):
    done = 0
    for stage in stages:
        for lane in stage.lanes:
            if any(needs[unit] & ~(done | mask_of(lane[:at])) for at, unit in enumerate(lane)):
                return False
        done |= mask_of(stage.units)
    return sorted(unit for stage in stages for unit in stage.units) == list(range(len(needs)))


@given(graphs(), st.randoms(use_true_random=False))
def test_the_order_is_the_cheapest_of_all_that_can_run(needs, rng):
    concurrent = [stage for _, stage in concurrent_stages(needs, [1.0] * len(needs), 2)]
    stages = [Stage(((unit,),)) for unit in range(len(needs))] + rng.sample(concurrent, min(len(concurrent), 3))
    costs = {stage: rng.uniform(0.1, 2) for stage in stages}
    every = (order for count in range(len(needs) + 1) for order in itertools.permutations(stages, count))
    minimum = min(sum(map(costs.get, order)) for order in every if runs_in_order(needs, order))
    found = cheapest_order(needs, stages, list(costs.values()))
    assert runs_in_order(needs, found) and sum(map(costs.get, found)) == pytest.approx(minimum)


def test_independent_parts_are_shared_evenly_among_the_lanes():
    options = {
        tuple(sorted(s.units)): (saving, s.lanes) for saving, s in concurrent_stages([0, 1, 0, 0], [1, 2, 2, 1], 2)
    }
    assert options[0, 1, 2, 3] == (3, ((0, 1), (2, 3))) and (0, 1) not in options


@pytest.fixture(params=["merged", "concurrent"])
def favoured(request, monkeypatch):
    """Make one kind of stage almost free, and accept every module that is built as faster."""

    def measure(self, window, stages, values):
        is_cheap = {"merged": lambda s: s.merged, "concurrent": lambda s: len(s.lanes) > 1}[request.param]
        return [0.1 if is_cheap(stage) else 1.0 * len(stage.units) for stage in stages]

    monkeypatch.setattr(Scheduler, "_measure", measure)
    monkeypatch.setattr(Scheduler, "_is_faster", lambda *_: True)
    with num_threads(2):
        yield request.param


def inception():
    def forward(s, x):
        y = s.stem(x)
        return s.last(torch.cat([s.a(y), s.c(s.b(y)), s.pool(F.max_pool2d(y, 3, 1, 1)), s.wide(y).tanh(), s.e(y)], 1))

    wide = conv(8, 3, 5)
    flat = nn.Conv2d(8, 2, (1, 3), padding=(0, 1))
    modules = {"a": unit(8, 4), "b": unit(8, 5, kernel=1), "c": unit(5, 6), "pool": unit(8, 2), "wide": wide, "e": flat}
    return Net(forward, stem=unit(3, 8), last=conv(17, 4), **modules)


def strided_and_viewed():
    def forward(s, x):
        return {"sum": s.a(x) + s.b(x), "parts": (s.a2(x).view(x.shape[0], -1), s.unpadded(x), s.dilated(x))}

    others = {"unpadded": conv(3, 2, padding=0, stride=2), "dilated": conv(3, 2, dilation=2, padding=2, stride=2)}
    return Net(forward, a=unit(3, 4, stride=2), b=unit(3, 4, kernel=1, stride=2), a2=unit(3, 2, stride=2), **others)


def linear_siblings():
    def forward(s, x):
        tokens = x.flatten(2).mT
        return F.scaled_dot_product_attention(s.q(tokens), s.k(tokens), s.v(tokens))

    return Net(forward, q=nn.Linear(3, 8), k=nn.Linear(3, 8), v=nn.Linear(3, 6, bias=False))


def very_wide():
    return Net(
        lambda s, x: sum(b(x) for b in s.all), all=nn.ModuleList(unit(3, 2, kernel=1 + n % 2 * 2) for n in range(20))
    )


def same_outputs(first, second, *inputs):
    ours, theirs = first(*inputs), second(*inputs)
    assert type(ours) is type(theirs)
    torch.testing.assert_close(*(tree_leaves(plain_output(output)) for output in (ours, theirs)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("build", [inception, strided_and_viewed, linear_siblings, very_wide])
def test_the_outputs_are_unchanged_at_any_batch_and_size(build, favoured):
    model = calibrate_norms_(build(), images())
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = Scheduler(model, X[:1]).schedule()
    assert found.staged and (found.merges if favoured == "merged" else found.concurrent)
    for x in (X[:1], images(5), images(2, side=12)):
        same_outputs(found.staged, model, x)
    with torch.inference_mode():
        same_outputs(copy.deepcopy(found.staged), model, X)
    torch.testing.assert_close(model.state_dict(), before)
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize("favoured", ["merged"], indirect=True)
@pytest.mark.parametrize("name", list(awkward.CASES)[::4])
def test_awkward_networks(name, favoured):
    case = awkward.CASES[name]()
    model = calibrate_norms_(case.model, *case.inputs(16))
    same_outputs(schedule(model, case.inputs(1)), model, *case.inputs(3, seed=1))


def test_an_export_carries_the_merges_and_runs_lanes_in_sequence(favoured):
    model, x = (
        calibrate_norms_(nn.Sequential(siblings(), siblings()), torch.randn(8, 16, 6, 6)),
        torch.randn(2, 16, 6, 6),
    )
    program = torch.export.export(schedule(model, x), (x,))
    kinds = [str(node.target).split(".")[1] for node in program.graph.nodes if str(node.target).startswith("aten.")]
    assert (kinds.count("conv2d"), kinds.count("cat")) == ((2, 0) if favoured == "merged" else (8, 2))
    assert "batch_norm" not in kinds
    same_outputs(program.module(), model, x)


def test_a_schedule_that_is_no_faster_is_not_kept_and_stages_are_measured_once(monkeypatch):
    monkeypatch.setattr(scheduler, "compare", lambda *_: Timing(0.99, 1.0, 0.0))
    model, x = nn.Sequential(siblings(), siblings(), siblings()), torch.randn(1, 16, 6, 6)
    kept = schedule(model, x)
    assert repr(kept) == repr(model) and kept is not model and model.training and not kept.training
    again = Scheduler(model, x)
    again.schedule()
    assert again.cache.values and not again.cache.added


@pytest.mark.parametrize("favoured", ["merged"], indirect=True)
@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: s.inner(x).view(len(x), -1),
        lambda s, x: torch.cat([s.inner(part) for part in x.split(4)]),
        lambda s, x: s.inner(x) + (1 if x.shape[0] == 1 else 0),
    ],
)
def test_a_forward_that_depends_on_the_batch_size_keeps_its_outputs(forward, favoured):
    model, x = Net(forward, inner=siblings()).eval(), torch.randn(9, 16, 4, 4)
    scheduled = schedule(model, x[:3])
    assert type(scheduled) is not Net and next(scheduled.parameters()).device == x.device
    for size in (1, 2, 3, 9):
        same_outputs(scheduled, model, x[:size])


@pytest.mark.parametrize("favoured", ["merged"], indirect=True)
def test_named_inputs_are_not_swapped(favoured):
    model, (x, y) = (
        Net(lambda s, both: s.inner(both["x"]) - both["y"], inner=siblings()).eval(),
        torch.randn(2, 2, 16, 4, 4),
    )
    same_outputs(schedule(model, ({"x": x, "y": y},)), model, {"y": y, "x": x})


def test_a_wrong_example_is_refused():
    with pytest.raises(InputError, match="fails on its input"):
        schedule(siblings(), X)
