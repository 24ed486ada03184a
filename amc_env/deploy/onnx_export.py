"""An ONNX file that is fit to ship: checked against the module, and with its preprocessing inside."""

import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from amc_env.base.files import FORMAT
from amc_env.data.batch import Inputs, as_tuple, count, split
from amc_env.deploy.onnx_file import names, session, to_onnx
from amc_env.errors import InputError, first_line
from amc_env.graph.export import TRACED_BATCH, as_arguments, output_tensors, run_example, suppress_output
from amc_env.surgery.dry_run import outputs_match

METADATA_KEY = "amc_prune"
QUANTISING_BATCH = 16
# Activations' ranges settle long before the refit's sums do.
QUANTISING_SAMPLES = 512


def checked_onnx(model: nn.Module, example: Inputs, opset: int | None, batch: int | None) -> Any:
    """The `ModelProto`, for this `batch` or for any, once ONNX Runtime has given the module's outputs with it."""
    proto = to_onnx(model, as_arguments(example, batch or TRACED_BATCH), opset, free_batch=batch is None)
    run, generator = session(proto.SerializeToString()), torch.Generator().manual_seed(0)
    for size in [batch] if batch else [1, TRACED_BATCH + 1]:
        for noise in (torch.randn, torch.rand):  # a network that begins with a logarithm takes no negative numbers
            blank = as_arguments(example, size)
            arguments = tuple(noise(x.shape, generator=generator) if x.is_floating_point() else x for x in blank)
            expected = output_tensors(run_example(model, arguments))
            if outputs_match(expected, expected):
                break
        try:
            outputs = [torch.from_numpy(output) for output in run(*(x.numpy() for x in arguments))]
            cause = None if outputs_match(expected, outputs) else "its outputs differ"
        except Exception as error:  # the runtime's errors share no base class
            cause = first_line(error)[:120]
        if cause:
            raise InputError(
                f"the ONNX file fails its check at batch {size} ({cause}), and is not written: "
                "try --batch N or another --opset, or use the pt2 format"
            )
    return proto


def with_description(proto: Any, description: Mapping[str, Any]) -> bytes:
    """The whole description as JSON, and each fact of its `input` under a key of its own, for viewers."""
    import onnx

    facts = {key: json.dumps(value) for key, value in description["input"].items() if value is not None}
    onnx.helper.set_model_props(proto, {METADATA_KEY: json.dumps({**description, "format": FORMAT}), **facts})
    return bytes(proto.SerializeToString())


def as_function(content: bytes, batch: int | None) -> Callable[..., list[Tensor]]:
    """The file as a function of tensors. One with a fixed `batch` is fed in parts, the last padded."""
    run = session(content, torch.get_num_threads())

    def function(*arguments: Tensor) -> list[Tensor]:
        parts = [run(*(x.numpy() for x in some)) for some in _batches(arguments, batch or len(arguments[0]))]
        return [torch.from_numpy(np.concatenate(pieces))[: len(arguments[0])] for pieces in zip(*parts, strict=True)]

    return function


def quantise(proto: Any, samples: Inputs, batch: int | None) -> Any:
    """ONNX Runtime's static quantisation: int8 weights with a scale for each channel, and uint8 activations."""
    import onnx
    from onnxruntime import quantization

    wanted = {value.name for value in proto.graph.input}
    some = tuple(x[:QUANTISING_SAMPLES] for x in as_tuple(samples))
    feeds = (
        {name: x.numpy() for name, x in zip(names("input", len(some)), arguments, strict=True) if name in wanted}
        for arguments in _batches(some, batch or QUANTISING_BATCH)
    )

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    with tempfile.TemporaryDirectory() as scratch, suppress_output():
        whole, prepared, small = (Path(scratch, f"{name}.onnx") for name in ("whole", "prepared", "small"))
        onnx.save(proto, whole)
        try:
            quantization.quant_pre_process(whole, prepared, skip_symbolic_shape=True)
            # Weights of 7 bits cannot overflow the sums of processors that lack VNNI.
            quantization.quantize_static(
                prepared,
                small,
                Reader(),
                per_channel=True,
                reduce_range=True,
                activation_type=quantization.QuantType.QUInt8,
            )
        except Exception as error:  # the runtime's errors share no base class
            raise InputError(
                f"ONNX Runtime cannot quantise it ({first_line(error)[:160]}): leave --int8 out"
            ) from error
        return onnx.load(small)


def _batches(arguments: tuple[Tensor, ...], size: int) -> list[tuple[Tensor, ...]]:
    filled = torch.arange(-(-count(arguments) // size) * size) % count(arguments)
    return split(tuple(x[filled] for x in arguments), size)
