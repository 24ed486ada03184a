"""Salient tokens and padding in a transformer's refit."""

import pytest
import torch
from torch import nn

from amc_env import analyze
from amc_env.data.batch import Batch
from amc_env.data.padding import PaddingMask
from amc_env.recovery import row_weights
from amc_env.recovery.pruner import Pruner
from amc_env.surgery.folded import FoldedNetwork, ForwardPass
from amc_env.surgery.skipping import skipping_padding

LENGTH, WIDTH = 64, 16


class Encoder(nn.Module):
    def __init__(self, pool):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 64, dropout=0, batch_first=True, norm_first=True)
        self.head, self.pool = nn.Linear(WIDTH, 8), pool

    def forward(self, x, padding_mask):
        return self.head(self.pool(self.layer(x, src_key_padding_mask=padding_mask)))


def first_token(x):
    return x[:, 0]


def sequences(count, shortest=LENGTH, seed=0):
    """The first token of each varies in other features than the rest."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, LENGTH, WIDTH, generator=generator)
    x[:, 0, 3:], x[:, 1:, :3] = 0, 0
    lengths = torch.randint(shortest, LENGTH + 1, (count, 1), generator=generator)
    return Batch((x, torch.arange(LENGTH) >= lengths), masks=(PaddingMask(1, "padding"),))


def analysis_of(model):
    return analyze(model.eval(), sequences(2).args)


@pytest.mark.parametrize(("pool", "salient"), [(first_token, [0]), (lambda x: x[:, 5], [5]), (lambda x: x.mean(1), [])])
def test_the_salient_position_is_the_one_that_the_head_reads(pool, salient):
    shares = row_weights.RowWeights.measure(analysis_of(Encoder(pool)).program, sequences(16)).shares
    assert shares.get("layer.linear2", torch.zeros(1)).nonzero().flatten().tolist() == salient


def test_weighting_the_salient_token_brings_a_classifier_closer(monkeypatch):
    model, unseen = Encoder(first_token), sequences(200, seed=1)
    analysis = analysis_of(model)

    def error():
        pruner = Pruner(analysis, sequences(200), "elimination")
        levels = [12 if size == 64 else size for size in analysis.sizes]
        with torch.no_grad():
            return float((unseen.feed(pruner.refit(pruner.plan(levels)).network) - unseen.feed(model)).square().mean())

    weighted = error()
    monkeypatch.setattr(row_weights, "MIN_SHARE", 2)
    assert weighted < 0.6 * error()


def test_padding_is_skipped_with_the_same_outputs():
    model, samples = Encoder(first_token), sequences(12, shortest=2)
    program = skipping_padding(analysis_of(model).program, samples)
    forward = ForwardPass(FoldedNetwork(program), samples)
    with torch.no_grad():
        values = {step.output: forward.advance(step) for step in program.steps}
        torch.testing.assert_close(values[program.trace.outputs[0]], samples.feed(model))
    assert not values[program.layer_named["layer.linear1"].output][samples.args[1]].any()


def test_padding_is_computed_for_a_network_that_reads_it():
    program = analysis_of(Encoder(lambda x: x.mean(1))).program
    assert not skipping_padding(program, sequences(12, shortest=2)).skips_padding
