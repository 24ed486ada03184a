import copy
import itertools
import json

import pytest
import torch
from gymnasium.utils.env_checker import check_env
from torch import nn
from torch.nn.utils.prune import l1_unstructured

from agents import search
from amc_env import InputError, PruningEnv, finetune, load_pruned, prune
from amc_env.sparsity.masks import gradual_mask
from amc_env.sparsity.pattern import Pattern
from tests.networks import calibrate_norms_, conv, counted_params, head, images, small_resnet, unit

pytestmark = pytest.mark.usefixtures("one_size_programs")
SHORT_SEARCH = {"calibration_images": 128, "validation_images": 128, "quiet": True}


def nonzero(model):
    return sum(int(parameter.count_nonzero()) for parameter in model.parameters())


def follows_pattern(weight, granularity):
    kept = weight.flatten(1) != 0
    if granularity == "2:4":
        return kept.all() or all(four.sum(1).max() <= 2 for four in kept.split(4, 1))
    rows, columns = map(int, granularity.split("x"))
    blocks = [block for band in kept.split(rows) for block in band.split(columns, 1)]
    return all(block.all() or not block.any() for block in blocks)


@pytest.mark.parametrize(
    ("granularity", "budget", "agent"), [("1x1", 0.2, "ddpg"), ("5x4", 0.4, "random"), ("2:4", 0.7, "evolution")]
)
def test_a_search_meets_its_budget_and_pattern_and_reloads(granularity, budget, agent, trained, data, tmp_path):
    result = search(
        trained, data, budget, granularity=granularity, agent=agent, episodes=5, out=tmp_path, **SHORT_SEARCH
    )
    assert 0.7 * budget < nonzero(result.model) / counted_params(trained) <= budget
    assert result.after["params"] == nonzero(result.model) and result.after["macs"] == result.before["macs"]
    assert all(follows_pattern(weight, granularity) for weight in result.model.parameters() if weight.ndim > 1)
    assert result.after["validation_accuracy"] > result.before["validation_accuracy"] - 0.05
    assert result.after["bytes"] < (budget + 0.07) * result.before["bytes"]
    torch.testing.assert_close(load_pruned(small_resnet(), tmp_path).state_dict(), result.model.state_dict())
    assert "gain nothing from zeros" in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "config.json").read_text())["budget"] == [f"params={budget}"]


def test_the_sparse_environment_passes_gymnasiums_checks_and_meets_its_budget(trained, data):
    env = PruningEnv(trained, data, 0.3, granularity="1x1", calibration_images=64, validation_images=64)
    check_env(env, skip_render_check=True)
    for action in (-1, 1):
        env.reset()
        infos = [env.step([action])[-1] for _ in env.groups]
        assert 0.28 <= infos[-1]["params"] / counted_params(trained) <= 0.3


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_the_pooling_decides_which_blocks_stay(pooling):
    layer = nn.Linear(4, 2)
    layer.weight.data = torch.tensor([[9.0, 0.1, 4, 4], [0.1, 0.1, 4, 4]])
    sparse = prune(
        nn.Sequential(layer), torch.zeros(2, 4), 0.5, data=torch.randn(64, 4), granularity="2x2", pooling=pooling
    )
    assert (sparse[0].weight[0] != 0).tolist() == [pooling == "max"] * 2 + [pooling == "mean"] * 2


def test_grouped_huge_and_transposed_layers():
    body = [unit(3, 8), unit(8, 80, groups=2), conv(80, 80, groups=80), nn.ConvTranspose2d(80, 80, 1)]
    model = calibrate_norms_(nn.Sequential(*body, nn.Flatten(), nn.Linear(80 * 64, 6)), images())
    result = search(
        model,
        images(128),
        0.5,
        granularity="1x1",
        agent="uniform",
        reward="divergence",
        quiet=True,
        divergence="tensor",
    )
    assert [group["name"] for group in result.groups] == ["0.0", "1.0", "5"] and result.after["not_refitted"] == ["5"]
    assert nonzero(result.model) <= counted_params(model) / 2 and result.after["divergence"] < 0.5


@pytest.mark.parametrize(("granularity", "gradual"), [("1x1", False), ("1x1", True), ("4x4", True), ("2:4", True)])
def test_fine_tuning_keeps_the_masks_or_prunes_gradually(granularity, gradual, trained, data, tmp_path):
    sparse = prune(trained, data[0], 0.5 if granularity == "2:4" else 0.15, data=data[0][:4], granularity=granularity)
    rising_metric = itertools.count()
    options = {"gradual": gradual, "batch_size": 16, "quiet": True, "evaluate": lambda model: next(rising_metric)}
    tuned = finetune(sparse, data[0], trained, 6, out=tmp_path, **options)
    counts = [json.loads(line)["params"] for line in (tmp_path / "epochs.jsonl").read_text().splitlines()]
    assert not torch.equal(tuned[1].conv1.weight, sparse[1].conv1.weight) and nonzero(tuned) <= nonzero(sparse)
    assert all(follows_pattern(weight, granularity) for weight in tuned.parameters() if weight.ndim > 1)
    if gradual:
        assert counted_params(trained) > counts[1] > counts[2] > counts[3] == counts[6]
    else:
        assert torch.equal(tuned[1].conv1.weight == 0, sparse[1].conv1.weight == 0)


def test_fine_tuning_keeps_the_masks_of_a_submodule_and_those_from_torch_prune(trained, data):
    masked, rising_metric = copy.deepcopy(trained), itertools.count()
    l1_unstructured(masked[1].conv1, "weight", 0.8)
    sparse = prune(trained, data[0], 0.2, data=data[0][:4], granularity="1x1")
    for inner in (sparse, masked):
        tuned = finetune(
            nn.Sequential(inner), data[0], trained, 1, evaluate=lambda model: next(rising_metric), quiet=True
        )
        before, after = inner[1].conv1.weight, tuned[0][1].conv1.weight
        assert torch.equal(before == 0, after == 0) and not torch.equal(before, after)
    for model, message in ((sparse, "sparse weights already"), (sparse.state_dict(), "give a torch.nn.Module")):
        with pytest.raises(InputError, match=message):
            search(model, None, 0.7, granularity="1x1")  # before the data is read


def test_the_two_of_four_threshold_stays_finite_in_a_layer_with_a_dead_filter():
    weight, threshold = torch.randn(4, 16), torch.zeros(())
    mask, threshold = gradual_mask(weight, Pattern(is_two_of_four=True), 24, threshold)
    assert threshold.isfinite() and mask.view(-1, 4).sum(1).min() >= 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"granularity": "1x1", "budget": "latency=0.5"}, "gain nothing from zeros"),
        ({"granularity": "1x1", "budget": "macs=0.5"}, "params=0.2"),
        ({"granularity": "4x4", "pooling": "median"}, "unknown pooling"),
        ({"granularity": "999x9999"}, "impossible in every layer"),
        ({"granularity": "2:4", "budget": 0.3}, "smallest reachable is params=0.5"),
        ({"pooling": "max"}, "give --granularity"),
    ],
)
def test_refusals(settings, message, data):
    with pytest.raises(InputError, match=message):
        search(calibrate_norms_(nn.Sequential(unit(3, 16), head(16)), images()), data, **settings)
