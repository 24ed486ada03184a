import json
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import amc_env
from experiments.cli.source import Source, load, load_source_network
from models.errors import LoadError
from models.loading import memory
from models.loading.hugging_face import Pretrained
from tests.experiments.test_commands import amc
from tests.tiny_transformers import SIZES, bert, build, save, tokens

REMOTE_CODE = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()
class OwnConfig(transformers.BertConfig):
    model_type = "own"
class OwnModel(transformers.BertForSequenceClassification):
    config_class = OwnConfig
"""


def edit_config(folder, **entries):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


def test_the_class_is_the_configs_in_float32_and_loading_is_silent(tmp_path, capfd):
    name = save(bert().bfloat16(), tmp_path)
    capfd.readouterr()
    model = load_source_network(Source(name)).model
    assert type(model) is transformers.BertForSequenceClassification and model.dtype == torch.float32
    assert capfd.readouterr() == ("", "")


def test_the_longest_text_fits_positions_that_start_after_the_padding(tmp_path):
    config = transformers.RobertaConfig(vocab_size=40, hidden_size=8, num_attention_heads=2, num_hidden_layers=1)
    model = transformers.RobertaModel(config).eval()
    length = Pretrained.open(save(model, tmp_path), trust_remote_code=False).max_length
    model(torch.full((1, length), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, length + 1), 5))


def test_a_model_warns_if_its_own_code_is_passed_over(tmp_path):
    name = save(bert(), tmp_path)
    edit_config(tmp_path, auto_map={"AutoModelForSequenceClassification": "own.BertForSequenceClassification"})
    with pytest.warns(UserWarning, match="--trust-remote-code"):
        Pretrained.open(name, trust_remote_code=False)


def test_remote_code_runs_only_with_the_flag_and_is_exported(tmp_path):
    folder, marker = tmp_path / "own", tmp_path / "ran"
    name = save(bert(), folder)
    (folder / "own.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForSequenceClassification": "own.OwnModel"}
    edit_config(folder, model_type="own", architectures=["OwnModel"], auto_map=auto_map)
    settings = {"model": name, "trust_remote_code": True}
    (tmp_path / "list.json").write_text(json.dumps({"settings": settings, "action_list": [1]}))
    assert amc("inspect", "--model", name) == amc("apply", "--actions", tmp_path / "list.json") == 2
    with pytest.raises(LoadError, match="--trust-remote-code"):
        load_source_network(Source(name))
    assert not marker.exists()

    model = load_source_network(Source(name, trust_remote_code=True)).model
    pruned = amc_env.prune(model, tokens(), {"bert.encoder.layer.0.intermediate.dense": 0.5})
    pruned.save_pretrained(tmp_path / "small")
    loaded = load_source_network(Source(f"hf:{tmp_path / 'small'}", trust_remote_code=True)).model
    assert type(model).__name__ == "OwnModel" and torch.equal(loaded(**tokens()).logits, pruned(**tokens()).logits)


@pytest.mark.parametrize("named_by", ["default", "config", "index"])
def test_pickled_weights_are_never_read(tmp_path, monkeypatch, named_by):
    name = save(model := bert(), tmp_path)
    (tmp_path / "model.safetensors").unlink()
    file = "adapter_model.bin" if named_by == "config" else "pytorch_model.bin"
    torch.save(model.state_dict(), tmp_path / file)
    if named_by == "config":
        edit_config(tmp_path, transformers_weights=file)
    elif named_by == "index":
        index = {"metadata": {}, "weight_map": dict.fromkeys(model.state_dict(), file)}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(torch, "load", None)
    with pytest.raises(LoadError, match="no weights in safetensors"):
        load_source_network(Source(name))


def test_a_model_too_large_is_refused_before_its_weights_are_read(tmp_path, monkeypatch):
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)  # 6.74 billion parameters
    monkeypatch.setattr(memory, "memory_bytes", lambda: 16 * 10**9)
    with pytest.raises(LoadError, match=r"6,738 million parameters.*about \d+\.\d GB.*has 16\.0 GB"):
        load_source_network(Source(f"hf:{tmp_path}"))


def test_bad_input_is_one_line(tmp_path, monkeypatch, capsys):
    name, data = save(bert(), tmp_path / "bert"), tmp_path / "a.csv"
    data.write_text("text,label\ngood,1\nbad,0\n")
    bert().save_pretrained(tmp_path / "bare")
    save(bert().bert, tmp_path / "headless")
    edit_config(tmp_path / "headless", architectures=["BertForSequenceClassification"])
    cases = {
        "no folder with a config.json": ["--model", f"hf:{tmp_path}", "--data", data],
        "has no tokenizer": ["--model", f"hf:{tmp_path / 'bare'}", "--data", data],
        "lacks 2 weights": ["--model", f"hf:{tmp_path / 'headless'}", "--data", data],
        "is text": ["--model", "resnet", "--data", data],
        "ships without data": ["--model", name],
        "takes 24 tokens": ["--model", name, "--data", data, "--max-length", 25],
        "--mean does not apply": ["--model", name, "--data", data, "--mean", 0.5],
        "--text-column does not apply": ["--model", "resnet", "--text-column", "text"],
        "pip install transformers": ["--model", name, "--data", data],
    }
    for message, flags in cases.items():
        capsys.readouterr()
        if "pip" in message:
            monkeypatch.setitem(sys.modules, "transformers", None)
        assert amc("search", *flags, "--out", tmp_path / "run") == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("processor", "settings"),
    [
        ("ViTImageProcessor", {"size": {"height": 32, "width": 32}}),
        ("BitImageProcessor", {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}),
    ],
)
def test_images_get_the_processors_values_and_the_configs_labels(tmp_path, processor, settings):
    model = build("ViTForImageClassification", **SIZES, image_size=32, patch_size=8, id2label={0: "Dog", 1: "Cat"})
    processor = getattr(transformers, processor)(**settings)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "vit")
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (50, 80, 3), np.uint8))
    (tmp_path / "images/cat").mkdir(parents=True)
    image.save(tmp_path / "images/cat/0.png")
    pixels, label = load(Source(f"hf:{tmp_path / 'vit'}", data=str(tmp_path / "images"))).train[0]
    assert label == 1
    torch.testing.assert_close(pixels, processor(image, return_tensors="pt").pixel_values[0], atol=0.02, rtol=0)
