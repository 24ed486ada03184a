"""The built wheel, installed in a fresh virtual environment that takes only its dependencies from the current one."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from functools import partial
from pathlib import Path

import pytest

from experiments.__main__ import COMMANDS
from models.loading.zoo import ARCHITECTURES
from models.names import NETWORKS
from tests.experiments.test_commands import run_recording_imports

ROOT = Path(__file__).parents[1]
SEARCH = [
    "--model",
    "resnet",
    "--calibration-images",
    "32",
    "--validation-images",
    "64",
    "--episodes",
    "2",
    "--distill-samples",
    "64",
]
SEARCH += ["--finalists", "1", "--latency-batch", "2"]


def test_the_wheel_runs_beside_the_users_own_models_and_agents(few_images, tmp_path):
    clutter = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__", "tests")
    source, work = shutil.copytree(ROOT, tmp_path / "source", ignore=clutter), tmp_path / "work"
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"amc_env/py.typed", "agents/py.typed"} <= set(names) and any(n.endswith("licenses/LICENSE") for n in names)

    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    subprocess.run([*pip, "--python", python, "install", "--no-deps", "--no-index", wheel], check=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)
    work.mkdir()
    for name in ("models", "agents"):
        (work / f"{name}.py").write_text("raise SystemExit('this one is the user\\'s')")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run = partial(subprocess.check_output, cwd=work, env=environment, text=True)
    run([python, "-m", "experiments.search", "--data", few_images, *SEARCH, "--quiet"])
    assert (work / "runs/resnet-1/report.html").exists()
    assert "layer1.0.conv1" in run([python.with_name("amc"), "inspect", "--model", "resnet"])
    assert {f"models/embedded/fashion-mnist/{split}.npz" for split in ("train", "val", "test")} <= set(names)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_does_not_import_pytorch(name):
    imported = run_recording_imports("-m", f"experiments.{name}", "--help").imported
    assert "argparse" in imported and not {"torch", "scipy", "matplotlib", "ray"} & imported


def test_the_help_names_every_network():
    assert list(NETWORKS) == list(ARCHITECTURES)
