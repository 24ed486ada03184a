import math
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env as check_for_sb3
from torch import nn

from amc_env import InputError, NearChanceWarning, PruningEnv, prune
from tests.networks import counted_macs, counted_params, small_resnet


def run_episode(env, actions):
    env.reset()
    return [env.step(np.array([action], dtype=np.float32)) for action in actions]


@pytest.fixture(scope="module")
def env(trained, data):
    return PruningEnv(trained, data, budget=0.5)


def test_the_gymnasium_and_sb3_checkers_pass_without_a_warning(trained, data):
    made = gymnasium.make("amc_env/Pruning-v0", model=trained, data=data, budget=0.5)
    with warnings.catch_warnings(action="error"):
        check_env(made.unwrapped)
        check_for_sb3(made.unwrapped)


@pytest.mark.parametrize("actions", [[1] * 4, [-1] * 4, [0.3, -0.8, 5, 0]])
def test_an_episode_reports_the_network_that_it_made(env, trained, data, actions):
    steps = run_episode(env, actions)
    *earlier, (_, reward, ended, truncated, info) = steps
    assert all(step[1:4] == (0.0, False, False) for step in earlier) and ended and not truncated
    assert all(step[0] in env.observation_space for step in steps)
    assert info["action_list"] == [step[4]["action"] for step in steps]
    pruned, x = prune(trained, data[0], info["action_list"]), data[0][:2]
    assert (info["macs"], info["params"]) == (counted_macs(pruned, x), counted_params(pruned))
    assert info["pruning_ratio"] == pytest.approx(1 - info["macs"] / counted_macs(trained, x))
    assert 0.5 <= info["pruning_ratio"] <= 0.52
    assert steps[-1][0][9] == pytest.approx(info["pruning_ratio"])
    assert reward == info["accuracy"]


def test_the_reward_is_the_accuracy_of_a_narrower_module(trained, data):
    x, y = data[0][:1].repeat(20, 1, 1, 1), data[1][:1].repeat(20)
    seen = []

    def evaluate(model):
        seen.append(model)
        return float((model(x).argmax(1) == y).float().mean())

    plain = run_episode(PruningEnv(trained, data, validation=(x, y)), [0] * 4)[-1]
    with_metric = run_episode(PruningEnv(trained, data, validation=(x, y), evaluate=evaluate), [0] * 4)[-1]
    assert plain[1] == with_metric[1] and counted_macs(seen[-1], x) == with_metric[4]["macs"]


def test_the_flops_and_divergence_rewards(trained, data):
    noisy = (data[0] + 2 * torch.randn_like(data[0]), data[1])  # so that the error is not 0
    _, reward, _, _, info = run_episode(PruningEnv(trained, noisy, 0.1, reward="flops"), [1, -1, -1, -1])[-1]
    assert reward == pytest.approx(-(1 - info["accuracy"]) * math.log(info["macs"])) and reward < 0
    _, reward, _, _, info = run_episode(PruningEnv(trained, data, 0.1, reward="divergence"), [0] * 4)[-1]
    assert reward == -info["divergence"] < 0


def test_feasible_widths_are_what_the_wall_lets_through(trained, data):
    env = PruningEnv(trained, data, 0.6, bounds={"0.0": (0.5, 0.75)}, exclude=["2.conv1"])
    env.reset()
    feasible = env.feasible_widths()
    assert set(feasible) <= set(range(8, 13))
    assert {run_episode(env, [action])[0][4]["width"] for action in np.linspace(-1, 1, 33)} == set(feasible)
    steps = run_episode(env, [-1] * 4)
    assert steps[2][4]["width"] == 24 and not steps[2][4]["wall_hit"]
    assert any(step[4]["wall_hit"] for step in steps)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(np.zeros(1))


def test_ppo_learns_on_the_environment_with_no_prior(trained, data):
    env = PruningEnv(trained, data, 0.3, evaluate=lambda model: model[0][0].out_channels / 16, calibration_images=32)
    algorithm = PPO("MlpPolicy", env, n_steps=128, batch_size=64, learning_rate=3e-3, seed=0, device="cpu")

    def first_width():
        return env.step(algorithm.predict(env.reset()[0], deterministic=True)[0])[4]["width"]

    assert first_width() == 8
    algorithm.learn(768)
    assert first_width() >= 12


def test_a_network_near_chance_is_reported(data):
    with pytest.warns(NearChanceWarning, match="normalisation.*weights.*label order"):
        PruningEnv(small_resnet(), data)


def test_bad_input_is_refused(env, trained, data):
    x, y = data
    cases = {
        "did you mean 'reward'": lambda: PruningEnv(trained, data, rewards="flops"),
        "4 classes": lambda: PruningEnv(trained, (x, y + 1)),
        "holds NaN": lambda: PruningEnv(trained, (x * torch.nan, y)),
        "nothing in this network": lambda: PruningEnv(nn.Sequential(nn.Flatten(), nn.Linear(192, 4)), data),
        "torch.nn.Module": lambda: PruningEnv(trained.state_dict(), data),
        "one number": lambda: run_episode(env, [np.nan]),
    }
    for message, call in cases.items():
        with pytest.raises(InputError, match=message):
            call()
