"""No test here depends on real speed: a formula replaces the profiler, or only its bookkeeping is checked."""

import importlib.util
import json
import math
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from agents import search
from agents.run.reading import read_run
from agents.selection.candidates import Candidates, meet_latency_budget
from amc_env import InputError, PruningEnv, analyze
from amc_env.analysis.choices import choices_for
from amc_env.data.batch import Batch
from amc_env.latency import kernels, profiler
from amc_env.latency.cache import LatencyCache
from amc_env.latency.constraint import LatencyConstraint
from amc_env.latency.model import LatencyModel
from amc_env.latency.profiler import Profiler
from amc_env.latency.timing import Timing, compare
from amc_env.problem.problem import prepare_problem
from amc_env.problem.setup import check_inputs
from amc_env.settings import LatencySettings, ProblemSettings, WidthSettings
from tests.networks import conv, deep_resnet, head, images, random_network, unit

pytestmark = pytest.mark.usefixtures("one_size_programs")
X = images(96)
QUICK = {"reward": "divergence", "episodes": 4, "quiet": True}
CALLS = []


def kernel_ms(inputs, outputs, taps=1):
    """The time of a kernel that has a fixed overhead, and processes channels in blocks of 8."""
    return 0.05 + math.ceil(inputs / 8) * math.ceil(outputs / 8) * taps / 100


def formula(shapes):
    return sum(kernel_ms(shape[1], shape[0], math.prod(shape[2:])) for shape in shapes if len(shape) > 1)


def module_ms(model):
    return formula(parameter.shape for parameter in model.parameters())


def device_timer(path):
    CALLS.append(path)
    return formula(tensor.dims for tensor in onnx.load(path).graph.initializer)


@pytest.fixture
def clock(monkeypatch):
    """Replace the profiler's measurements with `formula`. Returns the list of models and kernels that it timed."""
    measured = []

    def time(self, model, until_stable=True):
        measured.append(model)
        return Timing(module_ms(model) / module_ms(self._original), module_ms(self._original), 0.0)

    def time_kernels(self, to_time):
        measured.extend(to_time)
        return [formula([kernel.weight_shape]) for kernel in to_time]

    monkeypatch.setattr(Profiler, "time", time)
    monkeypatch.setattr(Profiler, "time_kernels", time_kernels)
    return measured


def cost_model(model, **settings):
    analysis = analyze(model, X)
    choices = choices_for(analysis, WidthSettings(), is_timed=True)
    return analysis, choices, LatencyModel(analysis, choices, Profiler(model, Batch((X,)), LatencySettings(**settings)))


@pytest.mark.parametrize("model", [deep_resnet(3), random_network(1), random_network(5)])
def test_the_model_predicts_plans_that_it_has_not_measured(model, clock):
    analysis, choices, predicted = cost_model(model)
    generator = np.random.default_rng(0)
    plans = np.array([[generator.choice(options) for options in choices] for _ in range(12)])
    expected = [module_ms(analysis.dummy_model(plan.tolist())) / module_ms(model) for plan in plans]
    np.testing.assert_allclose(predicted(plans), expected, rtol=0.02)


def test_each_shape_is_measured_once_and_a_damaged_cache_is_rebuilt(clock, latency_cache):
    model = deep_resnet(3)
    cost_model(model)
    shapes, first = [one for one in clock if isinstance(one, kernels.Kernel)], len(clock)
    assert len(shapes) == len(set(shapes)) > 0
    cost_model(model)
    assert len(clock) == first
    (file,) = latency_cache.iterdir()
    for times, damage in enumerate([file.read_text()[:-9], "[]", '{"values": {"a": "b"}}'], 2):
        file.write_text(damage)
        cost_model(model)
        assert len(clock) == times * first and json.loads(file.read_text())["format"] == 1
    cost_model(model, latency_threads=2), cost_model(model, latency_batch=2)
    assert len(list(latency_cache.iterdir())) == 3


def test_networks_that_differ_only_in_a_kernel_are_cached_separately(clock):
    for size in (7, 1):
        model = nn.Sequential(unit(3, 16), conv(16, 16, size), nn.ReLU(), head(16)).eval()
        assert cost_model(model)[2].original_ms == module_ms(model)


def test_a_cache_that_cannot_be_written_keeps_its_values_in_memory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AMC_CACHE", str(tmp_path / "file" / "folder"))
    cache = LatencyCache({"runtime": "torch"})
    cache.add({"shape": 2.0})
    assert cache.values == {"shape": 2.0}


