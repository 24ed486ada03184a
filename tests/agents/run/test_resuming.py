import copy
import errno
import itertools
import json
import os
import shutil
import signal
from dataclasses import replace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from agents import search, searching
from agents.run.tensorboard_logger import TensorBoardLogger
from amc_env import InputError
from amc_env.base.folders import locked
from amc_env.evaluation.scorer import Scorer
from amc_env.problem.defaults import Defaults
from tests.networks import blobs

pytestmark = pytest.mark.usefixtures("one_size_programs")
FAST = {"calibration_images": 64, "validation_images": 96, "quiet": True}


def contents(run):
    events = EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload().Scalars("reward/episode")
    return [event.step for event in events], *((run / n).read_bytes() for n in ("episodes.jsonl", "pruned.safetensors"))


@pytest.fixture(scope="module")
def finished(trained, data, tmp_path_factory):
    return search(trained, data, episodes=10, out=tmp_path_factory.mktemp("finished"), **FAST).out


@pytest.mark.parametrize("agent", ["ddpg", "sac", "evolution", "random"])
def test_ctrl_c_and_a_partial_line_lose_nothing_and_rescore_nothing(agent, trained, data, tmp_path, monkeypatch):
    scored, score, record = [], Scorer.__call__, TensorBoardLogger.record
    monkeypatch.setattr(Scorer, "__call__", lambda s, network: scored.append(s.samples) or score(s, network))
    options = {"agent": agent, "episodes": 16, "episode_images": 41, **FAST}
    options |= {} if agent == "ddpg" else {"recovery": "refit", "finalists": 1}

    def episodes_scored():
        return sum(len(each) == 41 and each.samples.args[0].storage_offset() == 0 for each in scored)

    search(trained, data, out=tmp_path / "finished", **options)
    once = episodes_scored()

    def record_and_interrupt(logger, episode, metrics):
        record(logger, episode, metrics)
        if episode.episode == 10:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(TensorBoardLogger, "record", record_and_interrupt)
        search(trained, data, out=tmp_path / "run", **options)
    with (tmp_path / "run/episodes.jsonl").open("a") as log:
        log.write('{"format": 1, "episo')
    search(trained, data, resume=tmp_path / "run", quiet=True)
    assert contents(tmp_path / "run") == contents(tmp_path / "finished") and episodes_scored() == 2 * once > 0
    assert contents(tmp_path / "run")[0] == list(range(16))


@pytest.mark.parametrize("writes", [0, 4, 12, 15])
def test_a_run_resumes_after_a_full_disk_at_any_write(writes, finished, trained, data, tmp_path, monkeypatch):
    left, fsync = iter(range(writes)), os.fsync

    def fsync_until_full(descriptor):
        if next(left, None) is None:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - 5)
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", fsync_until_full)
        search(trained, data, episodes=10, out=tmp_path, **FAST)
    assert not (tmp_path / "best.json").exists()
    search(trained, data, episodes=10, resume=tmp_path, **FAST)
    assert contents(tmp_path) == contents(finished)


def test_a_finished_run_stays_as_it_is_or_is_extended(finished, trained, data, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    first = json.loads((run / "best.json").read_text())
    assert search(trained, data, resume=run, quiet=True).after == first["after"] and contents(run) == contents(finished)
    search(trained, data, episodes=14, resume=run, quiet=True)
    assert contents(run)[0] == list(range(14)) and contents(run)[1].startswith(contents(finished)[1])
    assert json.loads((run / "best.json").read_text())["finalists"][0]["merit"] >= first["finalists"][0]["merit"]


def test_a_run_keeps_its_episode_samples_when_the_default_changes(finished, trained, data, tmp_path, monkeypatch):
    runs = [shutil.copytree(finished, tmp_path / name) for name in ("before", "after")]
    search(trained, data, episodes=12, resume=runs[0], quiet=True)
    defaults = Defaults.of
    monkeypatch.setattr(Defaults, "of", lambda *given: replace(defaults(*given), episode_samples=7))
    search(trained, data, episodes=12, resume=runs[1], quiet=True)
    assert contents(runs[1]) == contents(runs[0])


def test_ctrl_c_in_an_extension_keeps_the_earlier_winner(finished, trained, data, tmp_path, monkeypatch):
    run = shutil.copytree(finished, tmp_path / "run")
    first = json.loads((finished / "best.json").read_text())["finalists"]
    monkeypatch.setattr(searching, "choose_candidates", lambda problem, episodes, *_, **__: [episodes[-1].widths])
    monkeypatch.setattr(
        TensorBoardLogger, "record", lambda _, episode, __: episode.episode == 10 and signal.raise_signal(signal.SIGINT)
    )
    search(trained, data, episodes=30, resume=run, quiet=True)
    now = json.loads((run / "best.json").read_text())
    assert now["interrupted"] and first[0] in now["finalists"]


def test_a_changed_metric_is_refused_and_a_random_one_is_not(trained, data, tmp_path):
    def random_metric(model):
        return float(model(data[0][torch.randperm(400)[:4]]).detach().max())

    options = {"agent": "uniform", **FAST}
    first = search(trained, data, evaluate=random_metric, out=tmp_path, **options)
    torch.manual_seed(1)
    assert (
        search(trained, data, evaluate=random_metric, **options).before["validation_accuracy"]
        == first.before["validation_accuracy"]
    )
    with pytest.raises(InputError, match="the metric scores the original differently"):
        search(trained, data, evaluate=lambda model: 100, resume=tmp_path)
    noise = itertools.count()
    assert search(trained, data, evaluate=lambda model: next(noise), resume=tmp_path).after == first.after


def test_resuming_with_changed_inputs_names_the_change_and_leaves_the_run_untouched(finished, trained, data):
    other, before = copy.deepcopy(trained), {file: file.read_bytes() for file in finished.glob("*.*")}
    with torch.no_grad():
        other[1].conv1.weight[0, 0, 0, 0] += 1e-3
    rewired = copy.deepcopy(trained)
    rewired[0][2] = torch.nn.Tanh()
    for arguments, keywords, message in (
        ((other, data), {}, "weights are not those"),
        ((rewired, data), {}, "code gives different outputs"),
        ((trained, blobs(400, seed=3)), {}, "the data"),
        ((trained, data, 0.4), {}, r"began with budget \['macs=0.5'\]"),
        ((trained, data), {"agent": "sac"}, "began with agent ddpg, not sac"),
        ((trained, data), {"episodes": 5}, "10 episodes already"),
        ((trained, data), {"evaluate": lambda model: 1}, "without a metric"),
    ):
        with pytest.raises(InputError, match=message):
            search(*arguments, resume=finished, **keywords)
    with locked(finished), pytest.raises(InputError, match="another process is writing"):
        search(trained, data, resume=finished)
    assert {file: file.read_bytes() for file in before} == before
