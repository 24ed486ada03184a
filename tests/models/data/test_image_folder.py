import shutil
import struct
import tracemalloc
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms

from models.data.image_files import read_image
from models.data.image_folder import AllImages, Folder, assume_bit_depth, common_size, find_folders
from models.errors import BitDepthWarning, LoadError, SkippedImageWarning
from models.loading.sources import _timm_preprocessing

X = np.random.default_rng(0).integers(256, size=(12, 8, 8), dtype=np.uint8)


def save_image(path, size=(6, 4)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (200, 100, 50)).save(path, "PNG")


def test_a_class_missing_from_a_split_shifts_no_label_and_hidden_files_are_ignored(tmp_path):
    for name in ("train/cat/1.png", "train/dog/2.PNG", "train/émeu/deep/3.png", "test/émeu/4.png"):
        save_image(tmp_path / name)
    save_image(tmp_path / "train/.ipynb_checkpoints/5.png")
    (tmp_path / "train/cat/.DS_Store").touch()
    train, validation, test = find_folders(tmp_path)
    assert train.classes == ("cat", "dog", "émeu") and validation is None
    assert [label for _, label in train.sample(10, seed=0)] == [0, 1, 2]
    assert [label for _, label in AllImages(test, lambda file: read_image(file, 3))] == [2]


def test_the_memory_of_a_draw_does_not_grow_with_the_folder(tmp_path):
    peaks = []
    for count in (300, 6000):
        (tmp_path / str(count)).mkdir()
        for number in range(count):
            (tmp_path / str(count) / f"{number}.pgm").write_bytes(b"P5 1 1 255 0")
        folder = Folder(tmp_path / str(count), ())
        tracemalloc.start()
        files = folder.sample(100, seed=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(files) == 100 and files == folder.sample(100, seed=0) != folder.sample(100, seed=1)
    assert peaks[1] < 1.5 * peaks[0]


def test_an_unbalanced_draw_keeps_the_class_proportions_and_is_the_same_for_a_relative_path(tmp_path, monkeypatch):
    y = np.array([0] * 36 + [1] * 4)
    for number, label in enumerate(y):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.fromarray(X[0]).save(tmp_path / str(label) / f"{number}.png")
    monkeypatch.chdir(tmp_path)
    outside, inside = (find_folders(path)[0].sample(10, 0, balanced=False) for path in (tmp_path, Path(".")))
    assert [label for _, label in outside] == [0] * 9 + [1]
    assert [Path(file).name for file, _ in outside] == [Path(file).name for file, _ in inside]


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
        assert [label for _, label in AllImages(test, lambda file: read_image(file, 3))] == [0] * 6 + [1] * 6


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(32, 32), (24, 40)])
def test_resizing_matches_timm(mode, size):
    from timm.data import create_transform

    pixels, config = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8), {"crop_pct": 0.9}
    config |= {"input_size": (3, *size), "crop_mode": mode, "interpolation": "bicubic"}
    for sides in [(120, 90), (49, 98), (77, 103), (161, 53)]:
        image = Image.fromarray(pixels).resize(sides, Image.Resampling.BICUBIC)
        ours = _timm_preprocessing(config)(transforms.functional.pil_to_tensor(image))
        torch.testing.assert_close(ours, create_transform(**config)(image), atol=0.04, rtol=0)


@pytest.mark.parametrize("bits", [8, 12])
def test_16_bit_files_with_fewer_bits_are_warned_of_and_read_with_their_depth(bits, tmp_path):
    file, values = str(tmp_path / "a.png"), X[0].astype(np.uint16) << (bits - 8)
    Image.fromarray(values).save(file)
    with pytest.warns(BitDepthWarning, match=f"--bit-depth {bits}"):
        assert assume_bit_depth([(file, 0)]) == 16
    assert np.array_equal(read_image(file, 1, bits)[0], X[0])
    Image.fromarray(values << 1).save(file)
    with pytest.raises(LoadError, match="raise --bit-depth"):
        read_image(file, 1, bits)


@pytest.mark.parametrize("names", ["train Val test", "Train valid Test", "training validation TESTING"])
def test_splits_are_found_under_their_usual_names(names, tmp_path):
    for name in names.split():
        save_image(tmp_path / name / "cat/1.png")
    assert [folder.path.name for folder in find_folders(tmp_path)] == names.split()
    save_image(tmp_path / "dev/cat/1.png")
    with pytest.raises(LoadError, match="same split"):
        find_folders(tmp_path)


def test_a_class_named_train_is_no_split(tmp_path):
    for name in ("Bus", "Train"):
        save_image(tmp_path / name / "1.png")
    assert find_folders(tmp_path)[0].classes == ("Bus", "Train")
    save_image(tmp_path / "Train/night/1.png")
    with pytest.raises(LoadError, match="may be a class"):
        find_folders(tmp_path)
    shutil.rmtree(tmp_path / "Train/night")
    (tmp_path / "Train").rename(tmp_path / "train")
    with pytest.raises(LoadError, match="may be a class"):
        find_folders(tmp_path)


@pytest.mark.parametrize("kind", ["L", "RGBA", "CMYK", "I;16", "I", "F", "P", "rotated"])
def test_every_image_mode_gives_the_same_pixels(kind, tmp_path):
    grey, file = X[0, :6], tmp_path / ("A.PNG" if kind == "rotated" else "A.TIFF")
    wide = {"I;16": grey.astype(np.uint16) * 257, "I": grey.astype(np.int32) * 257, "F": grey.astype(np.float32) / 255}
    if kind == "rotated":
        exif = Image.Exif()
        exif[0x0112] = 6
        Image.fromarray(np.rot90(grey)).save(file, exif=exif)
    else:
        (Image.fromarray(wide[kind]) if kind in wide else Image.fromarray(grey).convert(kind)).save(file)
    assert np.array_equal(read_image(str(file), 3, assume_bit_depth([(str(file), 0)])), np.stack([grey] * 3))
    assert common_size([(str(file), 0)]) == (6, 8)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_matches_pillow(orientation, suffix, tmp_path):
    exif, file = Image.Exif(), str(tmp_path / f"a.{suffix}")
    exif[0x0112] = orientation
    Image.fromarray(X[0, :6]).convert("RGB").save(file, exif=exif)
    with Image.open(file) as stored:
        expected = np.array(ImageOps.exif_transpose(stored))[..., 0]
    assert np.array_equal(read_image(file, 1)[0], expected) and common_size([(file, 0)]) == expected.shape


def test_the_orientation_is_applied_despite_another_malformed_tag(tmp_path):
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)  # a resolution as text
    Image.fromarray(X[0, :6]).save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    assert read_image(str(tmp_path / "a.jpg"), 1).shape == (1, 8, 6)


def test_a_damaged_image_is_named(tmp_path):
    (tmp_path / "a.jpg").write_text("no picture")
    with pytest.raises(LoadError, match=r"a\.jpg"):
        read_image(str(tmp_path / "a.jpg"), 3)


def test_nan_in_a_file_of_no_stated_depth_is_named(tmp_path):
    Image.fromarray(np.array([[np.nan, 200]], np.float32)).save(tmp_path / "a.tiff")
    with pytest.warns(BitDepthWarning, match="a.tiff holds NaN"):
        assert read_image(str(tmp_path / "a.tiff"), 1).flatten().tolist() == [0, 200]
