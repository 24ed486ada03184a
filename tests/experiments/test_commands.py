import csv
import errno
import importlib
import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from experiments.__main__ import COMMANDS
from experiments.cli.command import run_command
from models.loading.checkpoints import read_checkpoint
from models.loading.zoo import ARCHITECTURES, EMBEDDED_DATA

ROOT = Path(__file__).parents[2]
SMALL = ["--calibration-images", "200", "--validation-images", "200"]
SEARCH = ["-m", "experiments.search", "--model", "resnet", *SMALL, "--distill-samples", "256"]
IMPORT_LINE = re.compile(r"import time:.*\| +(\w+).*\n")
PLAIN_PYTORCH = """
import sys, numpy, torch
from torch.utils.flop_counter import FlopCounterMode
model, test = torch.export.load(sys.argv[1]).module(), numpy.load(sys.argv[2])
x = (torch.tensor(test["x"])[:, None] / 255 - 0.286) / 0.353
with FlopCounterMode(display=False) as counter:
    model(x[:1])
with torch.no_grad():
    predictions = torch.cat([model(batch).argmax(1) for batch in x.split(125)])
assert "amc_env" not in sys.modules and "models" not in sys.modules
print(counter.get_total_flops() // 2, (predictions.numpy() == test["y"]).mean())
"""


def amc(name, *arguments):
    return run_command(importlib.import_module(f"experiments.{name}").main, [str(a) for a in arguments])


def best(run):
    return json.loads((run / "best.json").read_text())


def run_recording_imports(*arguments):
    """Run Python under `-X importtime`. The result's `imported` has the packages loaded; `stderr` omits that log."""
    done = subprocess.run([sys.executable, "-X", "importtime", *arguments], cwd=ROOT, capture_output=True, text=True)
    done.imported = set(IMPORT_LINE.findall(done.stderr))
    done.stderr = IMPORT_LINE.sub("", done.stderr)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def searched(tmp_path_factory, few_images):
    run = tmp_path_factory.mktemp("runs") / "a run"
    flags = ["--episodes", "10", "--finalists", "2", "--seed", "5", "--criterion", "l1", "--out", run]
    return run, run_recording_imports(*SEARCH, "--data", few_images, *flags)


def test_search_prints_its_metrics_and_plain_pytorch_confirms_them(searched, few_images, tmp_path):
    run, done = searched
    for text in ("mean 0.286, std 0.353", "MACs", "parameters", "test accuracy", "latency", "layer2.1.conv1", "export"):
        assert text in done.stdout
    assert "best objective" in done.stderr and "left" in done.stderr and "Warning" not in done.stderr
    script = [sys.executable, "-c", PLAIN_PYTORCH, run / "model.pt2", few_images / "test.npz"]
    macs, accuracy = subprocess.check_output(script, cwd=tmp_path, text=True).split()
    before, after = best(run)["before"], best(run)["after"]
    assert int(macs) == after["macs"] and 0.48 <= after["macs"] / before["macs"] <= 0.5
    assert float(accuracy) == pytest.approx(after["test_accuracy"], abs=0.001)
    assert after["test_accuracy"] > before["test_accuracy"] - 0.05
    config = json.loads((run / "config.json").read_text())
    assert (config["format"], config["seed"], config["versions"]["numpy"]) == (1, 5, np.__version__)


def test_without_workers_ray_is_never_imported(searched):
    imported = searched[1].imported
    assert "torch" in imported and "ray" not in imported


def test_tensorboard_has_each_episode(searched):
    run, _ = searched
    lines = [json.loads(line) for line in (run / "episodes.jsonl").read_text().splitlines()]
    bests = [max(lines[: count + 1], key=lambda line: line["objective"]) for count in range(len(lines))]
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    for key in ("reward", "objective"):
        for tag, rows in (("episode", lines), ("best", bests)):
            assert [event.value for event in events.Scalars(f"{key}/{tag}")] == pytest.approx([r[key] for r in rows])
    assert {"train/critic_loss", "train/exploration_noise", "wall/hits", "size/cost_macs"} <= set(
        events.Tags()["scalars"]
    )
    assert "ratios/best" in events.Tags()["images"]


