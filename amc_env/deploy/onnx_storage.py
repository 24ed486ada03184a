"""Saving an ONNX model. Protocol buffers end at 2 GB, so a larger model's weights go into a second file."""

import os
import tempfile
from pathlib import Path
from typing import Any

from amc_env.errors import InputError

MAX_BYTES = 2**31 - 2**26


def weight_bytes(proto: Any) -> int:
    return sum(len(tensor.raw_data) for tensor in proto.graph.initializer)


def is_large(proto: Any) -> bool:
    return weight_bytes(proto) > MAX_BYTES


def file_bytes(proto: Any) -> int:
    return weight_bytes(proto) if is_large(proto) else int(proto.ByteSize())


def save_onnx(path: Path, proto: Any) -> Path | None:
    """Write `path`, and return the path of the weights if they are stored beside it."""
    import onnx

    if not is_large(proto):
        onnx.save(proto, path, format="protobuf")
        return None
    weights = path.with_name(f"{path.name}.data")
    onnx.save(proto, path, format="protobuf", save_as_external_data=True, location=weights.name)
    onnx.load_external_data_for_model(proto, str(path.parent))  # saving took the weights out of `proto`
    return weights


def write_onnx(path: Path, proto: Any) -> Path | None:
    """`save_onnx`, with the model put in place last, so that an interrupted export leaves none."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        weights = save_onnx(Path(scratch, path.name), proto)
        if weights and (final := path.with_name(weights.name)).exists():
            raise InputError(f"{final} exists and is never overwritten: remove it, or give another --out")
        for file in filter(None, (weights, Path(scratch, path.name))):
            os.replace(file, path.with_name(file.name))
    return weights and path.with_name(weights.name)
