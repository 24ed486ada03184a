"""`agent=`, `reward=`, `prior="none"` and `load_example`: what a reinforcement-learning researcher uses."""

import json
import shutil

import gymnasium
import pytest
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.buffers import ReplayBuffer

import models
from agents import search
from amc_env import InputError
from amc_env.evaluation.evaluator import Evaluator

pytestmark = pytest.mark.usefixtures("one_size_programs")
FAST = {"calibration_samples": 64, "validation_samples": 96, "recovery": "refit", "quiet": True}


def lines(run):
    return [json.loads(line) for line in (run / "episodes.jsonl").read_text().splitlines()]


def ppo(env):
    return PPO("MlpPolicy", env, n_steps=8, batch_size=8, n_epochs=2, device="cpu")


def test_an_outside_algorithm_is_paid_the_logged_objective_and_its_run_resumes(trained, data, tmp_path):
    built, state = [], torch.get_rng_state()
    whole = search(
        trained, data, agent=lambda env: built.append(ppo(env)) or built[0], episodes=7, out=tmp_path / "a", **FAST
    )
    log = lines(whole.out)
    assert len(log) == 7 and built[0]._n_updates == 4 and torch.equal(state, torch.get_rng_state())
    paid = built[0].get_env().envs[0].get_episode_rewards()
    assert paid == pytest.approx([line["objective"] - log[0]["objective"] for line in log[1:]], abs=1e-6)

    run = shutil.copytree(whole.out, tmp_path / "b")
    (run / "episodes.jsonl").write_text("".join((run / "episodes.jsonl").read_text().splitlines(True)[:5]))
    (run / "best.json").unlink()
    with pytest.raises(InputError, match="give agent= that function"):
        search(trained, data, resume=run)
    search(trained, data, agent=ppo, resume=run, quiet=True)
    assert lines(run) == log


def test_an_algorithm_for_discrete_actions_may_wrap_the_environment(trained, data, tmp_path):
    def dqn(env):
        return DQN("MlpPolicy", gymnasium.wrappers.DiscretizeAction(env, 5), buffer_size=100, device="cpu")

    assert len(lines(search(trained, data, agent=dqn, episodes=3, out=tmp_path, **FAST).out)) == 3


def test_a_reward_function_is_the_objective_and_chooses_the_result(trained, data, tmp_path):
    def reward(info):
        return info["action_list"][1] - info["divergence"] / 100

    result = search(trained, data, reward=reward, agent="random", episodes=8, out=tmp_path, **FAST)
    assert all(line["reward"] == line["objective"] == reward(line) for line in lines(tmp_path))
    assert (
        result.action_list[1]
        == max(line["action_list"][1] for line in lines(tmp_path))
        > lines(tmp_path)[0]["action_list"][1]
    )


def test_without_a_prior_nothing_is_probed_and_the_reward_comes_at_the_end(trained, data, tmp_path, monkeypatch):
    stored, add, scores = [], ReplayBuffer.add, Evaluator.map
    monkeypatch.setattr(ReplayBuffer, "add", lambda *given: stored.append(given[1:]) or add(*given))
    monkeypatch.setattr(Evaluator, "map", lambda *given: pytest.fail() if "probe" in given[2] else scores(*given))
    search(trained, data, prior="none", episodes=8, out=tmp_path, **FAST)
    observations, _, actions, rewards, dones, _ = zip(*stored, strict=True)
    assert {each.shape for each in observations} == {(12,)} and list(dones) == [False, False, False, True] * 8
    assert list(rewards) == [each for line in lines(tmp_path) for each in (0, 0, 0, line["accuracy"])]
    assert min(actions) < -0.7 and max(actions) > 0.7


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"agent": PPO}, "agent is a class"),
        ({"agent": lambda env: None}, "returns a NoneType"),
        ({"agent": lambda env: PPO("MlpPolicy", "CartPole-v1", n_steps=8, batch_size=8)}, "ran no episode"),
        ({"agent": "sensitivity", "prior": "none"}, "has none"),
        ({"reward": lambda info: info["flops"]}, "KeyError.*macs"),
        ({"reward": lambda info: float("nan")}, "one finite number"),
    ],
)
def test_bad_agents_and_rewards_are_refused(keywords, message, trained, data):
    with pytest.raises(InputError, match=message):
        search(trained, data, episodes=2, **keywords, **FAST)


def test_an_example_is_a_trained_network_with_its_inputs():
    model, (x, y) = models.load_example("vgg")
    assert (model(x[:200]).argmax(1) == y[:200]).float().mean() > 0.85
    with pytest.raises(ValueError, match="resnet, mobilenet, vgg"):
        models.load_example("resnet56")
