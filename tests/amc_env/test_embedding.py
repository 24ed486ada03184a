"""The value of each of the 12 observed features, on a network small enough to work them out by hand."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from amc_env import PruningEnv, prune
from amc_env.embedding import FEATURES
from tests.networks import Net, conv, counted_macs, head, images

GROUPS = ["stem", "inner", "expand", "project"]
WIDTHS = [8, 6, 12, 10]
# For each layer: its weights, and its output positions for an 8 x 8 image. `expand` halves the sides.
LAYERS = {
    "stem": (3 * 8 * 9, 64),
    "inner": (8 * 6 * 9, 64),
    "outer": (6 * 8, 64),
    "expand": (8 * 12, 16),
    "depthwise": (12 * 9, 16),
    "project": (12 * 10 * 25, 16),
    "head": (10 * 4, 1),
}
TOUCHED = [
    ["stem", "inner", "outer", "expand"],
    ["inner", "outer"],
    ["expand", "depthwise", "project"],
    ["project", "head"],
]
# Probes use the first 128 validation samples. With this setting, episodes use the same.
OPTIONS = {"reward": "divergence", "episode_images": 128, "calibration_images": 100, "validation_images": 200}
X = images(300)


def forward(self, x):
    x = F.relu(self.stem(x))
    x = F.relu(x + self.outer(F.relu(self.inner(x))))
    return self.head(F.relu(self.project(F.relu(self.depthwise(F.relu(self.expand(x)))))))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    shapes = {"stem": (3, 8), "inner": (8, 6), "outer": (6, 8, 1), "project": (12, 10, 5)}
    layers = {name: conv(*shape, bias=False) for name, shape in shapes.items()}
    layers |= {"expand": conv(8, 12, 1, stride=2, bias=False), "depthwise": conv(12, 12, groups=12, bias=False)}
    return Net(forward, head=head(10), **layers).eval()


@pytest.fixture(scope="module")
def episode(model):
    """The observation before each step, by feature, and the preserve ratios that the wall let through."""
    env = PruningEnv(model, X, 0.5, **OPTIONS)
    assert [(group.name, group.width) for group in env.groups] == list(zip(GROUPS, WIDTHS, strict=True))
    observations = [env.reset()[0]]
    for action in (0.5, 0.0, 0.4, 0.2):
        observation, _, _, _, info = env.step(np.array([action]))
        observations.append(observation)
    return dict(zip(FEATURES, np.array(observations[:-1]).T, strict=True)), info["action_list"]


def relative(values):
    return np.array(values) / max(values)


@pytest.mark.parametrize(
    ("number", "name", "expected"),
    [
        (0, "index", [0, 1 / 3, 2 / 3, 1]),
        (1, "structure", [1, 1 / 3, 2 / 3, 0]),
        (2, "input channels", relative([3, 8, 8, 12])),
        (3, "output channels", relative(WIDTHS)),
        (4, "stride", relative([1, 1, 2, 1])),
        (5, "kernel", relative([9, 9, 1, 25])),
        (6, "parameters", relative([sum(LAYERS[name][0] for name in names) for names in TOUCHED])),
        (7, "MACs", relative([sum(np.prod(LAYERS[name]) for name in names) for names in TOUCHED])),
    ],
)
def test_the_features_of_the_layers(episode, number, name, expected):
    assert FEATURES[number] == name
    np.testing.assert_allclose(episode[0][name], expected, rtol=1e-6)


def test_sensitivity_is_the_divergence_of_halving_that_group_alone(model, episode):
    divergences = []
    for name in GROUPS:
        env = PruningEnv(model, X, 1.0, bounds={"*": (1, 1), name: (0.5, 0.5)}, **OPTIONS)
        env.reset()
        divergences.append([env.step(np.ones(1)) for _ in GROUPS][-1][4]["divergence"])
    assert FEATURES[8] == "sensitivity"
    np.testing.assert_allclose(episode[0]["sensitivity"], relative(divergences), rtol=1e-4)


def test_the_features_that_follow_the_actions(model, episode):
    features, ratios = episode
    whole, removed, ahead = counted_macs(model, X), [], []
    for step in range(len(GROUPS)):
        pruned = prune(model, X, ratios[:step] + [1] * (len(GROUPS) - step))
        removed.append(1 - counted_macs(pruned, X) / whole)
        later = {name for names in TOUCHED[step + 1 :] for name in names}
        weights = {name: next(pruned.get_submodule(name).parameters()).numel() for name in later}
        ahead.append(sum(count * LAYERS[name][1] for name, count in weights.items()) / whole)
    assert FEATURES[9:] == ("cost removed", "cost ahead", "previous action") and len(set(removed)) == len(GROUPS)
    np.testing.assert_allclose(features["cost removed"], removed, atol=1e-6)
    np.testing.assert_allclose(features["cost ahead"], ahead, atol=1e-6)
    np.testing.assert_allclose(features["previous action"], [1, *ratios[:-1]], atol=1e-6)
