import io
import struct
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from amc_env import InputError, analyze
from models.data.datasets import load_splits
from models.data.image_folder import find_folders
from models.errors import LoadError


def test_oversized_inputs_are_refused_with_little_memory(tmp_path):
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
        load_splits(tmp_path / "huge.npz", max_samples=100)
    with pytest.raises(LoadError, match=r"huge\.png has over"):
        find_folders(tmp_path)[0].sample(1, 0)
    with pytest.raises(InputError, match="4,001 layers"):
        analyze(deep, torch.zeros(2, 2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25
