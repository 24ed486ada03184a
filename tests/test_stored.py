"""Run folders that earlier versions wrote. `outputs.json` has what that version's network gave for `images(2)`."""

import json
from pathlib import Path

import pytest
import torch

from agents.run.reading import read_run
from amc_env import load_pruned
from tests.networks import images, small_resnet


@pytest.mark.parametrize("run", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda run: run.name)
def test_it_still_opens(run):
    expected = torch.tensor(json.loads((run / "outputs.json").read_text()))
    torch.testing.assert_close(load_pruned(small_resnet(), run).eval()(images(2)), expected, atol=1e-4, rtol=1e-4)
    assert read_run(run).ranking()[0].action_list == json.loads((run / "best.json").read_text())["action_list"]
