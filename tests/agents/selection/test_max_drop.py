import json
import warnings

import numpy as np
import pytest
import torch

from agents import search
from agents.run.reading import read_run
from agents.selection.max_drop import CONFIDENCE, AccuracyFloor, upper_bound
from agents.settings import SearchSettings
from amc_env import InputError, NotPromisedWarning, load_pruned
from amc_env.problem.setup import check_inputs
from amc_env.recovery import pruner
from tests.networks import blobs, counted_macs, images, small_resnet

pytestmark = pytest.mark.usefixtures("one_size_programs")
FAST = {"calibration_images": 128, "episodes": 3, "quiet": True}


def noisy_blobs(count, seed):
    x, y = blobs(count, seed)
    return x + 2.5 * images(count, seed=seed + 100), y


@torch.no_grad()
def accuracy(model, x, y):
    return 100 * float((model(x).argmax(1) == y).float().mean())


@pytest.mark.parametrize(("lost", "gained", "count"), [(0.02, 0.01, 3000), (0.1, 0.08, 500), (0.004, 0.0, 1000)])
def test_the_allowance_covers_the_true_drop_at_the_stated_confidence(lost, gained, count):
    draws = np.random.default_rng(0).multinomial(count, [lost, gained, 1 - lost - gained], 2000)
    covered = np.mean([upper_bound(a, b, count) >= lost - gained for a, b, _ in draws])
    assert CONFIDENCE - 0.02 < covered < CONFIDENCE + 0.04


def test_max_drop_holds_on_new_images_and_a_larger_drop_gives_a_cheaper_network(trained, tmp_path):
    fresh, sizes = noisy_blobs(8000, 9), []
    for points in (2, 8):
        run = tmp_path / str(points)
        result = search(trained, noisy_blobs(200, 3), validation=noisy_blobs(3000, 4), max_drop=points, out=run, **FAST)
        floor = json.loads((run / "best.json").read_text())["floor"]
        assert floor["promised"] and floor["images"] == 2100 and 0 < floor["allowance"] <= points - floor["drop"]
        assert accuracy(trained, *fresh) - accuracy(result.model, *fresh) <= points
        sizes.append(counted_macs(result.model, images(1)) / counted_macs(trained, images(1)))
    assert sizes[1] < sizes[0] < 0.9


def test_the_held_out_split_keeps_the_class_proportions(trained):
    x, y = images(2000), torch.tensor([0] * 1700 + [1, 2, 3] * 100)
    settings = SearchSettings.from_keywords(max_drop=2, validation_images=1000, reward="divergence")
    with warnings.catch_warnings(action="ignore"):
        held_out = check_inputs(trained, (x, y), settings, (x, y)).splits.held_out
    assert held_out.samples.target.bincount().tolist() == [595, 35, 35, 35]


def test_after_a_failed_check_less_is_pruned(trained, monkeypatch, tmp_path):
    monkeypatch.setattr(AccuracyFloor, "find_budget", lambda *_: 0.01)
    result = search(trained, noisy_blobs(200, 3), validation=noisy_blobs(2000, 4), max_drop=2, out=tmp_path, **FAST)
    assert result.floor["checks"] > 1 and result.floor["drop"] + result.floor["allowance"] <= 2
    assert read_run(tmp_path).ranking()[0].action_list == result.action_list


@pytest.mark.filterwarnings("ignore::amc_env.NotPromisedWarning")
def test_a_drop_that_cannot_be_guaranteed_gives_a_warning_or_an_error(trained):
    options = {"max_drop": 3, "agent": "sensitivity", "calibration_images": 128, "quiet": True}
    for data, validation, message in (
        (noisy_blobs(200, 3), noisy_blobs(100, 4), "too few"),
        (noisy_blobs(800, 3), noisy_blobs(800, 3), "among the training images"),
        ((x := noisy_blobs(1500, 3)[0], trained(x).argmax(1)), None, "gets .* of them right"),
    ):
        with pytest.warns(NotPromisedWarning, match=message):
            assert not search(trained, data, validation=validation, **options).floor["promised"]
    for bad, message in (
        ({"budget": 0.5}, "give one of them"),
        ({"evaluate": lambda model: 1}, "labelled validation data"),
    ):
        with pytest.raises(InputError, match=message):
            search(trained, noisy_blobs(200, 3), **options, **bad)


def test_a_sweep_calibrates_once_and_each_point_is_the_search_at_its_budget(trained, data, tmp_path, monkeypatch):
    calls, calibrate = [], pruner.calibrate
    monkeypatch.setattr(pruner, "calibrate", lambda *given: calls.append(1) or calibrate(*given))
    swept = search(trained, data, sweep=[0.6, "30%"], out=tmp_path, **FAST)
    assert len(calls) == 1 and swept.sweep[1].model is swept.model
    alone = search(trained, data, 0.3, **FAST).model.state_dict()
    torch.testing.assert_close(load_pruned(small_resnet(), tmp_path / "macs-0.3").state_dict(), alone, atol=0, rtol=0)
    points = json.loads((tmp_path / "sweep.json").read_text())["points"]
    assert [point["macs"] for point in points] == [counted_macs(one.model, images(1)) for one in swept.sweep]
    assert 'href="macs-0.6/report.html"' in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match=r"macs-0\.3, macs-0\.6"):
        read_run(tmp_path)
    with pytest.raises(InputError, match="3 episodes already"):
        search(trained, data, resume=tmp_path, episodes=2)
    (tmp_path / "macs-0.3" / "best.json").unlink()
    resumed = search(trained, data, resume=tmp_path, quiet=True)
    torch.testing.assert_close(resumed.model.state_dict(), alone, atol=0, rtol=0)
    assert resumed.sweep[0].after == swept.sweep[0].after
