"""Networks, loaders and machines as users have them, each of which once gave a wrong result or a traceback."""

import signal
from collections import OrderedDict
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, TensorDataset

from agents import search
from agents.parallel.ray_session import connected
from amc_env import InputError, analyze, load_pruned, prune
from amc_env.analysis import analyze as analysis
from amc_env.data.loaders import repeatable
from amc_env.data.reading import read
from amc_env.data.samples import draw
from amc_env.deploy import onnx_storage
from amc_env.errors import ChangedResultWarning, SuspectDataWarning
from amc_env.problem.setup import check_inputs
from amc_env.recovery import pruner
from amc_env.recovery.proxy_refit import ProxyRefit
from amc_env.settings import ProblemSettings
from experiments import export
from experiments.cli.command import run_command

X = torch.randn(120, 6, generator=torch.Generator().manual_seed(0))
FAST = {"agent": "uniform", "recovery": "refit", "quiet": True}
COMPLETE_RUN_FOLDERS = True
NAME = 'a,b;"c'
EXTRA = {"temperature": 2.0, 3: (torch.tensor([1.5]), None)}


class Ordinary(nn.Sequential):
    """It has extra state, a `train` that returns nothing, and a layer with punctuation in its name."""

    def __init__(self):
        super().__init__(OrderedDict({NAME: nn.Linear(6, 512), "act": nn.ReLU(), "out": nn.Linear(512, 3)}))
        self.extra = {"temperature": 1.0}

    def forward(self, x):
        return super().forward(x) / self.extra["temperature"]

    def train(self, mode=True):
        super().train(mode)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


class Once(IterableDataset):
    def __init__(self, items):
        self._items = iter(items)

    def __iter__(self):
        yield from self._items


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = Ordinary()
    model.extra = EXTRA
    return model


@pytest.fixture(scope="module")
def labels(model):
    return model(X).argmax(1)


@pytest.fixture(scope="module")
def result(model, labels, tmp_path_factory):
    reversed_views, stream = (X.numpy()[::-1], labels.numpy()[::-1]), Once(zip(X, labels, strict=True))
    options = FAST | {"recovery": "distill", "out": tmp_path_factory.mktemp("ordinary")}
    return search(model, reversed_views, test=DataLoader(stream, 7), **options)


def test_the_result_reloads_with_its_extra_state_and_its_program_opens(result, labels):
    reloaded = load_pruned(Ordinary(), result.out)
    assert reloaded.extra == EXTRA and torch.equal(reloaded(X), result.model(X))
    torch.testing.assert_close(torch.export.load(result.out / "model.pt2").module()(X), result.model(X))
    assert result.before["test_accuracy"] == 1
    assert result.after["test_accuracy"] == pytest.approx(float((result.model(X).argmax(1) == labels).float().mean()))


def test_a_cut_or_deleted_program_is_not_copied_and_resuming_rebuilds_it(result, model, labels, tmp_path, capsys):
    program, flags = result.out / "model.pt2", [str(result.out), "--out", str(tmp_path / "copy.pt2")]
    for damage in (lambda: program.write_bytes(program.read_bytes()[:-100]), program.unlink):
        damage()
        assert run_command(export.main, flags) == 2 and "--resume" in capsys.readouterr().err
        search(model, (X.flip(0), labels.flip(0)), resume=result.out, quiet=True)
    assert run_command(export.main, flags) == 0


def test_a_program_that_does_not_open_is_left_out_and_the_weights_are_kept(model, tmp_path, monkeypatch):
    monkeypatch.setattr("agents.run.folder.program_files", lambda *given: {"model.pt2": b"no archive"})
    with pytest.warns(ChangedResultWarning, match=r"model\.pt2 is not written"):
        pruned = search(model, X, out=tmp_path, **FAST).model
    assert not (tmp_path / "model.pt2").exists() and torch.equal(load_pruned(Ordinary(), tmp_path)(X), pruned(X))


def test_a_large_onnx_file_has_external_weights_and_int8_imports_only_what_it_uses(result, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_storage, "MAX_BYTES", 10)
    np.savez(tmp_path / "x.npz", x=X.numpy())
    flags = [str(result.out), "--opset", "13", "--int8", "--data", str(tmp_path / "x.npz")]
    assert run_command(export.main, [*flags, "--out", str(tmp_path / "m.onnx")]) == 0
    assert [(entry.domain, entry.version) for entry in onnx.load(tmp_path / "m.onnx").opset_import] == [("", 13)]
    assert (tmp_path / "m.onnx.data").stat().st_size >= 6 * 256


