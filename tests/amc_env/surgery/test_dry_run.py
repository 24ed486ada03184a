"""Networks whose `forward` depends on widths, or on the module object itself, in ways that the trace does not show."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.prune import ln_structured

from agents import search
from amc_env import InputError, analyze, prune, shrink
from tests.networks import Net, calibrate_norms_, conv, head, images, unit

SHORT_SEARCH = {"quiet": True, "episodes": 3, "finalists": 1, "reward": "divergence"}


def zero_filters(layer, count):
    layer.weight.data[:count] = layer.bias.data[:count] = 0


def test_arithmetic_with_a_large_width_locks_the_group():
    model = Net(lambda s, x: s.b((h := s.a(x).relu()) / h.shape[-1] ** 0.5), a=nn.Linear(4, 2048), b=nn.Linear(2048, 3))
    assert "calculates with this width" in analyze(model, torch.randn(2, 4)).locked[0].lock


def branching():
    def forward(s, x):
        y = s.b(h := s.a(x).relu())
        return s.head(y + h if y.shape == h.shape else y)

    return Net(forward, a=conv(3, 8), b=conv(8, 32), head=head(32))


def test_no_pruned_network_takes_a_different_branch_from_the_original():
    model, x = branching(), images(200)
    assert prune(model, x, {"b": 0.25}).b.out_channels == 9
    with pytest.raises(InputError, match="width that the search chose for b"):
        search(model, x, 1.0, bounds={"a": (1, 1), "b": (0.25, 0.25)}, **SHORT_SEARCH)
    zero_filters(model.b, 24)
    torch.testing.assert_close(shrink(model, x)(x), model(x))


def test_a_forward_with_squeeze_never_gets_a_width_or_batch_of_one(tmp_path):
    def forward(s, x):
        return F.log_softmax(s.fc(F.adaptive_avg_pool2d(s.a(x).relu(), 1).squeeze()), dim=1)

    model, x = Net(forward, a=conv(3, 8), fc=nn.Linear(8, 3)), images(126)
    assert prune(model, x, 0.1)(x).shape == (126, 3)
    with pytest.raises(InputError, match=r"smallest reachable is macs=0\.25"):
        search(model, x, 0.15, **SHORT_SEARCH)
    data = x, model(x).argmax(1)
    result = search(model, data, 0.25, test=data, episode_images=1, out=tmp_path, **SHORT_SEARCH)
    assert result.before["test_accuracy"] == 1 and result.after["latencies"][0]["batch"] == 2


class Closures(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.head, self.features = unit(3, 8), conv(8, 8), head(8), {}
        self.stem = lambda x, first=self.a: self.b(first(x))
        self.b.register_forward_hook(lambda module, inputs, output: self.features.update(b=output))

    def forward(self, x):
        return self.head(self.stem(x) + self.features["b"].relu())


def test_lambdas_and_hooks_refer_to_the_pruned_copy():
    model, x = calibrate_norms_(Closures(), images()), images()
    model(x)
    before = copy.deepcopy(model.state_dict())
    pruned = prune(model, x, 0.5)
    pruned.train()(x).sum().backward()
    assert pruned.a[0].weight.grad.shape == (4, 3, 3, 3) and model.a[0].weight.grad is None
    assert (pruned.features["b"].shape[1], model.features["b"].shape[1]) == (4, 8)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_forward_with_side_effects_leaves_the_users_weights_and_generator_unchanged():
    def forward(s, x):
        if s.training:
            s.b.weight.data.mul_(0.5)
        return s.b((h := s.a(x).relu()) + torch.randn_like(h))

    model, x = Net(forward, a=conv(3, 8), b=conv(8, 3)).eval(), images()
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    prune(model, x, 0.5, data=x)
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("middle", [lambda s, y: y.sum(2), lambda s, y: s.depthwise(y).mean(2)])
def test_shrink_is_exact_at_another_input_size(middle):
    layers = {"a": nn.Conv1d(2, 8, 3), "depthwise": nn.Conv1d(8, 8, 3, padding=1, groups=8), "b": nn.Linear(8, 3)}
    model, longer = Net(lambda s, x: s.b(middle(s, s.a(x).sigmoid())), **layers), torch.randn(4, 2, 50)
    ln_structured(model.a, "weight", 0.5, 1, 0)
    torch.testing.assert_close(shrink(model, torch.randn(1, 2, 6))(longer), model(longer))


def test_rows_chosen_by_the_data_lock_only_their_own_layers():
    def forward(s, x):
        rows = s.b(s.a(x).relu())
        return rows + s.c(rows[rows[:, 0] > 0]).sum(0)

    model, x = Net(forward, a=nn.Linear(4, 8), b=nn.Linear(8, 3), c=nn.Linear(3, 3)), torch.randn(64, 4)
    assert prune(model, x, 0.5, data=x).a.out_features == 4


def test_a_layer_that_reads_a_mean_over_the_batch_is_cut_but_not_fitted():
    def forward(s, x):
        return s.b((h := s.a(x).relu()) + s.c(h.mean(0, keepdim=True)))

    model, x = Net(forward, a=nn.Linear(4, 8), b=nn.Linear(8, 3), c=nn.Linear(8, 8)), torch.randn(64, 4)
    assert prune(model, x, 0.5, data=x).c.weight.shape == (4, 4)


def test_a_dataclass_is_exported_as_a_dict(tmp_path):
    Prediction = dataclasses.make_dataclass("Prediction", ["scores"])
    model, x = Net(lambda s, x: Prediction(s.head(s.a(x).relu())), a=conv(3, 8), head=head(8)), images()
    result = search(model, x, out=tmp_path, **SHORT_SEARCH)
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(x)["scores"], result.model(x).scores)


def test_a_depthwise_layer_can_be_excluded_by_its_own_name():
    model = nn.Sequential(conv(3, 8), conv(8, 8, groups=8), conv(8, 16), nn.ReLU(), head(16))
    assert search(model, images(), 0.7, exclude=["1"], **SHORT_SEARCH).action_list[0] == 1
