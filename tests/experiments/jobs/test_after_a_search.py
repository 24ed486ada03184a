"""The commands that follow a search: `finetune`, `--resume` and sparse exports."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from amc_env import load_pruned
from models.loading.zoo import ARCHITECTURES, EMBEDDED_DATA
from tests.experiments.test_commands import ROOT, amc, best

pytestmark = pytest.mark.usefixtures("one_size_programs")
SMALL = ["--calibration-images", "32", "--validation-images", "64", "--quiet"]
TINY_NETWORK = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 16, 3, 2), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(144, 10))
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory, few_images):
    home = tmp_path_factory.mktemp("home")
    shutil.copytree(few_images, home / "data")
    shutil.copy(ARCHITECTURES["resnet"].weights, home / "weights.safetensors")
    assert amc("search", *sources(home), "--budget", 0.15, "--agent", "uniform", "--out", home / "run") == 0
    return home


def sources(home):
    return ["--model", "resnet", "--weights", home / "weights.safetensors", "--data", home / "data", *SMALL]


@pytest.mark.parametrize("flags", [[], ["--gradual"]])
def test_finetune_writes_a_complete_run_folder(flags, home, tmp_path, capsys):
    assert amc("finetune", home / "run", "--epochs", 3, "--batch-size", 16, "--out", tmp_path, *flags) == 0
    record, printed = best(tmp_path), capsys.readouterr()
    assert "Epoch 3 of 3" in printed.err and "test accuracy" in printed.out
    assert record["finetune"]["best_epoch"] and record["after"]["macs"] == best(home / "run")["after"]["macs"]
    with np.load(home / "data/test.npz") as test:
        scores = torch.export.load(tmp_path / "model.pt2").module()(
            (torch.tensor(test["x"])[:, None] / 255 - 0.286) / 0.353
        )
        assert (scores.argmax(1).numpy() == test["y"]).mean() == record["after"]["test_accuracy"]
    assert all(len(group["kept"]) == group["width"] for group in record["groups"])
    assert "Fine-tuned for 3 epochs" in (tmp_path / "report.html").read_text()
    if not flags:
        (tmp_path / "model.pt2").write_bytes(b"cut")
    assert amc("finetune", "--resume", tmp_path) == 0 and amc("export", tmp_path) == 0
    assert torch.export.load(tmp_path / "model.pt2") and best(tmp_path) == record
    assert amc("search", "--resume", tmp_path) == 2 and not (tmp_path / "training.safetensors").exists()


def test_a_nan_loss_exits_with_status_2_and_keeps_the_last_good_weights(home, tmp_path, capsys):
    assert amc("finetune", home / "run", "--learning-rate", 1e30, "--out", tmp_path, "--quiet") == 2
    error = capsys.readouterr().err
    assert "keeps the starting weights" in error and error.count("\n") == 1
    torch.testing.assert_close(*(load_file(run / "pruned.safetensors") for run in (tmp_path, home / "run")))


@pytest.mark.parametrize("name", ["finetune", "search"])
def test_moved_or_changed_files_are_named(name, home, tmp_path, capsys):
    run, config = shutil.copytree(home / "run", tmp_path / "run"), json.loads((home / "run/config.json").read_text())
    weights = load_file(home / "weights.safetensors")
    save_file(weights | {"linear.bias": weights["linear.bias"] + 1}, tmp_path / "other.safetensors")
    line = ["finetune", run, "--epochs", 1, "--quiet"] if name == "finetune" else ["search", "--resume", run]
    for key, value, message in (
        ("weights", tmp_path / "gone.pt", "give its new location with --weights"),
        ("weights", tmp_path / "other.safetensors", "are not those"),
        ("data", tmp_path / "gone", "give its new location with --data"),
        ("data", EMBEDDED_DATA, "--data"),
    ):
        (run / "config.json").write_text(json.dumps(config | {key: str(value)}))
        assert amc(*line) == 2
        error = capsys.readouterr().err
        assert message in error and error.count("\n") == 1 and not (tmp_path / "run-tuned").exists()
    assert amc(*line, "--data", home / "data") == 0


def test_finetune_checks_every_split_first_and_needs_no_timer(home, tmp_path, capsys):
    run, data = shutil.copytree(home / "run", tmp_path / "run"), shutil.copytree(home / "data", tmp_path / "data")
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"timer": "gone.py:ms"}))
    x = np.load(data / "test.npz")["x"]
    for name, arrays, message in (("test", {}, "no class labels"), ("train", {"y": np.arange(len(x)) % 100}, "to 99")):
        np.savez(data / f"{name}.npz", x=x, **arrays)
        assert amc("finetune", run, "--data", data) == 2
        assert message in capsys.readouterr().err and not (tmp_path / "run-tuned").exists()


@pytest.mark.filterwarnings("ignore:Validating sparse tensor")
def test_sparse_weights_export_and_apply(home, tmp_path, capsys):
    run, flags = tmp_path / "run", ["--granularity", "4x4", "--pooling", "max", "--agent", "uniform"]
    assert amc("search", *sources(home), *flags, "--budget", "params=0.3", "--out", run) == 0
    assert "weights on disk" in capsys.readouterr().out
    assert (run / "pruned.safetensors").stat().st_size < 0.4 * (home / "weights.safetensors").stat().st_size
    state = load_pruned(ARCHITECTURES["resnet"].build(1, 10), run).state_dict()
    for kind, layout in (("csr", torch.sparse_csr), ("bsr", torch.sparse_bsr)):
        assert amc("export", run, "--format", kind) == 0
        weight = torch.load(run / f"model.{kind}.pt")["state_dict"]["layer2.1.conv1.weight"]
        assert weight.layout == layout and torch.equal(weight.to_dense(), state["layer2.1.conv1.weight"].flatten(1))
    assert amc("export", run, "--out", tmp_path / "list.csv") == 0
    assert amc("apply", "--actions", tmp_path / "list.csv", "--out", tmp_path / "again", "--quiet") == 0
    torch.testing.assert_close(*(load_file(some / "pruned.safetensors") for some in (run, tmp_path / "again")))
    assert amc("export", home / "run", "--format", "csr") == 2


# Each search is forked from one process that has made the slow imports.
KILLED_SEARCHES = """
import itertools, os, signal, sys
import torch._dynamo, experiments.jobs.search
from experiments.search import main