@pytest.mark.parametrize(
    "options",
    [
        {"batch_sampler": BatchSampler(range(100), 10, False)},
        {"sampler": list(range(100)), "batch_size": 10},
        {"sampler": DistributedSampler(range(100), 2, 0, shuffle=False), "batch_size": 10},
    ],
)
def test_a_loader_over_sorted_data_gives_a_draw_of_all_its_classes(options, model):
    loader = DataLoader(TensorDataset(X, torch.arange(120) // 50), **options)
    assert draw(read(loader, model), 20, 0).target.bincount().tolist() == [10, 10]
    assert draw(read(loader, model, version=1), 20, 0).target.bincount().tolist() == [20]


def test_loaders_of_whole_batches_and_one_shot_samplers_are_drawn_from_all_classes(model):
    data = TensorDataset(X, torch.arange(120) // 60)
    one_shot = DataLoader(data, batch_sampler=iter(BatchSampler(range(120), 4, False)))
    for loader in (DataLoader(data, None, sampler=BatchSampler(range(120), 4, False)), one_shot):
        assert draw(read(loader, model), 40, 0).target.bincount(minlength=2).min() >= 8


def test_a_test_stream_that_reuses_its_buffer_is_kept_whole():
    class Refilling:
        batches = (buffer.fill_(value) for buffer in [torch.zeros(2)] for value in range(3))

        def __iter__(self):
            return self.batches

    assert [int(batch[0]) for batch in repeatable(Refilling())] == [0, 1, 2]


def test_nan_overflow_and_constant_samples_are_named(model, labels):
    def with_value(value):
        return X.index_fill(0, torch.tensor([119]), value), labels

    for split in ("validation", "test"):
        with pytest.raises(InputError, match=f"the {split} data holds NaN"):
            search(model, (X, labels), **{split: with_value(torch.nan)}, **FAST)
    for data, validation in ((with_value(-3.4e38), (X, labels)), ((X, labels), with_value(-3.4e38))):
        with pytest.raises(InputError, match=r"-3.4e\+38.*missing data"):
            search(model, data, validation=validation, **FAST)
    with pytest.warns(SuspectDataWarning, match="nearly all the same"):
        check_inputs(model, 5 + X / 1000, ProblemSettings())


def test_running_out_of_memory_is_said_and_an_episode_is_tried_again(model, monkeypatch):
    def failing_once(function):
        calls = iter([True])
        return lambda *given: torch.empty(2**60, dtype=torch.uint8) if next(calls, False) else function(*given)

    monkeypatch.setattr(pruner, "calibrate", failing_once(pruner.calibrate))
    with pytest.warns(ChangedResultWarning, match="calibration ran out of memory.* 60 samples"):
        prune(model, X, 0.5, data=X)
    monkeypatch.setattr(ProxyRefit, "fit_", failing_once(ProxyRefit.fit_))
    assert search(model, X, prior="none", **FAST).after["macs"] == 9 * 256


def test_too_many_groups_are_refused_before_the_trace_but_tied_layers_are_not(monkeypatch):
    class Residual(nn.Linear):
        def forward(self, x):
            return x + super().forward(x)

    monkeypatch.setattr(analysis, "MAX_GROUPS", 4)
    analyze(nn.Sequential(nn.Linear(6, 4), *(Residual(4, 4) for _ in range(8)), nn.Linear(4, 2)), X)
    monkeypatch.setattr(analysis, "trace_whole_or_parts", lambda *given: pytest.fail("a trace"))
    with pytest.raises(InputError, match="9 groups or more"):
        analyze(nn.Sequential(*(nn.Linear(6, 6) for _ in range(9))), X)


def test_the_callers_sigterm_handler_survives_ray():
    before = signal.getsignal(signal.SIGTERM)
    with mock.patch("ray.init", lambda *_, **__: signal.signal(signal.SIGTERM, print)), connected(None, 1):
        assert signal.getsignal(signal.SIGTERM) is before


def test_commands_turn_telemetry_off_unless_the_user_has_chosen():
    with mock.patch.dict("os.environ") as environment:
        for given, expected in ((None, "1"), ("0", "0")):
            environment.pop("ORT_DISABLE_TELEMETRY", None)
            environment.update({"ORT_DISABLE_TELEMETRY": given} if given else {})
            run_command(lambda arguments: None)
            assert environment["ORT_DISABLE_TELEMETRY"] == expected
