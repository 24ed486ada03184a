"""How `--data` is read for networks without a Conv2d, and for the runs of the first release."""

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models import GoogLeNet

from amc_env import InputError
from experiments.cli import source
from experiments.cli.flags import Source
from experiments.cli.source import load_source_network, load_with_example, with_data
from models.data.preprocessing import Preprocessing
from models.errors import LoadError
from models.loading.sources import Network

VALUES = np.random.default_rng(0).integers(200, size=(6, 8, 8, 3))
ROWS, LABELS = VALUES[:, 0, :, 0], np.arange(6) % 2
TABLE, TOKENS = nn.Linear(8, 2), nn.Sequential(nn.Embedding(200, 2), nn.Flatten())


def read(tmp_path, model, version=2, bit_depth=None, **arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    flags = Source("net.py:build", data=str(tmp_path / "data.npz"), bit_depth=bit_depth)
    return with_data(flags, Network(model, Preprocessing((0.0,), (1.0,))), 6, 0, version=version).train[torch.arange(6)]


@pytest.mark.parametrize(
    ("model", "stored", "expected", "first_release"),
    [
        (nn.Flatten(), VALUES.astype(np.uint8), VALUES / 255, VALUES.transpose(0, 3, 1, 2) / 255),
        (TABLE, ROWS.astype(np.uint8), ROWS * 1.0, ROWS / 255),
        (TABLE, ROWS, ROWS * 1.0, ROWS),
        (TOKENS, ROWS, ROWS, ROWS),
        (TOKENS, ROWS.astype(np.uint8), ROWS, ROWS / 255),
    ],
)
def test_samples_keep_their_layout_and_only_pixels_are_scaled(model, stored, expected, first_release, tmp_path):
    for version, values in ((2, expected), (1, first_release)):
        x = read(tmp_path, model, version, x=stored)
        assert x.is_floating_point() == (values.dtype.kind == "f")
        np.testing.assert_allclose(x, values, rtol=1e-6)


@pytest.mark.parametrize("labels", [{"y": LABELS[None]}, {"targets": LABELS}, {"Label": LABELS[:, None]}])
def test_labels_are_found_under_their_usual_names_and_shapes(labels, tmp_path):
    assert read(tmp_path, TABLE, x=ROWS, **labels)[1].tolist() == LABELS.tolist()
    with pytest.raises(LoadError, match="label or target"):
        read(tmp_path, TABLE, x=ROWS, target=LABELS, label=1 - LABELS)


def test_an_array_of_12_bit_images_needs_its_depth(tmp_path):
    model, deep = nn.Conv2d(3, 2, 1), (VALUES << 4).astype(np.uint16)
    assert torch.equal(read(tmp_path, model, bit_depth=12, x=deep), read(tmp_path, model, x=VALUES.astype(np.uint8)))
    with pytest.raises(LoadError, match="--bit-depth"):
        read(tmp_path, model, x=deep)


def test_transform_input_is_printed_and_can_be_turned_off(tmp_path):
    torch.save(GoogLeNet(3, aux_logits=False, init_weights=False).state_dict(), tmp_path / "net.pt")
    np.savez(tmp_path / "data.npz", x=VALUES.astype(np.uint8))
    for is_off in (False, True):
        files = tmp_path / "net.pt", str(tmp_path / "data.npz")
        loaded = source.load(Source("torchvision:googlenet", *files, no_transform_input=is_off))
        assert loaded.model.transform_input is not is_off and f"transform_input={not is_off}" in loaded.notices[0][1]
    with pytest.raises(InputError, match="has no transform_input"):
        load_source_network(Source("resnet", no_transform_input=True))


def test_an_input_too_large_for_memory_is_refused_before_it_is_run(monkeypatch):
    network = Network(nn.Conv2d(3, 64, 1), Preprocessing((0.0,), (1.0,), (8192, 8192)))
    monkeypatch.setattr(source, "load_source_network", lambda flags: network)
    monkeypatch.setattr("models.loading.memory.memory_bytes", lambda: 10**10)
    with pytest.raises(LoadError, match=r"needs about 106 GB.*smaller --input-size"):
        load_with_example(Source("net.py:build"))


def test_a_run_of_the_first_release_keeps_its_resizing(tmp_path):
    """That release resized 207 x 500 to 231 x 560, where torchvision gives 232 x 560."""
    pixels = torch.randint(256, (3, 207, 500), dtype=torch.uint8)
    np.savez(tmp_path / "data.npz", x=pixels[None].numpy())
    network = Network(nn.Conv2d(3, 1, 1), Preprocessing((0.0,), (1.0,), (224, 224), 224 / 232), size_is_fixed=True)
    for version, height in ((1, 231), (2, 232)):
        resized = nn.functional.interpolate(pixels[None], (height, 560), mode="bilinear", antialias=True)[0]
        loaded = with_data(Source("net.py:build", data=str(tmp_path / "data.npz")), network, 1, 0, version=version)
        assert torch.equal(loaded.train[0], resized[:, (height - 224) // 2 :][:, :224, 168:392] / 255)
