import pytest
import torch

from agents import search
from amc_env import InputError, analyze, finetune, load_pruned, prune
from amc_env.base.devices import find_device, retry_on_oom
from amc_env.data.batch import Batch
from amc_env.prior.allocation import uniform_levels
from amc_env.problem import setup
from amc_env.problem.problem import build_evaluator
from amc_env.settings import ProblemSettings
from amc_env.surgery.dry_run import check_runs_on
from amc_env.surgery.folded import FoldedNetwork
from amc_env.tuning import student
from tests.networks import Net, calibrate_norms_, images, small_resnet
from tests.pretend_device import DEVICE, DeviceTensor, PretendDevice

SMALL = {"calibration_images": 32, "validation_images": 32}
GPUS = [
    pytest.param(name, marks=pytest.mark.skipif(not is_present, reason=f"no {name} device"))
    for name, is_present in (("cuda", torch.cuda.is_available()), ("mps", torch.backends.mps.is_available()))
]


@pytest.mark.parametrize("granularity", ["channel", "1x1", "3x4"])
def test_the_work_stays_on_the_device_and_an_episode_synchronises_once(granularity, trained, data, monkeypatch):
    def forward(self, x):
        return self.body(x - self.shift) + torch.arange(4.0, device=x.device)

    # Every iteration runs the same operators, and each is slow on the pretend device.
    monkeypatch.setattr("amc_env.sparsity.admm.PENALTIES", ((0.1, 2), (1.0, 1)))
    monkeypatch.setattr("amc_env.sparsity.admm.GROWING_STEPS", 2)
    model, settings = (
        Net(forward, body=trained, shift=torch.zeros(3, 1, 1)),
        ProblemSettings(granularity=granularity, **SMALL),
    )
    cpu_setup, analysis = setup.check_inputs(model, data, settings), analyze(model, data[0])
    on_cpu, levels = build_evaluator(cpu_setup), uniform_levels(cpu_setup.constraints.wall, cpu_setup.analysis.sizes)
    monkeypatch.setattr(setup, "find_device", lambda name: DEVICE)
    monkeypatch.setattr(setup, "analyze_within", lambda *given: analysis)
    with PretendDevice() as device:
        device_setup = setup.check_inputs(model, data, settings)
        assert isinstance(device_setup.splits.episode.samples.args[0], DeviceTensor)
        evaluator = build_evaluator(device_setup)
        plan, before = evaluator.pruner.plan(levels), device.syncs
        (score,) = evaluator.map([plan], "episode")
        assert device.syncs == before + 1
        refitted = evaluator.pruner.refit(plan).as_module(model)
    plan = on_cpu.pruner.plan(levels)
    assert score.divergence == pytest.approx(on_cpu.map([plan], "episode")[0].divergence, rel=0.05)
    expected = on_cpu.pruner.refit(plan).as_module(model)
    assert (refitted(data[0]) - expected(data[0])).square().mean() < 0.01 * expected(data[0]).var()


def test_a_forward_that_makes_cpu_tensors_is_refused_at_once():
    with PretendDevice(), pytest.raises(InputError, match="its input's device"):
        check_runs_on(DEVICE, Net(lambda self, x: x + torch.ones(8)), Batch((images(),)))


def test_a_batch_that_does_not_fit_is_halved(trained, data, monkeypatch):
    def limited(function, size_of):
        def call(self, *arguments):
            if size_of(*arguments) > 10:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return function(self, *arguments)

        return call

    pruned = prune(trained, images(2), 0.3)
    expected = search(trained, data, agent="uniform", quiet=True, **SMALL).after
    monkeypatch.setattr(FoldedNetwork, "outputs", limited(FoldedNetwork.outputs, len))
    after = search(trained, data, agent="uniform", quiet=True, **SMALL).after
    assert after["divergence"] == pytest.approx(expected["divergence"], rel=1e-3)
    monkeypatch.setattr(student.Student, "loss", limited(student.Student.loss, len))
    assert not torch.equal(finetune(pruned, data, trained, 1, quiet=True)[0][0].weight, pruned[0][0].weight)
    with pytest.raises(InputError, match="lacks the memory for a batch of 16"):
        retry_on_oom(lambda size: limited(None, int)(None, size), 64, min_size=16)


def test_a_missing_device_is_refused_and_auto_falls_back_to_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert find_device("auto") == torch.device("cpu")
    with pytest.raises(InputError, match="finds no cuda device"):
        search(calibrate_norms_(small_resnet(), images()), images(), device="cuda")


@pytest.mark.parametrize("device", GPUS)
def test_a_real_gpu_agrees_with_the_cpu_and_its_files_load_on_the_cpu(device, trained, data, tmp_path):
    options = {"agent": "uniform", "quiet": True, **SMALL}
    on_cpu, on_gpu = search(trained, data, **options), search(trained, data, device=device, out=tmp_path, **options)
    assert on_gpu.after["divergence"] == pytest.approx(on_cpu.after["divergence"], rel=0.2)
    assert on_gpu.after["latencies"][0]["device"] == device and on_gpu.after["latencies"][0]["ms"] > 0
    program = torch.export.load(tmp_path / "model.pt2").module()
    torch.testing.assert_close(program(data[0]), load_pruned(small_resnet(), tmp_path).eval()(data[0]))
    pruned = prune(trained, images(2), 0.3)
    for gradual in (False, True):
        tuned = finetune(pruned, data, trained, 6, device=device, gradual=gradual, batch_size=32, quiet=True)
        assert (tuned(data[0]).argmax(1) == data[1]).float().mean() > 0.9
