import json

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from safetensors.torch import load_file

import agents
import amc_env
from agents.settings import SearchSettings
from amc_env.settings import TuningSettings
from experiments.cli.source import Source, load_source_network
from tests.experiments.test_commands import amc, best
from tests.networks import images, small_resnet
from tests.tiny_transformers import bert, llama, save, sentences, tokenizer, tokens

QUICK = ["--agent", "sensitivity", "--recovery", "refit", "--latency-batch", 2, "--allow-chance", "--quiet"]
TEST_TEXTS = sentences(20, seed=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    for split, texts in (("train", sentences(60)), ("test", TEST_TEXTS)):
        rows = "".join(f"x;{text};{'Positive' if 'good' in text else 'negative'}\n" for text in texts)
        (folder / f"{split}.csv").write_text(f"other;the text;verdict\n{rows}")
    data = ["--data", folder, "--text-column", "the text", "--label-column", "verdict", "--max-length", 7]
    assert amc("search", "--model", save(bert(), folder / "bert"), *data, *QUICK, "--out", folder / "run") == 0
    return folder / "run"


def test_the_export_gives_the_reported_accuracy_through_a_pipeline(run, tmp_path, capsys):
    out = tmp_path / "small"
    assert amc("export", run, "--format", "hf", "--out", out) == 0
    classify = transformers.pipeline("text-classification", str(out), trust_remote_code=True)
    labels = [answer["label"] for answer in classify(TEST_TEXTS, truncation=True, max_length=7)]
    correct = [(label == "POSITIVE") == ("good" in text) for label, text in zip(labels, TEST_TEXTS, strict=True)]
    assert np.mean(correct) == best(run)["after"]["test_accuracy"]
    assert classify.model.num_parameters() == best(run)["after"]["params"]

    reloaded = load_source_network(Source(f"hf:{out}")).model  # with no --trust-remote-code
    continued = load_source_network(Source(f"hf:{run.parent / 'bert'}", run)).model
    assert type(reloaded) is type(bert()) and torch.equal(reloaded(**tokens()).logits, continued(**tokens()).logits)
    assert amc("export", run, "--format", "hf", "--out", out) == 2 and "never overwritten" in capsys.readouterr().err


def test_a_text_run_is_resumed_applied_and_fine_tuned_from_what_it_stored(run, tmp_path, capsys):
    assert amc("search", "--resume", run, "--calibration-samples", 2000) == 0
    printed, cut = capsys.readouterr().out, sum(len(text.split()) > 5 for text in sentences(60))
    assert "Samples  " in printed and f"{cut} cut to 7 tokens" in printed and " of 4 heads" in printed

    assert amc("export", run, "--out", tmp_path / "list.csv") == 0
    assert amc("apply", "--actions", tmp_path / "list.csv", *QUICK[4:], "--out", tmp_path / "applied") == 0
    torch.testing.assert_close(*(load_file(each / "pruned.safetensors") for each in (run, tmp_path / "applied")))

    assert amc("finetune", run, "--epochs", 1, "--quiet", "--out", tmp_path / "tuned") == 0
    assert best(tmp_path / "tuned")["before"]["test_accuracy"] == best(run)["before"]["test_accuracy"]


def test_the_int8_file_takes_the_tokenizers_output(run, capsys):
    assert amc("export", run, "--format", "onnx", "--int8") == 0 and "test accuracy" in capsys.readouterr().out
    inputs = tokenizer()(TEST_TEXTS[:4], padding=True, return_tensors="pt")
    (logits,) = onnxruntime.InferenceSession(run / "model-int8.onnx").run(
        None, {k: v.numpy() for k, v in inputs.items()}
    )
    np.testing.assert_allclose(logits, amc_env.load_pruned(bert(), run)(**inputs).logits.detach(), atol=0.3)


def test_a_stock_config_search_from_python_exports_with_no_code(tmp_path):
    settings = {"stock_config": True, "agent": "random", "episodes": 4, "finalists": 1, "recovery": "refit"}
    data = tokens(48)
    result = agents.search(
        llama(num_hidden_layers=3), data, 0.35, out=tmp_path, latency_batch=2, quiet=True, **settings
    )
    for line in (tmp_path / "episodes.jsonl").read_text().splitlines():
        embedding, *widths = json.loads(line)["widths"]
        assert embedding == 32 and len({*zip(widths[::2], widths[1::2], strict=True)} - {(0, 0)}) == 1
    assert amc("export", tmp_path, "--format", "hf") == 0
    loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "hf")
    assert loaded.num_parameters() == result.after["params"] and not list(tmp_path.glob("hf/*.py"))
    torch.testing.assert_close(loaded(**data).logits, result.model(**data).logits)


def test_a_stock_config_drops_whole_layers_or_says_why_it_cannot():
    env = amc_env.PruningEnv(bert(), tokens(16), 0.4, stock_config=True)
    env.reset()
    *_, info = [env.step(np.ones(1)) for _ in env.groups][-1]
    assert info["widths"][1] == 4 and info["widths"][3:5] == [0, 0]  # BERT's config derives the size of a head
    with pytest.raises(amc_env.InputError, match="out of reach with --stock-config"):
        amc_env.PruningEnv(bert(), tokens(16), 0.1, stock_config=True)
    with pytest.raises(amc_env.InputError, match="needs a whole transformers model"):
        amc_env.PruningEnv(small_resnet(), images(16), stock_config=True)


def test_counts_of_samples_have_two_names(capsys):
    settings = SearchSettings.from_keywords(max_drop=1, validation_samples=9, episode_samples=3, episode_images=3)
    assert (settings.describe()["validation_images"], settings.episode_images) == (9, 3)
    assert TuningSettings.from_keywords(validation_samples=9).validation_images == 9
    assert amc("search", "--model", "resnet", "--episode-samples", 3, "--episode-images", 4) == 2
    assert "give only one" in capsys.readouterr().err
    with pytest.raises(amc_env.InputError, match="give only one"):
        amc_env.prune(small_resnet(), images(2), 0.5, calibration_samples=8, calibration_images=2000)
