"""Whole searches on dicts, varying sizes and detectors, and what their run folders then export."""

import json
import runpy
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from agents import search
from amc_env import finetune, load_pruned, prune
from experiments import export
from experiments.cli.command import run_command
from tests.networks import Net, blobs, counted_macs

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
FAST = {"agent": "sensitivity", "quiet": True}


def to_onnx(run):
    assert run_command(export.main, [str(run), "--format", "onnx"]) == 0
    return onnxruntime.InferenceSession(run / "model.onnx")


def test_the_dict_recipe_exports_files_that_take_other_lengths(tmp_path, capsys):
    recipe = runpy.run_path(str(EXAMPLES / "dict_batches.py"))
    result = recipe["main"](str(tmp_path))
    assert "costs are stated for the shape 12" in "".join(capsys.readouterr())
    assert result.after["macs"] <= 0.6 * result.before["macs"] and result.after["divergence"] < 0.1
    session, program = to_onnx(tmp_path), torch.export.load(tmp_path / "model.pt2").module()
    assert {value.name: value.shape for value in session.get_inputs()} == {
        name: ["batch", "sequence"] for name in ("input_ids", "attention_mask")
    }
    batch = recipe["collate"]([torch.randint(1, 50, (length,)) for length in (30, 7, 19)])
    expected = result.model(**batch).logits
    torch.testing.assert_close(program(**batch)["logits"], expected)
    torch.testing.assert_close(
        torch.from_numpy(session.run(None, {k: v.numpy() for k, v in batch.items()})[0]), expected
    )


def test_the_detector_recipe_gives_a_whole_detector_that_detects_trains_and_reloads(tmp_path, capsys):
    recipe = runpy.run_path(str(EXAMPLES / "torchvision_detector.py"))
    result, printed = recipe["main"](str(tmp_path)), "".join(capsys.readouterr())
    torch.manual_seed(0)
    original, (images, targets) = recipe["build"]().eval(), next(iter(recipe["loader"]()))
    assert result.parts == ["backbone", "rpn.head", "roi_heads.box_head", "roi_heads.box_predictor"]
    assert "Parts: backbone, rpn.head" in printed and "a program for each part" in printed
    assert sorted(file.name for file in tmp_path.glob("*.pt2")) == sorted(f"part-{name}.pt2" for name in result.parts)
    widest = [images[2]]
    assert result.after["macs"] == counted_macs(result.model, widest) <= 0.6 * counted_macs(original, widest)

    torch.testing.assert_close(load_pruned(recipe["build"](), tmp_path).eval()(images), result.model(images))
    backbone = torch.export.load(tmp_path / "part-backbone.pt2").module()
    torch.testing.assert_close(backbone(images[1][None]), result.model.backbone(images[1][None]))
    tuned = finetune(result.model, recipe["loader"](), original, epochs=1, quiet=True, out=tmp_path / "tuned")
    assert json.loads((tmp_path / "tuned/epochs.jsonl").read_text().splitlines()[1])["loss"] > 0
    sum(tuned.train()(images, targets).values()).backward()
    assert all(parameter.grad is not None for parameter in tuned.parameters())


def test_images_of_different_sizes_are_scored_at_their_own_sizes(trained):
    x, y = blobs(120, seed=4)
    scenes = [
        (image[:, : 5 + index % 4, index % 3 :], int(label))
        for index, (image, label) in enumerate(zip(x, y, strict=True))
    ]

    def accuracy(model, samples):
        return sum(int(model(image[None]).argmax()) == label for image, label in samples) / len(samples)

    result = search(trained, DataLoader(scenes[:60]), validation=scenes[60:90], test=scenes[90:], **FAST)
    for metrics, model in ((result.before, trained), (result.after, result.model)):
        assert metrics["validation_accuracy"] == pytest.approx(accuracy(model, scenes[60:90]))
        assert metrics["test_accuracy"] == pytest.approx(accuracy(model, scenes[90:]))


class Tagger(nn.Module):
    """Time first inside, and at its output."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 32), nn.Linear(32, 3)

    def forward(self, x, attention_mask):
        return self.down(self.up(x.transpose(0, 1)).relu())


def test_what_the_padding_holds_changes_nothing():
    model, x, mask = Tagger(), torch.randn(200, 6, 4), torch.arange(6) < torch.arange(200)[:, None] % 5 + 2
    results = [search(model, (x.masked_fill(~mask[..., None], value), mask), **FAST) for value in (0, 50)]
    assert results[0].after["divergence"] == pytest.approx(results[1].after["divergence"], rel=1e-3)
    torch.testing.assert_close(*(result.model.state_dict() for result in results))
    unmasked = prune(model, (x, mask), 0.5, data=(x.masked_fill(~mask[..., None], 50), torch.ones_like(mask)))
    assert not torch.allclose(unmasked.down.bias, results[0].model.down.bias, atol=1e-3)


def test_a_recurrent_network_that_ends_in_squeeze_exports_for_any_length(tmp_path):
    model = Net(
        lambda s, x: s.head(s.gru(x)[0][:, -1]).squeeze(), gru=nn.GRU(3, 16, batch_first=True), head=nn.Linear(16, 1)
    )
    result, x = search(model, torch.randn(100, 4, 3), out=tmp_path, **FAST), torch.randn(3, 9, 3)
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), result.model(x))
    torch.testing.assert_close(torch.from_numpy(to_onnx(tmp_path).run(None, {"input": x.numpy()})[0]), result.model(x))


def test_a_run_of_the_first_analysis_resumes_with_its_own_groups(tmp_path, monkeypatch):
    layers = {"a": nn.Linear(3, 16), "b": nn.Linear(16, 4), "rnn": nn.RNN(4, 4, batch_first=True)}
    model, x = Net(lambda s, x: s.rnn(s.b(s.a(x).relu()))[0], **layers), torch.randn(64, 2, 3)
    with monkeypatch.context() as patch:
        patch.setattr("agents.run.location.NEWEST_ANALYSIS", 1)
        search(model, x, 0.9, agent="random", episodes=1, recovery="refit", out=tmp_path, quiet=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - {"analysis"}}))
    assert [group["name"] for group in search(model, x, episodes=2, resume=tmp_path, quiet=True).groups] == ["a"]


def test_a_network_that_assigns_to_a_slice_is_distilled():
    def forward(s, x):
        y = s.b(s.a(x).relu()) * 2
        y[:, :2] = y[:, :2] + 1
        return y

    result = search(Net(forward, a=nn.Linear(6, 16), b=nn.Linear(16, 4)), torch.randn(100, 6), **FAST)
    assert result.after["distillation"]["samples"] == 64


def test_a_branch_on_the_size_fixes_the_onnx_files_size(tmp_path):
    model = Net(lambda s, x: s.b(s.a(x).relu()) * (2 if x.shape[1] % 2 else 1), a=nn.Linear(3, 8), b=nn.Linear(8, 2))
    search(model, torch.randn(40, 4, 3), recovery="refit", out=tmp_path, **FAST)
    assert to_onnx(tmp_path).get_inputs()[0].shape == ["batch", 4, 3]
