"""Salient tokens and padding in a transformer's refit."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from amc_env import analyze, prune
from amc_env.data.batch import Batch
from amc_env.data.padding import PaddingMask
from amc_env.errors import ChangedResultWarning
from amc_env.recovery import ranking, row_weights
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


class LargeChannels(nn.Module):
    """Channels 0 to 3 of the residual are copies of one large value, and the consumers hardly read them."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm, self.head = nn.Linear(WIDTH, 32), nn.RMSNorm(32), nn.Linear(32, 8)
        self.first, self.qkv, self.out = nn.RMSNorm(32), nn.Linear(32, 48), nn.Linear(16, 32)
        with torch.no_grad():
            self.embed.weight[:4] = 8 * self.embed.weight[0]
            self.first.weight[:4] = self.norm.weight[:4] = 0.001

    def forward(self, x):
        x = self.embed(x)
        heads = (part.unflatten(2, (-1, 8)).transpose(1, 2) for part in self.qkv(self.first(x)).chunk(3, 2))
        return self.head(self.norm(x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))))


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


def test_the_channels_that_set_a_norms_scale_are_kept(monkeypatch):
    model, (inputs, unseen) = LargeChannels().eval(), torch.randn(2, 64, 20, WIDTH)

    def error():
        with torch.no_grad():
            return float((prune(model, inputs, {"embed": 0.75}, data=inputs)(unseen) - model(unseen)).square().mean())

    kept = error()
    monkeypatch.setattr(ranking, "NORM_WEIGHT", 0)
    assert kept < 0.25 * error()


def test_running_out_of_memory_does_not_drop_the_weights_in_silence(monkeypatch):
    measure = row_weights._gradient_shares

    def only_for_few(program, samples):
        if len(samples) > 8:
            raise torch.OutOfMemoryError
        return measure(program, samples)

    monkeypatch.setattr(row_weights, "_gradient_shares", only_for_few)
    with pytest.warns(ChangedResultWarning, match="ran out of memory"):
        pruner = Pruner(analysis_of(Encoder(first_token)), sequences(16), "elimination")
    assert "layer.linear2" in pruner.calibration.row_weights.shares


def test_prune_weights_the_same_rows_in_inference_mode():
    model, inputs = Encoder(first_token).eval(), sequences(32).args
    expected = prune(model, inputs, {"layer.linear1": 0.25}, data=(inputs,))
    with torch.inference_mode():
        found = prune(model, inputs, {"layer.linear1": 0.25}, data=(inputs,))
    torch.testing.assert_close(found.state_dict(), expected.state_dict())


def test_the_unpruned_weights_are_shared_with_the_trace_and_no_refit_changes_them():
    analysis = analysis_of(model := Encoder(first_token))
    state, shared = analysis.program.trace.state, FoldedNetwork(analysis.program).weights["layer.linear2"].weight
    assert shared.data_ptr() == state["layer.linear2.weight"].data_ptr()
    pruner = Pruner(analysis, sequences(32), "elimination")
    plan = pruner.plan([12 if size == 64 else size for size in analysis.sizes])
    pruner.proxy_refit(plan), pruner.refit(plan)
    assert all(state[name].equal(weight) for name, weight in model.named_parameters())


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
