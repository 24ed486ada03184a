import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from experiments.cli.source import Source, load, load_source_network
from models.loading.zoo import EMBEDDED_DATA
from tests.experiments.test_commands import ROOT, amc, best

BRIEF = ["--episodes", 3, "--finalists", 1, "--quiet"]
LAYERS = """
from torch import nn
def stack(classes):
    body = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, classes))
"""
NETWORK = """
import torch
from models import stack
def build(num_classes=2):
    torch.manual_seed(0)
    return stack(num_classes)
def width(model):
    return model[0].out_channels
def nothing():
    return None
def crash(model=None):
    return 1 / 0
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's project folder, whose `models.py` and `agents.py` clash with our package names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("models.py").write_text(LAYERS)
    Path("agents.py").write_text("raise SystemExit('the wrong agents')")
    Path("net.py").write_text(NETWORK)
    Path("broken.py").write_text("\nimport no_such_library")
    generator = np.random.default_rng(0)
    for number in range(40):
        folder = Path("images", "ab"[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(256, size=(12, 10, 3), dtype=np.uint8)).save(folder / f"{number}.png")
    return tmp_path


def test_the_users_file_finds_the_users_models_module(project):
    command = [sys.executable, "-m", "experiments.search", "--model", "net.py:build", "--metric", "net.py:width"]
    command += ["--data", "images", "--out", "run", *map(str, BRIEF)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0 and "your metric" in done.stdout and "3 x 12 x 10" in done.stdout, done.stderr
    result = best(project / "run")
    assert (result["before"]["validation_accuracy"], result["after"]["validation_accuracy"]) == (
        16,
        result["groups"][0]["width"],
    )


def test_an_action_list_runs_user_code_only_with_an_explicit_model_flag(project, capsys):
    assert (
        amc("search", "--model", "net:build", "--data", "images/a", "--reward", "divergence", "--out", "run", *BRIEF)
        == 0
    )
    assert amc("export", "run", "--out", "top.csv") == 0
    assert amc("apply", "--actions", "top.csv") == 2 and "--model net:build" in capsys.readouterr().err
    assert amc("apply", "--actions", "top.csv", "--model", "net:build", "--out", "again") == 0
    assert best(project / "again")["groups"] == best(project / "run")["groups"]


def test_a_package_called_models_with_relative_imports(project):
    Path("models.py").unlink()
    Path("models").mkdir()
    Path("models/layers.py").write_text(LAYERS)
    Path("models/small.py").write_text("from .layers import stack\ndef build():\n    return stack(3)")
    assert load_source_network(Source("models.small:build")).model[-1].out_features == 3
    Path("models/__init__.py").touch()
    assert load_source_network(Source("models/small.py:build")).model[-1].out_features == 3
    assert Path(sys.modules["models"].__file__).is_relative_to(ROOT)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--model broken.py:build", "broken.py:2: ModuleNotFoundError: No module named 'no_such_library'"),
        ("--model absent.py:build", "does not exist"),
        ("--model net.py:biuld", "it defines build, width"),
        ("--model net.py:nothing", "returned a NoneType"),
        ("--model net.py:crash", "net.py:12: ZeroDivisionError"),
        ("--model net.py:build --metric net.py:crash", "net.py:12: ZeroDivisionError"),
        ("--model net.py:build --input-size 2", "fails on its input"),
        ("--model net.py:build --num-classes 1", "accuracy needs class scores"),
        ("--model net.py:build --data images/a --reward accuracy", "--reward divergence"),
        ("--model net.py:build --data cifar10:images", "download=True"),
        ("--model torchvision:resnet19", "did you mean torchvision:resnet1"),
        ("--model timm:resnett18", "did you mean timm:resnet18"),
    ],
)
def test_bad_input(line, message, project, capsys):
    assert amc("search", "--data", "images", *line.split()) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1 and not Path("runs").exists()


@pytest.mark.parametrize("name", ["squeezenet1_1", "shufflenet_v2_x0_5"])
def test_a_fine_tuned_torchvision_model_needs_no_wrapper(name, tmp_path):
    model = torchvision.models.get_model(name, num_classes=5).eval()
    torch.save({"model": model.state_dict()}, tmp_path / "tuned.pt")
    x = np.random.default_rng(0).integers(256, size=(4, 48, 48, 3), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", x=x, y=np.arange(4))
    loaded = load(Source(f"torchvision:{name}", tmp_path / "tuned.pt", str(tmp_path / "data.npz")))
    expected = torchvision.transforms.functional.normalize(
        torch.tensor(x[0]).permute(2, 0, 1) / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    )
    torch.testing.assert_close(loaded.model(loaded.train[0][0][None]), model(expected[None]))


def test_a_timm_model_brings_its_preprocessing_and_is_inspected_without_data(tmp_path, capsys):
    import timm

    torch.save(timm.create_model("test_vit", num_classes=5).state_dict(), tmp_path / "tuned.pt")
    network = load_source_network(Source("timm:test_vit", tmp_path / "tuned.pt"))
    assert (network.model.num_classes, network.preprocessing.mean, network.preprocessing.size) == (
        5,
        (0.5,) * 3,
        (160, 160),
    )
    assert amc("inspect", "--model", "timm:test_vit", "--weights", tmp_path / "tuned.pt") == 0
    assert "blocks.0.mlp.fc1" in capsys.readouterr().out.partition("\nlocked")[0]


def test_fashion_mnist_in_torchvisions_layout(tmp_path):
    sample, raw = np.load(EMBEDDED_DATA / "val.npz"), tmp_path / "FashionMNIST/raw"
    raw.mkdir(parents=True)
    for part, some in (("train", slice(300)), ("t10k", slice(300, 500))):
        x, y = sample["x"][some], sample["y"][some].astype(np.uint8)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, *x.shape) + x.tobytes())
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, len(y)) + y.tobytes())
    assert (
        amc("search", "--model", "vgg", "--data", f"fashion-mnist:{tmp_path}", "--out", tmp_path / "run", *BRIEF) == 0
    )
    assert best(tmp_path / "run")["before"]["test_accuracy"] > 0.85
    assert json.loads((tmp_path / "run/config.json").read_text())["data"] == f"fashion-mnist:{tmp_path}"


@pytest.mark.parametrize(
    ("first", "x"),
    [
        ("Conv1d(3, 16, 20)", np.random.default_rng(0).normal(size=(60, 3, 20))),
        ("Linear(8, 16)", np.random.default_rng(0).normal(size=(60, 8)) + 150),
        ("Embedding(1000, 16)", np.arange(900, 960)[:, None]),
    ],
)
def test_samples_that_are_not_images_keep_their_shape_and_values(first, x, project):
    layers = f"{first}, Flatten(), Linear(16, 16), Tanh(), Linear(16, 3)"
    Path("signal_net.py").write_text(f"from torch.nn import *\ndef build():\n    return Sequential({layers})")
    np.savez("x.npz", x=x)
    assert np.allclose(load(Source("signal_net.py:build", data="x.npz")).train[7], x[7])
    flags = ["--data", "x.npz", "--reward", "divergence", "--out", "run", *BRIEF]
    assert amc("search", "--model", "signal_net.py:build", *flags) == 0
    assert best(project / "run")["input"]["shape"] == list(x.shape[1:])


def test_data_that_would_be_misread_is_refused(project, capsys):
    np.savez("unscaled.npz", x=np.random.default_rng(0).uniform(0, 255, (9, 3, 8, 8)))
    Path("splits").mkdir()
    Path("images").rename("splits/val")
    for data, message in (("unscaled.npz", "floats in [0, 1]"), ("splits", "no train/")):
        assert amc("search", "--model", "net.py:build", "--data", data, "--reward", "divergence") == 2
        assert message in capsys.readouterr().err


def test_large_photographs_are_resized_to_the_published_size(tmp_path):
    torch.save(torchvision.models.squeezenet1_1(num_classes=2).state_dict(), tmp_path / "tuned.pt")
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (800, 600)).save(tmp_path / "photos/1.jpg")
    loaded = load(Source("torchvision:squeezenet1_1", tmp_path / "tuned.pt", str(tmp_path / "photos")))
    assert loaded.train[0].shape == (3, 224, 224)
