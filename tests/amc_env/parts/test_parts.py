import json

import pytest
import torch
from torch import nn

from agents import search
from amc_env import InputError, analyze, load_pruned, prune
from tests.networks import Net, blobs, calibrate_norms_, conv, counted_macs, head, images, unit

FAST = {"agent": "sensitivity", "quiet": True}


def test_a_named_part_meets_its_own_budget_and_nothing_else_changes(trained, data, tmp_path):
    result = search(trained, data, 0.6, submodule="1", out=tmp_path, **FAST)
    features = trained[0](data[0][:2])
    assert result.before["macs"] == counted_macs(trained[1], features) and result.parts == ["1"]
    assert result.after["macs"] == counted_macs(result.model[1], features) <= 0.6 * result.before["macs"]
    before, after = trained.state_dict(), result.model.state_dict()
    assert all(torch.equal(after[name], before[name]) for name in before if not name.startswith("1."))
    assert result.after["validation_accuracy"] > 0.9
    x = blobs(5, seed=3)[0]
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), load_pruned(trained, tmp_path)(x))
    assert json.loads((tmp_path / "config.json").read_text())["submodule"] == ["1"]


def test_a_part_that_does_not_exist_is_refused(trained):
    with pytest.raises(InputError, match="no submodule 'backbone'"):
        analyze(trained, images(2), submodule="backbone")


def two_layers():
    return nn.Sequential(unit(3, 12), unit(12, 12))


def test_an_output_that_only_another_part_reads_is_cut_too():
    def forward(s, x):
        scores = s.head(s.body(x))
        return scores if scores.isfinite().all() else scores * 0

    model = calibrate_norms_(Net(forward, body=two_layers(), head=head(12)), images())
    analysis = analyze(model, images(2))
    assert analysis.parts == ("body", "head") and "test_parts.py" in str(analysis)
    assert prune(model, images(2), 0.5, data=images()).head[2].in_features == 6


def test_an_output_stays_whole_if_a_branch_that_was_not_taken_could_read_it():
    def forward(s, x):
        return (s.one if x.mean() > -1 else s.other)(s.body(x))

    model = calibrate_norms_(Net(forward, body=two_layers(), one=conv(12, 2), other=conv(12, 2)), images())
    pruned = prune(model, images(2), 0.5, data=torch.cat([images(), images(4) - 5]))
    assert pruned.body[0][0].out_channels == 6 and pruned(images(2) - 5).shape == (2, 2, 8, 8)


def test_a_network_that_needs_a_real_list_is_searched_and_timed():
    model = Net(lambda s, images: list(s.body(torch.stack(images))), body=two_layers()).eval()
    result = search(model, [(list(x), [{}] * 4) for x in images(32).split(4)], 0.7, recovery="refit", **FAST)
    assert result.parts == ["body"] and result.after["macs"] <= 0.7 * result.before["macs"]


def test_a_network_that_returns_a_list_is_traced_whole_if_its_parts_have_nothing_to_cut():
    model = Net(lambda s, x: list(s.b(s.a(x).relu())), a=conv(3, 8), b=conv(8, 2))
    assert [group.name for group in analyze(model, images(2)).groups] == ["a"]
