import json
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

from agents import search
from amc_env import load_pruned
from amc_env.errors import InputError, NotDistilledWarning
from amc_env.tuning import distillation
from amc_env.tuning.distillation import Distillation
from tests.networks import Net, blobs, counted_macs, head, images, small_resnet, unit

pytestmark = pytest.mark.usefixtures("one_size_programs")
FAST = {"agent": "uniform", "quiet": True}
NEW_IMAGES = blobs(512, seed=7)[0]


@torch.no_grad()
def error(model, original, x=NEW_IMAGES):
    """The squared error of the centred scores over their variance, on images that no search has seen."""
    return float((model(x) - original(x)).var(1).sum() / original(x).var(1).sum())


def same_weights(first, second):
    return all(
        torch.equal(a, b) for a, b in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )


@pytest.fixture(scope="module")
def refitted(trained, data):
    return search(trained, data, 0.1, recovery="refit", **FAST)


def test_each_recovery_beats_the_one_before_it_on_new_images(refitted, trained, data, tmp_path):
    cut = search(trained, data, 0.1, recovery="none", **FAST)
    distilled = search(trained, data, 0.1, distill_samples=3000, out=tmp_path, **FAST)
    assert cut.action_list == refitted.action_list == distilled.action_list
    assert error(distilled.model, trained) < 0.7 * error(refitted.model, trained) < 0.35 * error(cut.model, trained)
    record = distilled.after["distillation"]
    assert record["refitted"]["divergence"] == pytest.approx(refitted.after["divergence"], rel=1e-3)
    assert record["distilled"]["divergence"] == pytest.approx(distilled.after["divergence"], rel=1e-3)
    assert "Distilling on 3,000 samples" in (tmp_path / "report.html").read_text()
    assert same_weights(load_pruned(small_resnet(), tmp_path), distilled.model)
    assert not list(tmp_path.glob("distillation*"))


def test_no_recovery_keeps_the_originals_filters(trained, data):
    result = search(trained, data, 0.5, recovery="none", **FAST)
    assert torch.equal(result.model[0][0].weight, trained[0][0].weight[result.groups[0]["kept"]])
    sparse = search(trained, data, 0.3, recovery="none", granularity="1x1", **FAST).model[1].conv1.weight
    assert 0 < sparse.count_nonzero() < sparse.numel() / 2
    torch.testing.assert_close(sparse, trained[1].conv1.weight * (sparse != 0))


def test_the_refit_takes_no_gradient_step(trained, data, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "backward", lambda *_: pytest.fail("a backward pass"))
    assert "distillation" not in search(trained, data, recovery="refit", **FAST).after


def test_a_hundred_unlabelled_images_are_enough_and_leave_the_norms_right(trained, data):
    options = {"reward": "divergence", **FAST}
    before = search(trained, data[0][:100], 0.1, recovery="refit", **options).model
    after = search(trained, data[0][:100], 0.1, distill_samples=1500, **options).model
    assert error(after, trained) < 0.85 * (bar := error(before, trained))
    assert error(after.train(), trained) < 2 * bar


def test_a_distillation_that_harms_is_undone(refitted, trained, data, monkeypatch):
    monkeypatch.setattr(distillation, "MIN_RATE", 3.0)
    monkeypatch.setattr(distillation, "MAX_RATE", 3.0)
    result = search(trained, data, 0.1, distill_samples=64, **FAST)
    assert not result.after["distillation"]["kept"] and same_weights(result.model, refitted.model)


@pytest.mark.parametrize("granularity", ["1x1", "2:4"])
def test_sparse_weights_keep_their_zeros(granularity, trained, data):
    options = {"budget": 0.06 if granularity == "1x1" else 0.6, "granularity": granularity, **FAST}
    before = search(trained, data, recovery="refit", **options).model
    after = search(trained, data, distill_samples=1500, **options).model
    assert error(after, trained) < error(before, trained)
    assert all(torch.equal(a == 0, b == 0) for a, b in zip(before.parameters(), after.parameters(), strict=True))


@pytest.mark.parametrize("has_targets", [True, False])
def test_it_trains_on_all_the_data_but_the_validation_samples(has_targets, trained, data):
    class Logged(Dataset):
        targets = data[1] if has_targets else None

        def __len__(self):
            return 400

        def __getitem__(self, index):
            read.append(index)
            return data[0][index], data[1][index]

    read, validated = [], []
    options = {"calibration_images": 40, "validation_images": 60, "distill_samples": 340, **FAST}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "agents.selection.distilling.distillation_augmentation",
            lambda teacher, validation, repeats: validated.append(validation.samples.args[0]) or (lambda batch: batch),
        )
        search(trained, Logged(), **options)
    held_out = {index for index, image in enumerate(data[0]) if (validated[0] == image).flatten(1).all(1).any()}
    assert len(held_out) == 60 and sorted(read[-340:]) == sorted(set(range(400)) - held_out)