@pytest.mark.parametrize("budget", [["latency=0.6"], ["latency=2ms"], ["latency=0.7", "params=0.3"]])
def test_the_resulting_network_meets_every_budget(budget, clock):
    model = deep_resnet()
    result = search(model, X, budget, **QUICK)
    limit = {"latency=0.6": 0.6 * module_ms(model), "latency=2ms": 2, "latency=0.7": 0.7 * module_ms(model)}[budget[0]]
    assert result.after["latencies"][0]["ms"] == pytest.approx(module_ms(result.model))
    assert module_ms(result.model) <= limit
    if len(budget) == 1:  # an unaligned width is no faster than the next multiple of 8, so none is chosen
        assert all(group["width"] % 8 == 0 for group in result.groups) and module_ms(result.model) > 0.8 * limit
    else:
        assert result.after["params"] <= 0.3 * result.before["params"]


def test_the_wall_keeps_the_predicted_latency_within_budget_for_any_actions(clock):
    env, generator = PruningEnv(deep_resnet(), X, "latency=0.5", reward="divergence"), np.random.default_rng(0)
    for actions in [np.ones(7), -np.ones(7), *generator.uniform(-1, 1, (6, 7))]:
        env.reset()
        steps = [env.step(action[None]) for action in actions]
        assert steps[-1][-1]["latency"] <= 0.5 and all(step[0] in env.observation_space for step in steps)


@pytest.mark.parametrize("error", [1.15, 1.6, 9])
def test_candidates_over_the_budget_are_cut_further_or_the_budget_is_refused(error, clock, monkeypatch, tmp_path):
    model, accurate = deep_resnet(), Profiler.time_checked

    def slower(self, candidate):
        timing = accurate(self, candidate)
        return Timing(timing.share * error, timing.reference_ms, 0.0)

    monkeypatch.setattr(Profiler, "time_anchor", accurate)
    monkeypatch.setattr(Profiler, "time_checked", slower)
    if error == 9:
        with pytest.raises(InputError, match=r"smallest reachable is latency=\d"):
            search(model, X, "latency=0.6", **QUICK)
        return
    result = search(model, X, "latency=0.6", out=tmp_path, **QUICK)
    run = read_run(tmp_path)
    assert error * module_ms(result.model) <= 0.6 * module_ms(model)
    assert len(run.episodes) == 4 and run.ranking()[0].action_list == result.action_list


@pytest.mark.parametrize("error", [0.8, 1.2])
def test_a_model_that_mispredicts_the_prior_is_corrected_before_the_episodes(error, clock, monkeypatch):
    model, fit = deep_resnet(), LatencyModel.__init__

    def biased(self, *arguments):
        fit(self, *arguments)
        self._weights /= error

    setup = check_inputs(model, X, ProblemSettings(budget="latency=0.6", reward="divergence"))
    unbiased = prepare_problem(setup).prior.levels
    monkeypatch.setattr(LatencyModel, "__init__", biased)
    assert prepare_problem(setup).prior.levels == unbiased
    monkeypatch.setattr(LatencyConstraint, "correct_", lambda *_: False)
    assert prepare_problem(setup).prior.levels != unbiased


def test_the_prior_is_cut_further_too_if_it_may_still_win(clock, monkeypatch):
    model, accurate = deep_resnet(), Profiler.time_checked
    problem = prepare_problem(check_inputs(model, X, ProblemSettings(budget="latency=0.6", reward="divergence")))
    monkeypatch.setattr(Profiler, "time_checked", lambda *both: replace(t := accurate(*both), share=1.15 * t.share))
    prior, poor = (
        Candidates.refit(problem, row) for row in (problem.prior.levels, problem.constraints.latency.fastest)
    )
    assert poor.best.is_within_budget and not prior.best.is_within_budget
    alone, both = (meet_latency_budget(problem, given, print).best for given in (prior, prior.merge(poor)))
    assert both == alone and alone.objective > poor.best.objective


def test_a_budget_out_of_reach_suggests_one_that_can_be_met(clock, tmp_path):
    with pytest.raises(InputError, match="smallest reachable is latency=") as refusal:
        search(deep_resnet(), X, "latency=0.05", keep_blocks=True, out=tmp_path / "run", **QUICK)
    assert not (tmp_path / "run").exists()
    reachable = str(refusal.value).split("reachable is ")[1].split()[0]
    assert not search(deep_resnet(), X, reachable, keep_blocks=True, **QUICK).dropped


