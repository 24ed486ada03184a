import copy
import itertools
import json
import random
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from agents import search
from amc_env import InputError, load_pruned
from tests.networks import blobs, counted_macs, counted_params, small_resnet

pytestmark = pytest.mark.usefixtures("one_size_programs")
FAST = {"quiet": True, "finalists": 2}


def log(run):
    return [json.loads(line) for line in (run / "episodes.jsonl").read_text().splitlines()]


def global_state():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate(), torch.get_num_threads()


@pytest.mark.parametrize("agent", ["ddpg", "sac", "evolution", "random"])
def test_the_same_seed_gives_the_same_log_whatever_the_global_generators_hold(agent, trained, data, tmp_path):
    logs, options = [], FAST | ({} if agent == "ddpg" else {"recovery": "refit", "finalists": 1})
    for number, seed in enumerate([3, 3, 4]):
        torch.manual_seed(number), np.random.seed(number)
        before = global_state()
        result = search(trained, data, agent=agent, episodes=8, seed=seed, out=tmp_path / str(number), **options)
        assert global_state() == before
        logs.append((result.out / "episodes.jsonl").read_bytes())
    assert logs[0] == logs[1] != logs[2] and logs[0].count(b"\n") == 8


@pytest.mark.parametrize("agent", ["uniform", "sensitivity", "ddpg"])
def test_the_result_matches_its_reported_metrics_and_reloads(agent, trained, data, tmp_path):
    before, (x, y) = copy.deepcopy(trained.state_dict()), blobs(300, seed=5)
    episodes = 10 if agent == "ddpg" else None
    result = search(
        trained, data, ["0.5", "params=0.4"], agent=agent, episodes=episodes, test=(x, y), out=tmp_path, **FAST
    )
    torch.testing.assert_close(trained.state_dict(), before, atol=0, rtol=0)
    assert type(result.model) is type(trained) and len(log(tmp_path)) == (episodes or 1)
    assert result.after["macs"] == counted_macs(result.model, x) <= 0.5 * counted_macs(trained, x)
    assert result.after["params"] == counted_params(result.model) <= 0.4 * counted_params(trained)
    outputs = result.model(x)
    assert result.after["test_accuracy"] == pytest.approx((outputs.argmax(1) == y).float().mean().item())
    assert result.after["test_accuracy"] > result.before["test_accuracy"] - 0.05
    assert torch.equal(load_pruned(small_resnet().eval(), tmp_path / "pruned.safetensors")(x), outputs)
    program = torch.export.load(tmp_path / "model.pt2")
    assert not program.example_inputs[0][0].any()
    for batch in (1, 2, 300):
        torch.testing.assert_close(program.module()(x[:batch]), outputs[:batch], atol=1e-4, rtol=1e-4)
    best = json.loads((tmp_path / "best.json").read_text())
    assert best["action_list"] == result.action_list == log(tmp_path)[best["episode"]]["action_list"]
    assert [len(group["kept"]) / group["original_width"] for group in best["groups"]] == result.action_list


def test_the_test_split_does_not_affect_the_search(trained, data):
    x, y = blobs(100, seed=5)
    first, second = (search(trained, data, episodes=6, test=(x, labels), **FAST) for labels in (y, y.roll(1)))
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), atol=0, rtol=0)
    assert first.after["test_accuracy"] > second.after["test_accuracy"]


def test_the_best_candidate_by_the_users_metric_is_returned(trained, data, tmp_path):
    result = search(
        trained, data, agent="random", episodes=12, evaluate=lambda m: m[1].conv1.out_channels, out=tmp_path, **FAST
    )
    widths = [line["widths"][1] for line in log(tmp_path)]
    assert result.model[1].conv1.out_channels == result.after["validation_accuracy"] == max(widths) > widths[0]
    assert json.loads((tmp_path / "best.json").read_text())["finalists"][1]["episode"] == 0  # the prior is refitted too


def test_ctrl_c_returns_the_best_so_far_and_restores_the_handler(trained, data, tmp_path):
    calls, handler = [], signal.getsignal(signal.SIGINT)

    def evaluate(model):
        calls.append(model[1].conv1.out_channels)
        if len(calls) == 4:
            signal.raise_signal(signal.SIGINT)
        return calls[-1]

    result = search(trained, data, episodes=500, evaluate=evaluate, out=tmp_path, **FAST)
    # The first call scores the original network.
    assert len(log(tmp_path)) < 10 and result.model[1].conv1.out_channels == max(calls[1:4])
    assert json.loads((tmp_path / "best.json").read_text())["interrupted"]
    assert signal.getsignal(signal.SIGINT) == handler


def test_nothing_is_written_without_out_or_after_bad_input(trained, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert search(trained, data, agent="uniform", **FAST).out is None
    x, y = data
    for bad in ({"budget": 0.0001}, {"agent": "dpg"}, {"episodes": 0}, {"test": (x, y[:3])}, {"test": (x[:, :2], y)}):
        with pytest.raises(InputError):
            search(trained, data, out="run", **bad)
    assert not list(tmp_path.iterdir())


def test_a_run_that_fails_before_its_first_episode_leaves_its_folder_empty(trained, data, tmp_path):
    with pytest.raises(ZeroDivisionError):
        search(trained, data, evaluate=lambda model: 1 / (model[1].conv1.out_channels // 16), out=tmp_path, **FAST)
    assert not list(tmp_path.iterdir())


def test_a_saved_agent_starts_another_search_and_a_wrong_one_is_refused(trained, data, tmp_path):
    first = search(trained, data, episodes=24, out=tmp_path / "first", **FAST).out
    new, reused = (
        search(trained, data, 0.3, episodes=3, start_from=start, out=tmp_path / name, **FAST).out
        for name, start in (("new", None), ("reused", first))
    )
    assert log(new)[0] == log(reused)[0] and log(new) != log(reused)
    assert json.loads((reused / "config.json").read_text())["start_from"] == str(first)
    save_file({"actor": torch.zeros(1)}, tmp_path / "other", {"amc_agent": json.dumps({"format": 1, "agent": "ddpg"})})
    for bad, message in (
        ({"start_from": first, "agent": "sac"}, "give --agent ddpg"),
        ({"start_from": first, "agent": "random"}, "use ddpg or sac"),
        ({"start_from": first / "pruned.safetensors"}, "holds no agent"),
        ({"start_from": 5}, "give the path"),
        ({"start_from": tmp_path}, "is missing"),
        ({"start_from": tmp_path / "other"}, "is damaged"),
    ):
        with pytest.raises(InputError, match=message):
            search(trained, data, out=tmp_path / "bad", **bad)
    assert not (tmp_path / "bad").exists()


@pytest.mark.parametrize("agent", ["ddpg", "sac"])
def test_an_agent_explores_where_the_choices_are_coarse(agent, tmp_path):
    sizes = [16, 64, 48, 64, 48, 64]
    layers = [part for pair in itertools.pairwise(sizes) for part in (torch.nn.Linear(*pair), torch.nn.ReLU())]
    model, x = torch.nn.Sequential(*layers, torch.nn.Linear(64, 4)), torch.randn(600, 16)
    search(model, x, agent=agent, episodes=30, round_to=8, reward="divergence", out=tmp_path, **FAST)
    assert len({tuple(line["widths"]) for line in log(tmp_path)}) >= 18
