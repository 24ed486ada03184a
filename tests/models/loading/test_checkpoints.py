"""Files as people have them give the clean file's result, or a message that names the cause."""

import argparse
import io
import struct
import tracemalloc
import unicodedata
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn

from amc_env import InputError, analyze
from models.data.datasets import load_splits
from models.data.image_folder import AllImages, common_size, find_folders, read_image
from models.data.preprocessing import Preprocessing
from models.errors import LoadError, SkippedImageWarning
from models.loading.checkpoints import load_into, read_checkpoint
from models.loading.sources import load_network
from models.loading.zoo import ARCHITECTURES


def named(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


CHECKPOINTS = {
    "ema": lambda state: {"ema": state, "epoch": 3},
    "timm's ema": lambda state: {"state_dict_ema": named("module.", state)},
    "averaged": lambda state: {"model_ema": {"n_averaged": torch.tensor(5), **named("module.", state)}},
    "lightning": lambda state: {"state_dict": {**named("model.", state), "loss.weight": torch.ones(3)}},
    "compiled in lightning": lambda state: {"state_dict": named("net._orig_mod.", state)},
    "another attribute": lambda state: {"state_dict": {**named("backbone.", state), "loss.weight": torch.ones(3)}},
    "compiled part": lambda state: {name.replace(".", "._orig_mod.", 1): t for name, t in state.items()},
    "half": lambda state: {"net": {name: t.half() if t.is_floating_point() else t for name, t in state.items()}},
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
def test_checkpoints(kind, tmp_path):
    state = load_network("vgg", None, None, None).model.state_dict()
    state = {name: tensor.half().to(tensor.dtype) for name, tensor in state.items()}
    torch.save(CHECKPOINTS[kind](state), tmp_path / "last.ckpt")
    own = ARCHITECTURES["vgg"].build(1, 10)
    load_into(own, read_checkpoint(tmp_path / "last.ckpt"))
    torch.testing.assert_close(own.state_dict(), state, atol=0, rtol=0)
    built_in = load_network("vgg", tmp_path / "last.ckpt", None, None).model
    torch.testing.assert_close(built_in.state_dict(), state, atol=0, rtol=0)


def test_a_pickled_model_is_refused_with_lines_that_do_convert_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = nn.Linear(2, 2)
    torch.save(model, "whole.pt")
    with pytest.raises(LoadError) as refusal:
        read_checkpoint(tmp_path / "whole.pt")
    exec("\n".join(str(refusal.value).split("`")[1::2]), {"torch": torch})
    torch.testing.assert_close(read_checkpoint(tmp_path / "weights.pt").tensors, dict(model.state_dict()))
    torch.save(model.state_dict(), "newer.pt", pickle_protocol=4)
    with pytest.raises(LoadError, match="convert it"):
        read_checkpoint(tmp_path / "newer.pt")
    torch.save(named("teacher.", model.state_dict()) | named("student.", model.state_dict()), "both.pt")
    with pytest.raises(LoadError, match=r"under both teacher\. and student"):
        load_into(model, read_checkpoint(tmp_path / "both.pt"))


X, Y = np.random.default_rng(0).integers(256, size=(12, 8, 8), dtype=np.uint8), np.arange(12) % 3
ARRAYS = {
    "keras": {"x_train": X, "y_train": Y, "x_test": X[:4], "y_test": Y[:4]},
    "capitals": {"X": X[..., None], "y": Y[:, None]},
    "one-hot": {"images": X[:, None], "labels": np.eye(3, dtype=np.float32)[Y]},
    "unnamed": {"arr_0": X, "arr_1": Y.astype(np.float64)},
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_arrays(kind, tmp_path):
    np.savez_compressed(tmp_path / "data.npz", **ARRAYS[kind])
    splits = load_splits(tmp_path / "data.npz", most=100)
    assert np.array_equal(splits.train.x, X[:, None]) and splits.train.y.tolist() == Y.tolist()
    assert splits.validation is None and (len(splits.test.x) == 4 if kind == "keras" else splits.test is None)


@pytest.mark.parametrize("kind", ["L", "RGBA", "CMYK", "I;16", "I", "F", "P", "turned"])
def test_images(kind, tmp_path):
    grey, file = X[0, :6], tmp_path / ("A.PNG" if kind == "turned" else "A.TIFF")
    wide = {"I;16": grey.astype(np.uint16) * 257, "I": grey.astype(np.int32) * 257, "F": grey.astype(np.float32) / 255}
    if kind == "turned":
        exif = Image.Exif()
        exif[0x0112] = 6
        Image.fromarray(np.rot90(grey)).save(file, exif=exif)
    else:
        (Image.fromarray(wide[kind]) if kind in wide else Image.fromarray(grey).convert(kind)).save(file)
    assert np.array_equal(read_image(str(file), 3), np.stack([grey] * 3))
    assert common_size([(str(file), 0)]) == (6, 8)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_pillows(orientation, suffix, tmp_path):
    exif, file = Image.Exif(), str(tmp_path / f"a.{suffix}")
    exif[0x0112] = orientation
    Image.fromarray(X[0, :6]).convert("RGB").save(file, exif=exif)
    with Image.open(file) as stored:
        expected = np.array(ImageOps.exif_transpose(stored))[..., 0]
    assert np.array_equal(read_image(file, 1)[0], expected) and common_size([(file, 0)]) == expected.shape


def test_a_malformed_tag_beside_the_orientation(tmp_path):
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)  # a resolution as text
    Image.fromarray(X[0, :6]).save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    assert read_image(str(tmp_path / "a.jpg"), 1).shape == (1, 8, 6)


def test_a_draw_can_keep_the_classes_shares_and_is_the_same_from_inside_the_folder(tmp_path, monkeypatch):
    y = np.array([0] * 36 + [1] * 4)
    for number, label in enumerate(y):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.fromarray(X[0]).save(tmp_path / str(label) / f"{number}.png")
    monkeypatch.chdir(tmp_path)
    outside, inside = (find_folders(path)[0].sample(10, 0, balanced=False) for path in (tmp_path, Path(".")))
    assert [label for _, label in outside] == [0] * 9 + [1]
    assert [Path(file).name for file, _ in outside] == [Path(file).name for file, _ in inside]
    np.savez("data.npz", x=X[y.repeat(50)], y=y.repeat(50))
    monkeypatch.setattr("models.data.npz.KEPT_BYTES", 1)
    assert 0.05 < load_splits(Path("data.npz"), most=400, balanced=False).train.y.float().mean() < 0.15


def test_corrupt_images_are_named_and_skipped_and_accents_shift_no_label(tmp_path):
    for split, form in (("train", "NFC"), ("test", "NFD")):
        for name in ("ant", unicodedata.normalize(form, "émeu")):
            (tmp_path / split / name).mkdir(parents=True)
            for number in range(6):
                Image.fromarray(X[number]).resize((64, 64)).save(tmp_path / split / name / f"{number}.jpg")
    train, _, test = find_folders(tmp_path)
    clean, whole = train.sample(3, seed=0), (tmp_path / "train/ant/0.jpg").read_bytes()
    for split in ("train", "test"):
        for number, content in enumerate([b"", b"<html>", whole[:-200]] * 3):
            (tmp_path / split / "ant" / f"bad{number}.jpg").write_bytes(content)
    with pytest.warns(SkippedImageWarning, match=r"bad\d\.jpg"):
        assert train.sample(3, seed=0) == clean
        assert [label for _, label in AllImages(test, Preprocessing((0,), (1,)), 3)] == [0] * 6 + [1] * 6


def test_past_the_limits_the_refusal_takes_little_memory(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (10**9, 28, 28)})
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    png = io.BytesIO()
    Image.new("L", (1, 1)).save(png, "PNG")
    chunk = b"IHDR" + struct.pack(">II", 12_000, 12_000) + png.getvalue()[24:29]
    content = png.getvalue()[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + png.getvalue()[33:]
    (tmp_path / "huge.png").write_bytes(content)
    deep = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4001)))
    tracemalloc.start()
    with pytest.raises(LoadError, match=r"unpacks to 730\.2 GiB"):
        load_splits(tmp_path / "huge.npz", most=100)
    with pytest.raises(LoadError, match=r"huge\.png has over"):
        find_folders(tmp_path)[0].sample(1, 0)
    with pytest.raises(InputError, match="4,001 layers"):
        analyze(deep, torch.zeros(2, 2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25
