import argparse
import collections
import datetime
import fractions
import json
import pathlib
import re
import types

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn
from torchvision.models import DenseNet, MNASNet, VisionTransformer

from models.data.datasets import load_splits
from models.errors import LoadError
from models.loading.checkpoints import load_weights_, read_checkpoint
from models.loading.sources import load_network
from models.loading.zoo import ARCHITECTURES

RESNET20 = ARCHITECTURES["resnet20"]


class Trap:
    """Creates the file `path` if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def zeros(state):
    return {name: torch.zeros_like(tensor) for name, tensor in state.items()}


CHECKPOINTS = {
    "ema": lambda state: {"ema": state, "epoch": 3},
    "timm's ema": lambda state: {"state_dict_ema": prefixed("module.", state)},
    "averaged": lambda state: {"model_ema": {"n_averaged": torch.tensor(5), **prefixed("module.", state)}},
    "lightning": lambda state: {"state_dict": {**prefixed("model.", state), "loss.weight": torch.ones(3)}},
    "compiled in lightning": lambda state: {"state_dict": prefixed("net._orig_mod.", state)},
    "another attribute": lambda state: {"state_dict": {**prefixed("backbone.", state), "loss.weight": torch.ones(3)}},
    "compiled part": lambda state: {name.replace(".", "._orig_mod.", 1): t for name, t in state.items()},
    "half": lambda state: {"net": {name: t.half() if t.is_floating_point() else t for name, t in state.items()}},
    "lightning with an ema": lambda state: {
        "state_dict": prefixed("model.", state) | prefixed("model_ema.module.", zeros(state))
    },
    "another key": lambda state: {"G": state, "D": nn.Linear(2, 2).state_dict(), "G_ema": zeros(state), "step": 3},
    "nested": lambda state: {
        "networks": {"student": state},
        "opt": {"state": {0: {"step": torch.ones(())}}, "param_groups": []},
    },
    "foreign objects": lambda state: {
        "model": state,
        "history": collections.defaultdict(list, loss=[1.0]),
        "recent": collections.deque([1, 2]),
        "when": datetime.datetime.now(datetime.UTC),
        "options": types.SimpleNamespace(path=pathlib.PureWindowsPath("C:/data"), share=fractions.Fraction(1, 3)),
    },
    "numpy": lambda state: {
        "model": state,
        "best": np.float32(1),
        "curve": np.ones(3),
        "generator": np.random.RandomState(0).get_state(),
        "classes": np.array(["cat", "dog"]),
        "version": torch.__version__,
        "args": argparse.Namespace(a=1),
    },
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_common_checkpoint_layouts_give_the_same_weights(kind, tmp_path):
    state = load_network("vgg", None, None, None).model.state_dict()
    state = {name: tensor.half().to(tensor.dtype) for name, tensor in state.items()}
    torch.save(CHECKPOINTS[kind](state), tmp_path / "last.ckpt")
    model = ARCHITECTURES["vgg"].build(1, 10)
    load_weights_(model, read_checkpoint(tmp_path / "last.ckpt"))
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    built_in = load_network("vgg", tmp_path / "last.ckpt", None, None).model
    torch.testing.assert_close(built_in.state_dict(), state, atol=0, rtol=0)


def test_a_training_checkpoint_loads_and_sets_the_classes(tmp_path):
    model = RESNET20.build(3, 7)
    weights = {f"module._orig_mod.{k}": v for k, v in model.state_dict().items() if "num_batches" not in k}
    extras = {"best": np.float64(0.9), "args": argparse.Namespace(data=pathlib.Path("cifar"))}
    torch.save({"state_dict": weights, **extras}, tmp_path / "model.th")
    torch.testing.assert_close(RESNET20.load(read_checkpoint(tmp_path / "model.th")).state_dict(), model.state_dict())


def test_a_pickled_model_is_refused_and_the_suggested_conversion_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = nn.Linear(2, 2)
    torch.save(model, "whole.pt")
    with pytest.raises(LoadError) as refusal:
        read_checkpoint(tmp_path / "whole.pt")
    exec("\n".join(str(refusal.value).split("`")[1::2]), {"torch": torch})
    torch.testing.assert_close(read_checkpoint(tmp_path / "weights.pt").tensors, dict(model.state_dict()))
    torch.save(model.state_dict(), "newer.pt", pickle_protocol=4)
    with pytest.raises(LoadError, match="protocol 4 or 5"):
        read_checkpoint(tmp_path / "newer.pt")
    torch.save(prefixed("teacher.", model.state_dict()) | prefixed("student.", model.state_dict()), "both.pt")
    with pytest.raises(LoadError, match=r"under both teacher\. and student"):
        load_weights_(model, read_checkpoint(tmp_path / "both.pt"))


def test_a_pickle_is_never_run(tmp_path):
    torch.save({"state_dict": Trap(tmp_path / "ran")}, tmp_path / "model.pt")
    np.savez(tmp_path / "data.npz", x=np.array([Trap(tmp_path / "ran")]), y=[0])
    with pytest.raises(LoadError, match="pickled"):
        read_checkpoint(tmp_path / "model.pt")
    with pytest.raises(LoadError, match="not a readable"):
        load_splits(tmp_path / "data.npz")
    assert not (tmp_path / "ran").exists()


def test_another_networks_checkpoint_names_the_first_mismatches(tmp_path):
    torch.save(RESNET20.build(3, 10).state_dict(), tmp_path / "model.pt")
    with pytest.raises(LoadError, match=r"layer1.3.conv1.weight is missing.* and \d+ more"):
        ARCHITECTURES["resnet32"].load(read_checkpoint(tmp_path / "model.pt"))


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "a.npz"])
@pytest.mark.parametrize("content", [b"", b"not weights", b"PK\x03\x04 cut short"])
def test_a_damaged_file_is_named_in_the_error(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LoadError, match=name):
        (load_splits if name.endswith("npz") else read_checkpoint)(tmp_path / name)


def assert_loads(build, original, path):
    load_weights_(model := build(), read_checkpoint(path))
    torch.testing.assert_close(model.state_dict(), original.state_dict(), atol=0, rtol=0)


def test_code_beside_the_weights_is_not_run_and_does_not_stop_them(tmp_path):
    class Evaluated:
        def __reduce__(self):
            return eval, (f"open({str(tmp_path / 'ran')!r}, 'w')",)

    torch.save({"model": (model := nn.Linear(2, 2)).state_dict(), "hook": Evaluated()}, tmp_path / "a.pt")
    assert_loads(lambda: nn.Linear(2, 2), model, tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_shards_and_tied_weights_load(tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5, bias=False))
        model[2].weight = model[0].weight
        return model

    save_model(model := tied(), tmp_path / "whole.safetensors")
    assert_loads(tied, model, tmp_path / "whole.safetensors")
    files = {name: f"{number}.safetensors" for number, name in enumerate(model.state_dict())}
    for name, file in files.items():
        save_file({name: model.state_dict()[name]}, tmp_path / file)
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_loads(tied, model, index)
    assert_loads(tied, model, tmp_path)
    (tmp_path / "1.safetensors").unlink()
    with pytest.raises(LoadError, match=r"1\.safetensors, which is missing"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("build", "renamed"),
    [
        (lambda: DenseNet(4, (2, 2), 8), {r"(denselayer\d+\.(norm|conv))(\d)": r"\1.\3"}),
        (lambda: VisionTransformer(8, 4, 1, 2, 8, 8), {r"mlp\.0": "mlp.linear_1", r"mlp\.3": "mlp.linear_2"}),
        (lambda: MNASNet(0.1, 3), {}),
    ],
)
def test_torchvisions_published_layouts_load(build, renamed, tmp_path):
    state = dict((model := build()).state_dict())
    for old, new in renamed.items():
        state = {re.sub(old, new, name): tensor for name, tensor in state.items()}
    assert (state.keys() != model.state_dict().keys()) == bool(renamed)
    torch.save(state, tmp_path / "a.pth")
    assert_loads(build, model, tmp_path / "a.pth")


def test_extra_state_is_loaded_but_never_as_a_stand_in(tmp_path):
    class Tempered(nn.Linear):
        def get_extra_state(self):
            return None

        def set_extra_state(self, state):
            self.state = state

    model = Tempered(2, 2)
    torch.save(model.state_dict() | {"_extra_state": {"t": 2.0}}, tmp_path / "a.pt")
    load_weights_(model, read_checkpoint(tmp_path / "a.pt"))
    assert model.state == {"t": 2.0}
    torch.save(model.state_dict() | {"_extra_state": {"t": np.float64(2)}}, tmp_path / "a.pt")
    with pytest.raises(LoadError, match=r"_extra_state.*pickled objects"):
        load_weights_(model, read_checkpoint(tmp_path / "a.pt"))