@pytest.mark.parametrize("kind", ["json", "csv"])
def test_export_then_apply_gives_the_same_network(searched, kind, tmp_path):
    run, file = searched[0], tmp_path / f"top.{kind}"
    assert amc("export", run, "--format", kind, "--top", 3, "--out", file) == 0
    assert amc("apply", "--actions", file, "--out", tmp_path / "again") == 0
    weights = [load_file(folder / "pruned.safetensors") for folder in (run, tmp_path / "again")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert best(tmp_path / "again")["groups"] == best(run)["groups"]


def test_exported_lists_are_distinct_and_named_and_the_result_comes_first(searched, capsys):
    run, _ = searched
    amc("export", run, "--format", "csv", "--top", 4)
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    lists = [tuple(float(row["preserve_ratio"]) for row in rows if row["rank"] == rank) for rank in "1234"]
    assert len(set(lists)) == 4 and list(lists[0]) == best(run)["action_list"]
    assert [row["group"] for row in rows] == [group["name"] for group in best(run)["groups"]] * 4


def test_an_unfinished_run_can_be_exported(searched, tmp_path, capsys):
    for name in ("config.json", "episodes.jsonl"):
        (tmp_path / name).write_text((searched[0] / name).read_text()[: -20 if name.endswith("l") else None])
    assert amc("export", tmp_path, "--top", 99) == 0
    objectives = [entry["objective"] for entry in json.loads(capsys.readouterr().out)["action_lists"]]
    assert 1 < len(objectives) <= 9 and objectives == sorted(objectives, reverse=True)


def test_ctrl_c_saves_the_best_network_so_far(few_images, tmp_path):
    log = tmp_path / "episodes.jsonl"
    flags = ["--data", few_images, "--episodes", "50000", "--episode-images", "50", "--out", tmp_path]
    command = [sys.executable, *SEARCH, *flags]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            deadline = time.monotonic() + 200
            while process.poll() is None and time.monotonic() < deadline:
                if log.exists() and log.read_text().count("\n") >= 3:
                    break
                time.sleep(0.1)
            process.send_signal(signal.SIGINT)
            out, err = process.communicate(timeout=200)
        finally:
            process.kill()
    assert process.returncode == 0 and "Traceback" not in err and "test accuracy" in out
    episodes = [json.loads(line) for line in log.read_text().splitlines()]
    objectives = [episode["accuracy"] - 2500 / 50 * episode["divergence"] for episode in episodes]
    assert best(tmp_path)["interrupted"] and objectives[best(tmp_path)["episode"]] == max(objectives)
    assert (tmp_path / "model.pt2").exists()


def test_train_learns_and_stores_its_preprocessing_with_the_weights(few_images, tmp_path, capsys):
    out, data = tmp_path / "net.safetensors", shutil.copytree(few_images, tmp_path / "data")
    shutil.copy(EMBEDDED_DATA / "train.npz", data)
    flags = ["--epochs", 2, "--batch-size", 32, "--learning-rate", 0.03, "--mean", 0.5, "--std", 0.25]
    assert amc("train", "--model", "vgg", "--data", data, "--out", out, *flags) == 0
    assert float(capsys.readouterr().out.split("test accuracy ")[1].split("%")[0]) > 65
    assert str(read_checkpoint(out).preprocessing) == "mean 0.5, std 0.25"
    sources = ["--model", "vgg", "--weights", out, "--data", few_images, *SMALL]
    assert amc("search", *sources, "--agent", "uniform", "--out", tmp_path / "run") == 0
    assert "mean 0.5, std 0.25" in capsys.readouterr().out


def test_inspect(capsys):
    assert amc("inspect", "--model", "mobilenet") == 0
    out = capsys.readouterr().out
    assert "blocks.5.pointwise" in out and "output of the network" in out
    assert "Smallest reachable budget: macs=0.0" in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("search", "--model is required"),
        ("search --model resnte", "did you mean 'resnet'"),
        ("search --model resnet56", "give --weights"),
        ("search --model resnet --budget 0.001", "smallest reachable is macs=0.0"),
        ("search --model resnet --budget 50", "more than the whole network"),
        ("search --model resnet --agent dpg", "did you mean 'ddpg'"),
        ("search --model resnet --episodes many", "invalid int"),
        ("search --model resnet --seed -1", "whole number"),
        ("search --model resnet --exclude nothing", "matches no group"),
        ("search --model resnet --weights {vgg}", "conv1.weight is missing"),
        ("search --model resnet --num-classes 5", "linear.weight is (10, 64), not (5, 64)"),
        ("search --model resnet --data nowhere", "does not exist"),
        ("search --model resnet --data colour.npz", "3 channel(s) and the network takes 1"),
        ("search --model resnet --std 0", "above 0"),
        ("search --model resnet --mean 0 0 0", "one for each channel"),
        ("search --model resnet --mean 50", "near chance"),
        ("search --model resnet --out used", "never overwritten"),
        ("search --model resnet --out used/notes.txt", "never overwritten"),
        ("search --model resnet --out used/notes.txt/run", "Not a directory"),
        ("export used", "not a run folder"),
        ("export used --format onxx", "unknown format"),
        ("apply --actions used/notes.txt --model resnet", "1 ratios but the network has 7 groups"),
        ("apply --actions used/notes.txt", "--model is required"),
        ("apply --actions nowhere --model resnet", "not a file"),
        ("train --model vgg --data colour.npz --out used/notes.txt", ".safetensors"),
        ("benchmark --only resnet56", "needs its data"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(line, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("used").mkdir()
    Path("used/notes.txt").write_text("0.5")
    np.savez("colour.npz", x=np.zeros((4, 28, 28, 3), np.uint8), y=np.arange(4))
    before = set(tmp_path.rglob("*"))
    assert amc(*(word.format(vgg=ARCHITECTURES["vgg"].weights) for word in line.split())) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert set(tmp_path.rglob("*")) == before and Path("used/notes.txt").read_text() == "0.5"


@pytest.mark.parametrize("name", COMMANDS)
def test_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        amc(name, "--help")
    assert f"usage: amc {name}" in capsys.readouterr().out


def test_a_full_disk_error_says_how_to_resume(capsys):
    def writing(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert run_command(writing) == 2
    assert "free some space" in (error := capsys.readouterr().err) and "--resume" in error