def test_a_network_without_a_derivative_is_refitted_with_a_notice(tmp_path):
    model = Net(
        lambda self, x: torch.igamma(self.body(x).exp(), x.new_ones(())), body=nn.Sequential(unit(3, 16), head(16))
    )
    model, options = model.eval(), {"reward": "divergence", **FAST}
    with pytest.warns(NotDistilledWarning, match="refitted but not distilled"):
        result = search(model, images(), out=tmp_path, **options)
    assert same_weights(result.model, search(model, images(), recovery="refit", **options).model)
    assert "not distilled" in (tmp_path / "report.html").read_text()


def test_parameters_outside_the_layers_are_trained_and_stored():
    model = nn.Sequential(nn.Linear(12, 48), nn.LayerNorm(48), nn.GELU(), nn.Linear(48, 6)).eval()
    x, options = torch.randn(900, 12), {"reward": "divergence", "budget": 0.3, **FAST}
    before = search(model, x[:600], recovery="refit", **options).model
    after = search(model, x[:600], distill_samples=6000, **options).model
    assert error(after, model, x[600:]) < 0.9 * error(before, model, x[600:])
    assert not torch.equal(after[1].weight, before[1].weight)


def test_ctrl_c_returns_the_refit_and_resuming_goes_on_from_the_checkpoint(
    refitted, trained, data, tmp_path, monkeypatch
):
    monkeypatch.setattr(distillation, "EPOCH_SAMPLES", 640)
    whole, steps, after_step = search(trained, data, 0.1, distill_samples=3200, **FAST), [], Distillation.after_step

    def count_and_interrupt(self, progress):
        steps.append(round(100 * progress))
        if len(steps) == 50:
            signal.raise_signal(signal.SIGINT)
        after_step(self, progress)

    monkeypatch.setattr(Distillation, "after_step", count_and_interrupt)
    stopped = search(trained, data, 0.1, distill_samples=3200, out=tmp_path, **FAST)
    assert (
        same_weights(stopped.model, refitted.model) and json.loads((tmp_path / "best.json").read_text())["interrupted"]
    )
    resumed = search(trained, data, resume=tmp_path, quiet=True)
    assert steps == [*range(1, 51), *range(41, 101)]
    assert whole.after["distillation"]["kept"] and same_weights(resumed.model, whole.model)


def test_every_budget_of_a_sweep_and_the_network_that_max_drop_checks_are_distilled(trained, data):
    swept = search(trained, data, sweep=[0.2, 0.1], distill_samples=3000, **FAST)
    assert [result.after["distillation"]["kept"] for result in swept.sweep] == [True, True]
    x, y = blobs(1000, seed=5)
    result = search(trained, data, validation=(x, y), max_drop=5, distill_samples=3000, **FAST)
    assert result.after["distillation"]["kept"] and counted_macs(result.model, x) < counted_macs(trained, x) / 2


def test_ctrl_c_while_a_run_is_extended_keeps_its_distilled_result(trained, data, tmp_path, monkeypatch):
    first = search(trained, data, 0.1, distill_samples=3000, out=tmp_path, **FAST)
    monkeypatch.setattr("agents.run.folder.TensorBoardLogger.record", lambda *given: None)
    monkeypatch.setattr("agents.searching.Interrupt.__enter__", lambda self: setattr(self, "requested", True))
    extended = search(trained, data, resume=tmp_path, episodes=3, quiet=True)
    assert first.after["distillation"]["kept"] and same_weights(extended.model, first.model)


def masked_mean(self, x, mask):
    return self.last((self.first(x).relu() * mask).sum(1) / mask.sum(1))


def with_state(self, x, mask):
    hidden, state = self.rnn(x)
    return masked_mean(self, hidden, mask), state


@pytest.mark.parametrize("forward", [masked_mean, with_state, lambda self, x, mask: masked_mean(self, x, mask).half()])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_masks_unbatched_outputs_half_precision_and_the_callers_mode_do_not_stop_it(forward, mode):
    model = Net(forward, first=nn.Linear(6, 32), rnn=nn.GRU(6, 6, 2, batch_first=True), last=nn.Linear(32, 3))
    inputs = torch.randn(100, 5, 6), torch.ones(100, 5, 1, dtype=torch.bool)
    with mode():
        result = search(model.eval(), (inputs,), "params=0.9", reward="divergence", **FAST)
    assert result.after["distillation"]["samples"] == 64 and 0 < result.after["divergence"] < 1


def test_distill_samples_needs_the_distillation(trained, data):
    with pytest.raises(InputError, match="no effect with the recovery refit"):
        search(trained, data, recovery="refit", distill_samples=100)
