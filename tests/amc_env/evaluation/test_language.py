"""The language-model task, against transformers' own loss and the KL divergence over the whole vocabulary."""

import pytest
import torch
import transformers as hf

from agents import search
from amc_env import analyze, finetune, prune
from amc_env.evaluation.evaluator import Evaluator
from amc_env.evaluation.language import TOP_TOKENS, LanguageModel
from amc_env.problem.problem import build_evaluator
from amc_env.problem.setup import check_inputs
from amc_env.settings import ProblemSettings
from amc_env.surgery.folded import FoldedNetwork
from amc_env.tuning.features import last_features

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def network(model_class=hf.LlamaForCausalLM, vocabulary=40):
    torch.manual_seed(0)
    return model_class(model_class.config_class(**SIZES, vocab_size=vocabulary, initializer_range=0.3)).eval()


def text(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    mask = torch.arange(9) < torch.randint(4, 10, (count, 1), generator=generator)
    return {"input_ids": torch.randint(3, 40, (count, 9), generator=generator), "attention_mask": mask.long()}


@torch.no_grad()
def perplexity(model, inputs):
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    return float(model(**inputs, labels=labels).loss.exp())


@pytest.mark.parametrize(("vocabulary", "tolerance"), [(40, 1e-3), (100, 0.1)])
def test_the_divergence_is_the_kl_divergence_of_the_real_tokens(vocabulary, tolerance):
    model = network(vocabulary=vocabulary)
    validation = check_inputs(model, text(40), ProblemSettings()).splits.validation
    pruned, inputs = prune(model, text(2), 0.75), validation.samples.kwargs
    with torch.no_grad():
        ours, theirs = (each(**inputs).logits[inputs["attention_mask"] == 1].log_softmax(1) for each in (pruned, model))
    exact = float(torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True))
    assert validation.score_module(pruned, torch.device("cpu")).divergence == pytest.approx(exact, rel=tolerance)
    assert max(each[0, 0].numel() for each in validation.reference) <= TOP_TOKENS


def test_a_network_that_sees_later_tokens_is_no_language_model():
    task = check_inputs(network(hf.BertForMaskedLM), text(20), ProblemSettings()).splits.validation.task
    assert not isinstance(task, LanguageModel)


def test_texts_of_one_token_do_not_hide_a_language_model():
    data = text(20)
    data["attention_mask"][1:, 1:] = 0
    setup = check_inputs(network(), data, ProblemSettings(), validation=data)
    assert isinstance(setup.splits.validation.task, LanguageModel)


@torch.no_grad()
def test_an_encoders_mask_does_not_count_a_decoders_padding():
    torch.manual_seed(0)
    model = hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=40, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    )
    data = text(20) | {f"decoder_{name}": values for name, values in text(20, seed=1).items()}
    validation = check_inputs(model.eval(), data, ProblemSettings(budget=0.9), validation=data).splits.validation
    is_real = data["decoder_attention_mask"][:, 1:] == 1
    loss = torch.nn.functional.cross_entropy(
        model(**data).logits[:, :-1][is_real], data["decoder_input_ids"][:, 1:][is_real]
    )
    assert validation.task.perplexity(validation.reference) == pytest.approx(float(loss.exp()), rel=1e-3)


def test_the_distilled_features_are_the_input_of_the_vocabularys_layer():
    program = analyze(network(vocabulary=4096), text(2)).program
    (name,) = last_features(FoldedNetwork(program))
    assert [use.module for use in program.trace.consumers[name]] == ["lm_head"]


def test_a_search_reports_perplexities_and_its_result_trains():
    model, test = network(vocabulary=4096), text(10, seed=1)
    result = search(model, text(120), 0.98, test=test, agent="sensitivity", distill_samples=128, quiet=True)
    assert result.before["test_perplexity"] == pytest.approx(perplexity(model, test), rel=1e-3)
    assert result.after["test_perplexity"] == pytest.approx(perplexity(result.model, test), rel=1e-3)
    assert "failure" not in result.after["distillation"]

    cut = prune(model, text(2), 0.5)
    tuned = finetune(cut, text(120), teacher=model, epochs=2, batch_size=16, quiet=True)
    with torch.no_grad():
        before, after = (torch.dist(*(each(**test).logits.softmax(2) for each in (x, model))) for x in (cut, tuned))
    assert after < before


def test_a_rough_probe_repairs_a_cut_from_the_gram_matrix_alone():
    model = network()
    mlp = model.model.layers[0].mlp
    for layer in (mlp.gate_proj, mlp.up_proj):
        layer.weight.data[16:] = layer.weight[:16]
    evaluator = build_evaluator(setup := check_inputs(model, text(200), ProblemSettings()))
    halved = [d.size // (1 + d.name.startswith("model.layers.0.mlp")) for d in setup.analysis.decisions]
    plan, uncorrected = evaluator.pruner.plan(halved), Evaluator(model, evaluator.pruner, setup.splits, refits=False)
    assert (
        evaluator.map([plan], "probe", is_rough=True)[0].divergence
        < 0.01 * uncorrected.map([plan], "probe")[0].divergence
    )
