"""Files that released versions wrote must keep working. stored/README.md says what each one is."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from agents import search
from agents.run.reading import read_run
from amc_env import finetune, load_pruned, prune
from experiments import apply, export
from experiments.cli.command import run_command
from tests import networks
from tests.stored.networks import INPUTS, Transformer, cnn, images, sentences, trained

STORED = Path(__file__).with_name("stored")
# For each folder, its unpruned network and the two samples behind its `outputs.json`.
ORIGINALS = {
    "format-1": (networks.small_resnet, networks.images(2)),
    "format-2": (networks.small_resnet, networks.images(2)),
    "interrupted-search": (cnn, images()[0][:2]),
    "interrupted-finetune": (cnn, images()[0][:2]),
    "transformer": (Transformer, sentences()[0][:2]),
}


def read_json(path):
    return json.loads(path.read_text())


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def shapes(model):
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def assert_gives_stored_outputs(model, name):
    expected = torch.tensor(read_json(STORED / name / "outputs.json"))
    torch.testing.assert_close(model(ORIGINALS[name][1]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ORIGINALS)
def test_pruned_weights_load_and_give_the_same_outputs(name):
    assert_gives_stored_outputs(load_pruned(ORIGINALS[name][0](), STORED / name).eval(), name)


@pytest.mark.parametrize("best", sorted(STORED.glob("*/best.json")), ids=lambda best: best.parent.name)
def test_a_run_ranks_its_result_first(best):
    assert read_run(best.parent).ranking()[0].action_list == read_json(best)["action_list"]


def test_the_exported_program_runs_and_converts_to_onnx(tmp_path):
    run = STORED / "interrupted-search"
    assert_gives_stored_outputs(torch.export.load(run / "model.pt2").module(), run.name)
    assert run_command(export.main, [str(run), "--opset", "17", "--out", str(tmp_path / "model.onnx")]) == 0


def test_an_interrupted_search_keeps_its_episodes_and_finishes(tmp_path):
    run = shutil.copytree(STORED / "interrupted-search", tmp_path / "run")
    played = (run / "episodes.jsonl").read_bytes()
    result = search(trained(cnn), images(), resume=run, quiet=True)
    assert (run / "episodes.jsonl").read_bytes().startswith(played)
    assert [line["episode"] for line in read_lines(run / "episodes.jsonl")] == list(range(8))
    assert not read_json(run / "best.json")["interrupted"]
    for episode in read_run(run).episodes:  # the old ones too, so that all are ranked alike
        samples = read_json(run / "config.json")["scored_samples"]
        assert episode.objective == pytest.approx(episode.accuracy - 2500 / samples * episode.divergence)
    assert networks.counted_macs(result.model, images()[0]) <= networks.counted_macs(cnn(), images()[0]) / 2


def test_an_interrupted_finetuning_ends_as_it_did_without_the_interruption(tmp_path):
    run = shutil.copytree(STORED / "interrupted-finetune", tmp_path / "run")
    pruned = load_pruned(cnn(), STORED / "interrupted-search").eval()
    options = {"precision": "float32", "augment": "none", "batch_size": 32, "quiet": True}
    finetune(pruned, images(), trained(cnn), 3, resume=run, **options)
    resumed, expected = (read_lines(run / name) for name in ("epochs.jsonl", "uninterrupted-epochs.jsonl"))
    assert resumed[:2] == expected[:2]
    assert resumed[2:] == [pytest.approx(line, rel=0.02) for line in expected[2:]]


def test_a_stored_agent_starts_a_search(tmp_path):
    stored = STORED / "interrupted-search/agent.safetensors"
    # Two episodes are too few for a gradient step, so the new run must save the weights that it was given.
    search(trained(cnn), images(), 0.4, start_from=stored, episodes=2, out=tmp_path, quiet=True)
    old, new = load_file(stored), load_file(tmp_path / "agent.safetensors")
    first = new["actor.mu.0.weight"]
    assert not first[:, 12:18].any()  # the measurements, which that agent did not observe
    new["actor.mu.0.weight"] = torch.cat([first[:, :12], 4 * first[:, 18:]], 1)
    assert all(torch.equal(new[name], old[name]) for name in old if name.startswith("actor."))


@pytest.mark.parametrize(("file", "rank"), [("top.json", 1), ("top.csv", 2)])
def test_an_exported_action_list_is_applied(file, rank, tmp_path):
    flags = ["--actions", STORED / "action-lists" / file, "--rank", rank, "--model", f"{STORED}/networks.py:cnn"]
    flags += ["--weights", INPUTS / "cnn.safetensors", "--data", INPUTS / "images.npz", "--out", tmp_path, "--quiet"]
    assert run_command(apply.main, list(map(str, flags))) == 0
    rows = csv.DictReader((STORED / "action-lists/top.csv").read_text().splitlines())
    expected = {row["group"]: int(row["width"]) for row in rows if row["rank"] == str(rank)}
    pruned = load_pruned(cnn(), tmp_path)
    assert {name: pruned.get_submodule(name).out_channels for name in expected} == expected


def test_a_transformers_run_and_action_list_mean_the_groups_that_it_had(tmp_path):
    """Its attention was locked. It must stay whole under this run, even once heads can be cut."""
    run = shutil.copytree(STORED / "transformer", tmp_path / "run")
    model, best = trained(Transformer), read_json(run / "best.json")
    assert shapes(prune(model, sentences()[0], best["action_list"])) == shapes(load_pruned(model, run))
    extended = search(model, sentences(), episodes=5, resume=run, quiet=True)
    assert [group["name"] for group in extended.groups] == ["mlp.1", "encoder.linear1"]
    assert shapes(extended.model.attention) == shapes(model.attention)
    assert len(read_lines(run / "episodes.jsonl")) == 5


def test_a_stored_run_or_action_list_without_a_recovery_means_the_refit(tmp_path, monkeypatch):
    monkeypatch.setattr("agents.selection.distilling.Distillation", lambda *given: pytest.fail("a distillation"))
    run = shutil.copytree(STORED / "interrupted-search", tmp_path / "run")
    search(trained(cnn), images(), resume=run, quiet=True)
    flags = ["--actions", STORED / "action-lists/top.csv", "--model", f"{STORED}/networks.py:cnn", "--quiet"]
    flags += ["--weights", INPUTS / "cnn.safetensors", "--data", INPUTS / "images.npz", "--out", tmp_path / "applied"]
    assert run_command(apply.main, list(map(str, flags))) == 0
    assert [read_json(tmp_path / name / "config.json")["recovery"] for name in ("run", "applied")] == ["refit"] * 2
    assert read_json(run / "config.json")["divergence"] == "tensor"
