import json
import runpy
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset

from agents import search
from amc_env import InputError, NearChanceWarning
from tests.awkward import CASES
from tests.networks import calibrate_norms_, counted_macs

FAST = {"quiet": True, "episodes": 4, "finalists": 1}


def test_the_u_net_of_the_docs_keeps_its_overlap(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/unet.py"), run_name="__main__")
    macs, overlap = ([float(word) for word in line.split()[-3::2]] for line in capsys.readouterr().out.splitlines())
    assert macs[1] <= 0.5 * macs[0]
    assert overlap[0] > 0.8 and overlap[1] > overlap[0] - 0.03


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x, None), lambda x: DataLoader(TensorDataset(x), 50)])
def test_divergence_needs_no_labels(wrap, trained, data):
    x, y = data
    result = search(trained, wrap(x), **FAST)
    assert result.after["validation_accuracy"] is None and 0 < result.after["divergence"] < 0.1
    assert (result.model(x).argmax(1) == y).float().mean() > 0.9
    with pytest.raises(InputError, match="--reward divergence"):
        search(trained, wrap(x), reward="accuracy", **FAST)


@pytest.mark.parametrize(
    "name", ["two_inputs", "dict_of_outputs", "named_outputs", "transformer_layer", "grouped", "u_net_skip"]
)
def test_several_inputs_and_structured_outputs_give_a_complete_run_folder(name, tmp_path):
    case = CASES[name]()
    model, inputs = calibrate_norms_(case.model, *case.inputs(16)), case.inputs(7, seed=1)
    result = search(model, (case.inputs(128), None), 0.7, reward="divergence", out=tmp_path, **FAST)
    assert counted_macs(result.model, *inputs) <= 0.7 * counted_macs(model, *inputs)
    exported = torch.export.load(tmp_path / "model.pt2").module()
    torch.testing.assert_close(tree_leaves(exported(*inputs)), tree_leaves(result.model(*inputs)), atol=1e-5, rtol=1e-4)
    assert json.loads((tmp_path / "best.json").read_text())["input"]["shapes"] == [list(s) for s in case.shapes]


@pytest.mark.parametrize("value", [None, float("nan"), {"iou": 1.0}, torch.ones(2)])
def test_a_metric_that_returns_no_number_is_refused_before_the_search(value, trained, data, tmp_path):
    with pytest.raises(InputError, match="one finite number"):
        search(trained, data, evaluate=lambda model: value, out=tmp_path / "run", **FAST)
    assert not (tmp_path / "run").exists()


def test_labels_that_do_not_match_the_network_are_found_before_the_search(trained, data):
    x, y = data
    with pytest.raises(InputError, match="labels run from 10"):
        search(trained, data, test=(x, y + 10), **FAST)
    some = (y == 0) | (y >= 2)
    renumbered = x[some], (y[some] > 0).long()
    with pytest.warns(NearChanceWarning, match="add an empty folder for each missing class"):
        search(trained, renumbered, agent="uniform", **FAST)


def test_the_flops_reward_refuses_a_metric_that_would_favour_more_macs(trained, data):
    with pytest.raises(InputError, match=r"scale it to \[0, 1\]"):
        search(trained, data, reward="flops", evaluate=lambda model: 30.0, **FAST)
