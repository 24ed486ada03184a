"""A tiny transformer through the features that were built for convolutions."""

import pytest
import torch
import transformers as hf
from torch import nn

from agents import search
from amc_env import analyze, finetune, load_pruned, prune, shrink
from amc_env.errors import InputError
from amc_env.problem import defaults
from amc_env.problem.setup import check_inputs
from amc_env.settings import ProblemSettings, TuningSettings
from amc_env.surgery.folded import FoldedNetwork
from amc_env.tuning.features import last_features
from amc_env.tuning.preparation import TuningSetup

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def bert():
    torch.manual_seed(0)
    return hf.BertForSequenceClassification(hf.BertConfig(**SIZES, vocab_size=30, initializer_range=0.3)).eval()


def sentences(count, length=8):
    generator = torch.Generator().manual_seed(length)
    mask = torch.arange(length) < torch.randint(3, length + 1, (count, 1), generator=generator)
    return {"input_ids": torch.randint(30, (count, length), generator=generator), "attention_mask": mask.long()}


def shapes(model):
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def test_a_useless_attention_is_dropped_and_the_run_holds_that(tmp_path):
    model, other = bert(), sentences(3, length=5)
    for parameter in model.bert.encoder.layer[0].attention.output.dense.parameters():
        nn.init.zeros_(parameter)
    result = search(model, sentences(200), 0.73, agent="sensitivity", recovery="refit", out=tmp_path, quiet=True)
    assert result.dropped == ["bert.encoder.layer.0.attention.self"]
    assert result.after["divergence"] < 0.01
    expected = result.model(**other).logits
    torch.testing.assert_close(load_pruned(bert(), tmp_path)(**other).logits, expected)
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(**other)["logits"], expected)
    page = (tmp_path / "report.html").read_text()
    assert "heads dropped" in page and "of 4 heads" in page


def test_gradual_pruning_ends_with_the_same_heads_and_sublayers():
    model, data = bert(), sentences(40)
    first, second = (group.name for group in analyze(model, data).groups if group.has_heads)
    pruned = prune(model, data, {first: 0, second: 0.5})
    tuned = finetune(pruned, data, teacher=model, gradual=True, epochs=1, batch_size=4, quiet=True)
    assert shapes(tuned) == shapes(pruned)


def test_shrink_removes_a_masked_head():
    model, data = bert(), sentences(4)
    model.bert.encoder.layer[1].attention.output.dense.weight.data[:, 4:8] = 0
    smaller = shrink(model, data)
    assert smaller.bert.encoder.layer[1].attention.self.num_attention_heads == 3
    torch.testing.assert_close(smaller(**data).logits, model(**data).logits)


@pytest.mark.parametrize("given", [{}, {"calibration_images": 90, "validation_images": 60}])
def test_a_costly_transformer_gets_fewer_samples_unless_they_are_given(given, monkeypatch):
    for name, value in (("TRANSFORMER_MACS", 1), ("MIN_CALIBRATION_TOKENS", 8 * 20), ("VALIDATION_TOKENS", 8 * 30)):
        monkeypatch.setattr(defaults, name, value)
    setup = check_inputs(bert(), sentences(200), ProblemSettings(**given))
    calibration, validation = given.values() or (20, 30)
    assert (len(setup.calibration), len(setup.splits.validation)) == (calibration, validation)
    assert len(setup.training_set) == 200 - validation


@pytest.mark.filterwarnings("ignore::amc_env.errors.NotPromisedWarning")
def test_an_accuracy_floor_takes_texts_of_different_lengths():
    model, batches = bert(), [sentences(150, length) for length in (5, 8)]
    with torch.no_grad():
        labelled = [batch | {"labels": model(**batch).logits.argmax(1)} for batch in batches]
    result = search(model, labelled, max_drop=20, agent="sensitivity", recovery="refit", quiet=True)
    assert result.after["macs"] < result.before["macs"]
    assert result.floor["drop"] <= 20


def test_a_head_that_reads_one_token_has_only_its_own_features_distilled():
    program = analyze(bert(), sentences(2)).program
    assert last_features(FoldedNetwork(program)) == [program.layer_named["classifier"].input]


def test_scarce_samples_go_to_the_calibration_and_none_is_in_both_splits():
    ids = torch.cartesian_prod(torch.arange(30), torch.arange(30))[:800]
    setup = check_inputs(bert(), {"input_ids": ids}, ProblemSettings(budget=0.8))
    calibration, validation = setup.calibration.tensors[0], setup.splits.validation.samples.tensors[0]
    assert len(validation) == defaults.MIN_LABELLED
    assert sorted(torch.cat([calibration, validation]).tolist()) == ids.tolist()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_transformer_is_fine_tuned_at_a_lower_rate_than_an_mlp(attention):
    def rate(model, data, **settings):
        return TuningSetup(model, data, model, TuningSettings(**settings)).settings.learning_rate

    model, mlp = bert(), nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3), nn.Softmax(1))
    model.set_attn_implementation(attention)
    assert rate(model, sentences(20)) == 0.001
    assert rate(model, sentences(20), learning_rate=0.01) == rate(mlp, torch.randn(20, 4)) == 0.01


def test_an_additive_mask_of_minus_infinity_is_searched_and_distilled():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)

        def forward(self, x, bias):
            return self.layer(x, src_key_padding_mask=bias)[:, 0]

    bias = torch.zeros(40, 8).masked_fill(sentences(40)["attention_mask"] == 0, -torch.inf)
    result = search(
        Masked().eval(), ((torch.randn(40, 8, 8), bias),), 0.8, agent="sensitivity", distill_samples=128, quiet=True
    )
    assert result.after["distillation"]["distilled"]["divergence"] < 0.5
    bias[3] = -torch.inf
    with pytest.raises(InputError, match="infinite values"):
        search(Masked().eval(), ((torch.randn(40, 8, 8), bias),), 0.8, quiet=True)


def test_a_lone_input_of_zero_and_minus_infinity_is_not_taken_for_a_mask():
    rows = torch.zeros(40, 8).masked_fill(torch.rand(40, 8) < 0.1, -torch.inf)
    with pytest.raises(InputError, match="infinite values"):
        search(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)), rows, quiet=True)
