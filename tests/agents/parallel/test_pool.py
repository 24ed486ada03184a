import json
import os
import shutil
import threading
from pathlib import Path

import pytest

from agents import search
from agents.parallel.ray_session import LOOPBACK, connected, private_ray
from amc_env import InputError
from experiments.cli.command import run_command
from experiments.search import main

pytestmark = pytest.mark.usefixtures("one_size_programs")
FAST = {"calibration_images": 64, "validation_images": 96, "episodes": 8, "quiet": True}
USER_CODE = """
import os, time
from pathlib import Path
from torch import nn
from models import Stem

def build():
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
    return nn.Sequential(Stem(), *(m for _ in range(4) for m in (nn.Conv2d(16, 16, 3), nn.ReLU())), *head)

def metric(model):
    assert type(model[0]).__name__ == "Stem"
    if os.getpid() != DRIVER:
        import ray
        with open(NOTES, "a") as notes:
            notes.write(ray.get_runtime_context().get_node_id() + "\\n")
        # The first call is the prior's, which runs alone. A later one waits until the other node has an episode too.
        for _ in range(600 * (len(Path(NOTES).read_text().split()) > 2)):
            time.sleep(0.1 * (len(set(Path(NOTES).read_text().split())) < 2))
        if len(Path(NOTES).read_text().split()) >= 5 and not Path(NOTES + ".died").exists():
            Path(NOTES + ".died").touch()
            os._exit(1)
    return model[1].out_channels / 16
"""
USER_MODELS = """
from torch import nn

class Stem(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(1, 16, 3, 2), nn.ReLU())
"""


def test_a_parallel_run_resumed_mid_round_equals_the_uninterrupted_one(trained, data, tmp_path):
    whole = search(trained, data, workers=2, out=tmp_path / "whole", **FAST).out
    run = shutil.copytree(whole, tmp_path / "run")
    lines = (whole / "episodes.jsonl").read_text().splitlines(keepends=True)
    (run / "episodes.jsonl").write_text("".join(lines[:3]))
    (run / "best.json").unlink()
    search(trained, data, resume=run, quiet=True)
    assert all((run / n).read_bytes() == (whole / n).read_bytes() for n in ("episodes.jsonl", "pruned.safetensors"))
    alone = search(trained, data, out=tmp_path / "alone", **FAST | {"episodes": 1}).out
    prior = json.loads((alone / "episodes.jsonl").read_text())
    assert json.loads(lines[0])["divergence"] == pytest.approx(prior["divergence"], rel=1e-3)
    assert len({tuple(json.loads(line)["widths"]) for line in lines}) > 5


def test_a_two_node_cluster_runs_the_users_code_and_survives_a_dead_worker(trained, data, tmp_path, monkeypatch):
    from ray.cluster_utils import Cluster

    from models.loading.zoo import EMBEDDED_DATA

    notes, code = tmp_path / "nodes.txt", tmp_path / "code"
    code.mkdir()
    (code / "far.py").write_text(f"DRIVER, NOTES = {os.getpid()}, {str(notes)!r}\n{USER_CODE}")
    (code / "models.py").write_text(USER_MODELS)
    with private_ray():
        node = {"num_cpus": 1, "object_store_memory": 2**27, "node_ip_address": LOOPBACK}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            cluster.add_node(**node)
            flags = ["--model", f"{code}/far.py:build", "--metric", f"{code}/far.py:metric", "--agent", "random"]
            flags += ["--data", str(EMBEDDED_DATA), "--calibration-images", "64", "--validation-images", "64"]
            flags += ["--workers", "2", "--ray-address", cluster.address, "--episodes", "12", "--quiet"]
            assert run_command(main, [*flags, "--out", str(tmp_path / "run")]) == 0
            lock = threading.Lock()
            with pytest.raises(InputError, match="cannot be sent"):
                search(trained, data, evaluate=lambda model: lock.locked() + 1, workers=1, ray_address=cluster.address)
            driver, options = os.getpid(), {"workers": 1, "ray_address": cluster.address, "agent": "uniform", **FAST}
            with pytest.raises(InputError, match="keep dying"):
                search(trained, data, evaluate=lambda model: os.getpid() == driver or os._exit(1), **options)
        finally:
            cluster.shutdown()
    episodes = [json.loads(line) for line in (tmp_path / "run/episodes.jsonl").read_text().splitlines()]
    assert len(episodes) == 12 and all(line["reward"] == line["widths"][1] / 16 for line in episodes)
    nodes = notes.read_text().split()
    assert Path(f"{notes}.died").exists() and len(set(nodes)) == 2
    # The dead worker's episode and both candidates are scored too, and a plan that is repeated on another worker.
    assert len({tuple(line["widths"]) for line in episodes}) + 3 <= len(nodes) <= len(episodes) + 4


def test_a_cluster_with_no_free_processor_is_reported(trained, data, monkeypatch):
    monkeypatch.setattr("agents.parallel.pool.TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr("agents.parallel.pool.connected", lambda address, workers: connected(None, 0))
    with pytest.raises(InputError, match="no Ray worker starts"):
        search(trained, data, workers=1, agent="uniform", **FAST)
