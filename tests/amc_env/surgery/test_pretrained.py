import copy
import json
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import amc_env
from tests.tiny_transformers import VOCABULARY, bert, build, llama, save, tokens

UNEQUAL = {"model.embed_tokens": 0.75, "model.layers.0.self_attn.q_proj": 0, "model.layers.1.self_attn.q_proj": 0.5}
WITHOUT_THIS_PACKAGE = """
import sys
sys.modules.update(amc_env=None, agents=None, models=None, experiments=None)
import torch, transformers
folder, again, expected = sys.argv[1], sys.argv[2], torch.load(sys.argv[3])
for source in (folder, again):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True)
    assert torch.equal(model(expected["ids"]).logits, expected["logits"])
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.lm_head.in_features == 24
    assert torch.equal(model.generate(expected["ids"], max_new_tokens=5, do_sample=False), expected["generated"])
    model.save_pretrained(again)
generate = transformers.pipeline("text-generation", folder, trust_remote_code=True)
assert generate("good film", max_new_tokens=2)[0]["generated_text"].startswith("good film")
"""


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    save(llama(), folder := tmp_path_factory.mktemp("llama"), special_tokens=False)
    return amc_env.prune(AutoModelForCausalLM.from_pretrained(folder), tokens(), UNEQUAL)


def same_logits(one, other):
    return torch.allclose(one(**tokens()).logits, other(**tokens()).logits, atol=1e-5)


def test_the_folder_opens_without_this_package(pruned, tmp_path):
    assert type(pruned) is transformers.LlamaForCausalLM
    pruned.save_pretrained(tmp_path / "small")
    ids = tokens()["input_ids"]
    generated = pruned.generate(ids, max_new_tokens=5, do_sample=False, use_cache=False)
    torch.save({"ids": ids, "logits": pruned(ids).logits, "generated": generated}, tmp_path / "expected.pt")
    for file in (tmp_path / "small").iterdir():
        assert str(tmp_path.parent).encode() not in file.read_bytes()
    command = [sys.executable, "-c", WITHOUT_THIS_PACKAGE, "small", "again", "expected.pt"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_its_own_weights(pruned, tmp_path, copier):
    other = copier(pruned)
    other.model.norm.weight.data.mul_(2)
    other.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    assert same_logits(loaded, other) and not same_logits(loaded, pruned)


def test_a_model_is_freed_at_once_and_a_temporary_can_be_saved(pruned, tmp_path):
    other = copy.deepcopy(pruned)
    alive, save_pretrained = weakref.ref(other), other.save_pretrained
    del other
    assert alive() is None
    save_pretrained(tmp_path)
    assert same_logits(AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True), pruned)


def test_the_base_model_loads_and_saves_too(pruned, tmp_path):
    pruned.save_pretrained(tmp_path / "whole")
    pruned.model.save_pretrained(tmp_path / "base")
    for folder in ("whole", "base"):
        loaded = AutoModel.from_pretrained(tmp_path / folder, trust_remote_code=True)
        assert torch.equal(loaded(**tokens())[0], pruned.model(**tokens())[0])


def test_a_loaded_export_can_be_pruned_and_saved_again(tmp_path):
    model = build("GPT2LMHeadModel", n_embd=32, n_layer=2, n_head=4, vocab_size=len(VOCABULARY))
    for number, keep in enumerate([{"transformer.h.0.attn.c_attn": 0.5}, {"transformer.h.1.mlp.c_fc": 0}]):
        pruned = amc_env.prune(model, tokens(), keep)
        pruned.save_pretrained(tmp_path / f"step{number}")
        model = AutoModelForCausalLM.from_pretrained(tmp_path / f"step{number}", trust_remote_code=True)
    assert same_logits(model, pruned) and model.transformer.h[0].attn.c_attn.nf == 48


def test_the_stock_class_cannot_fill_a_dropped_sublayer_with_random_weights(tmp_path):
    pruned = amc_env.prune(bert(), tokens(), {"bert.encoder.layer.1.intermediate.dense": 0})
    pruned.save_pretrained(tmp_path)
    assert same_logits(AutoModelForSequenceClassification.from_pretrained(tmp_path, trust_remote_code=True), pruned)
    with pytest.raises(RuntimeError):
        AutoModelForSequenceClassification.from_pretrained(tmp_path, trust_remote_code=False)


def test_equal_layers_need_no_code(tmp_path):
    model = bert()
    for layer in model.bert.encoder.layer:
        for weight in (layer.intermediate.dense.weight, layer.intermediate.dense.bias, layer.output.dense.weight.T):
            weight.data[40:] = 0
    amc_env.shrink(model, tokens()).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["intermediate_size"] == 40
    assert same_logits(AutoModelForSequenceClassification.from_pretrained(tmp_path), model)
    assert not list(tmp_path.glob("*.py"))


def test_a_folder_that_would_load_wrongly_is_not_written(pruned, tmp_path):
    changed = copy.deepcopy(pruned)
    changed.model.layers[1].mlp.act_fn = torch.nn.Tanh()
    with pytest.raises(amc_env.InputError, match="outputs differ"):
        changed.save_pretrained(tmp_path / "small")
    assert list(tmp_path.iterdir()) == []
