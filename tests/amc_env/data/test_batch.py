import pickle

import pytest
import torch
from torch import nn

from amc_env import analyze
from amc_env.data.batch import Batch
from amc_env.evaluation.evaluation_set import EvaluationSet
from amc_env.recovery.pruner import Pruner
from amc_env.surgery.folded import FoldedNetwork


class Keywords(nn.Module):
    """Its inputs all have one shape, so that only its output shows if two are swapped."""

    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(4, 16), nn.Linear(16, 3)

    def forward(self, pair, shift=None, scale=None):
        return self.out(self.hidden((pair["a"] - pair["b"]) * scale + shift).relu())


@pytest.fixture
def batch():
    a, b, scale, shift = torch.randn(4, 200, 4)
    return Batch(({"a": a, "b": b},), {"scale": scale, "shift": shift}, torch.arange(200) % 3)


def test_slicing_keeps_inputs_and_targets_together(batch):
    parts = batch.split(64)
    assert [len(part) for part in parts] == [64, 64, 64, 8] and batch.sample_shapes == [(4,)] * 4
    assert torch.equal(parts[1].kwargs["shift"], batch.kwargs["shift"][64:128])
    assert torch.equal(parts[1].args[0]["b"], batch.args[0]["b"][64:128])
    assert torch.equal(parts[1].target, batch.target[64:128])


def test_a_clone_of_a_slice_pickles_without_the_rest(batch):
    assert len(pickle.dumps(batch[:2].clone())) < len(pickle.dumps(batch[:2])) / 10


def test_keyword_and_nested_inputs_are_traced_refitted_and_scored(batch):
    model = Keywords().eval()
    analysis = analyze(model, batch)
    torch.testing.assert_close(batch.feed(FoldedNetwork(analysis.program)), batch.feed(model))
    pruner = Pruner(analysis, batch, "elimination")
    pruned = pruner.refit(pruner.plan([12])).as_module(model)
    score = EvaluationSet.build(model, batch, 64).score_module(pruned, torch.device("cpu"))
    assert pruned.hidden.out_features == 12 and 0 < score.divergence < 0.05
