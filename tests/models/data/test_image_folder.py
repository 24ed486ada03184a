import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from models.data.image_folder import AllImages, Folder, find_folders, read_image
from models.data.preprocessing import Preprocessing
from models.errors import LoadError


def put(path, size=(6, 4)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (200, 100, 50)).save(path, "PNG")


def test_a_class_missing_from_a_split_shifts_no_label_and_clutter_is_ignored(tmp_path):
    for name in ("train/cat/1.png", "train/dog/2.PNG", "train/émeu/deep/3.png", "test/émeu/4.png"):
        put(tmp_path / name)
    put(tmp_path / "train/.ipynb_checkpoints/5.png")
    (tmp_path / "train/cat/.DS_Store").touch()
    train, validation, test = find_folders(tmp_path)
    assert train.classes == ("cat", "dog", "émeu") and validation is None
    assert [label for _, label in train.sample(10, seed=0)] == [0, 1, 2]
    assert [label for _, label in AllImages(test, Preprocessing((0,), (1,)), 3)] == [2]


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


def test_resizing_is_torchvisions(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    image = Image.fromarray(pixels).resize((120, 90), Image.Resampling.BICUBIC)
    image.save(tmp_path / "a.png")
    theirs = transforms.Compose([transforms.Resize(36), transforms.CenterCrop(32), transforms.ToTensor()])(image)
    ours = Preprocessing((0,), (1,), (32, 32), 32 / 36)(read_image(str(tmp_path / "a.png"), 3))
    torch.testing.assert_close(ours, theirs, atol=2 / 255, rtol=0)


def test_a_damaged_image_is_named(tmp_path):
    (tmp_path / "a.jpg").write_text("no picture")
    with pytest.raises(LoadError, match=r"a\.jpg"):
        read_image(str(tmp_path / "a.jpg"), 3)