for fatal in sys.argv[1].split(","):
    if not os.fork():
        writes = itertools.count(1)
        os.fsync = lambda descriptor: next(writes) == int(fatal) and os.kill(os.getpid(), signal.SIGKILL)
        sys.exit(main(sys.argv[2:]))
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL
"""


def reward_curve(run):
    curves = EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload()
    return [(event.step, event.value) for event in curves.Scalars("reward/episode")]


def test_a_search_killed_three_times_resumes_to_the_same_result(home, tmp_path):
    (tmp_path / "net.py").write_text(TINY_NETWORK)
    line = ["--model", f"{tmp_path}/net.py:build", "--data", str(home / "data"), *SMALL]
    line += ["--reward", "divergence", "--allow-chance", "--episodes", "16", "--distill-samples", "64"]
    assert amc("search", *line, "--out", tmp_path / "whole") == 0
    # Kill it after the 4th episode, after 7 more, and between writing pruned.safetensors and model.pt2.
    command = [sys.executable, "-c", KILLED_SEARCHES, "5,8,10", *line, "--resume", tmp_path / "killed"]
    subprocess.run(command, cwd=ROOT, check=True)
    assert (tmp_path / "killed/pruned.safetensors").exists() and not (tmp_path / "killed/best.json").exists()
    assert amc("search", "--resume", tmp_path / "killed", "--quiet") == 0
    for name in ("episodes.jsonl", "pruned.safetensors", "agent.safetensors"):
        assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert reward_curve(tmp_path / "killed") == reward_curve(tmp_path / "whole")