def test_a_timer_is_called_no_more_than_announced_and_once_cached_only_for_candidates(capsys, tmp_path):
    model = deep_resnet(2)
    CALLS.clear()
    result = search(model, X, "latency=0.6", timer=device_timer, **QUICK | {"quiet": False})
    announced = int(capsys.readouterr().err.split("at most ")[1].split()[0])
    assert len(CALLS) <= announced <= 25 and module_ms(result.model) <= 0.6 * module_ms(model)
    first = len(CALLS)
    search(model, X, "latency=0.6", timer=device_timer, out=tmp_path, **QUICK)
    assert len(CALLS) - first == 2 * len(read_run(tmp_path).candidates) < first


def test_a_timer_that_punishes_unaligned_widths_gets_aligned_ones():
    def timer(path):
        shapes = [tensor.dims for tensor in onnx.load(path).graph.initializer if len(tensor.dims) == 4]
        return formula(shapes) + sum(shape[0] % 8 > 0 for shape in shapes)

    result = search(deep_resnet(1), X, "latency=0.8", timer=timer, keep_blocks=True, **QUICK)
    assert all(group["width"] % 8 == 0 for group in result.groups) and result.after["macs"] < result.before["macs"]


@pytest.mark.parametrize(
    ("timer", "message"),
    [
        (lambda path, times=iter([1, 3, 2]): next(times), r"too noisy.* spread of 41%"),  # noqa: B008
        (lambda path: "fast", "returned 'fast'"),
        (lambda path: math.nan, "returned nan"),
        (lambda path: 1 / 0, r"timer fails at test_latency.py.*division by zero"),
        ("board.py:time", "give a function"),
    ],
)
def test_bad_timers_are_refused(timer, message):
    with pytest.raises(InputError, match=message):
        search(deep_resnet(1), X, "latency=0.6", timer=timer, **QUICK)


def test_a_noisy_machine_is_reported_with_its_spread(monkeypatch):
    monkeypatch.setattr(profiler, "compare", lambda *_: Timing(1.0, 1.0, 0.3))
    with pytest.raises(InputError, match=r"this machine is too noisy.* spread of 30%"):
        Profiler(deep_resnet(1), Batch((X,)), LatencySettings()).time_checked(deep_resnet(1))


def test_a_missing_extra_names_its_install_command(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *a: None if name == "onnxruntime" else find(name, *a))
    with pytest.raises(InputError, match="needs onnxruntime: run `pip install onnx onnxruntime onnxscript`"):
        search(deep_resnet(1), X, "latency=0.6", runtime="onnx")


def test_the_share_is_robust_to_slow_periods_and_interruptions():
    generator = np.random.default_rng(0)
    speed = np.repeat(generator.uniform(1, 3, 10), 20)
    timing = Timing.of(2 * speed, speed + 50 * (generator.uniform(size=200) < 0.1))
    assert timing.share == pytest.approx(0.5) and timing.spread < 0.01
    assert Timing.of(np.ones(200), speed).spread > 0.1
    assert compare(lambda: 30.0, lambda: 21.0, 0).ms == pytest.approx(21)


@pytest.mark.parametrize("runtime", ["torch", "onnx"])
def test_every_kind_of_layer_and_a_whole_network_run_in_each_runtime(runtime, monkeypatch):
    monkeypatch.setattr(profiler, "SECONDS_PER_COMPARISON", 0.0)
    layers = [conv(3, 8, 4, padding="same"), conv(8, 16, groups=8, stride=2), nn.ConvTranspose2d(16, 8, 3, 2, groups=2)]
    model = nn.Sequential(*layers, nn.Flatten(2), nn.Conv1d(8, 4, 3, dilation=2), nn.Linear(77, 5)).eval()
    program, threads = analyze(model, X).program, torch.get_num_threads()
    measurer = Profiler(model, Batch((X,)), LatencySettings(runtime, 3, 2))
    to_time = [kernels.Kernel.of(layer, program.trace, 3)[0] for layer in program.layers]
    assert [kernel.weight_shape for kernel in to_time] == [p.shape for p in model.parameters() if p.ndim > 1]
    assert min(measurer.time_kernels(to_time)) > 0 < measurer.time(model).ms and torch.get_num_threads() == threads
