"""An ONNX file that is fit to ship: checked against the module, and with its preprocessing inside."""

import copy
import json
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from amc_env.base.files import FORMAT
from amc_env.data.batch import Batch
from amc_env.deploy.onnx_file import names, session, to_onnx
from amc_env.errors import InputError, first_line
from amc_env.graph.export import TRACED_BATCH, example_batch, output_tensors, run_example, suppress_output
from amc_env.surgery.dry_run import outputs_match

METADATA_KEY = "amc_prune"
QUANTISING_BATCH = 16
# Activations' ranges settle long before the refit's sums do.
QUANTISING_SAMPLES = 512


def checked_onnx(model: nn.Module, example: Batch, opset: int | None, batch: int | None) -> Any:
    """The `ModelProto`, for this `batch` or for any, once ONNX Runtime has given the module's outputs with it."""
    proto = to_onnx(model, example_batch(example, batch or TRACED_BATCH), opset, free_batch=batch is None)
    run, generator = session(proto.SerializeToString()), torch.Generator().manual_seed(0)
    for size in [batch] if batch else [1, TRACED_BATCH + 1]:
        for noise in (torch.randn, torch.rand):  # a network that begins with a logarithm takes no negative numbers
            inputs = example_batch(example, size).map(partial(_random_like, noise=noise, generator=generator))
            expected = output_tensors(run_example(model, inputs))
            if outputs_match(expected, expected):
                break
        try:
            outputs = [torch.from_numpy(output) for output in run(*(x.numpy() for x in inputs.tensors))]
            cause = None if outputs_match(expected, outputs) else "its outputs differ"
        except Exception as error:  # the runtime's errors share no base class
            cause = first_line(error)[:120]
        if cause:
            raise InputError(
                f"the ONNX file fails its check at batch {size} ({cause}), and is not written: "
                "try --batch N or another --opset, or use the pt2 format"
            )
    return proto


def _random_like(x: Tensor, noise: Callable[..., Tensor], generator: torch.Generator) -> Tensor:
    return noise(x.shape, generator=generator) if x.is_floating_point() else x


def with_description(proto: Any, description: Mapping[str, Any]) -> bytes:
    """The whole description as JSON, and each fact of its `input` under a key of its own, for viewers."""
    import onnx

    facts = {key: json.dumps(value) for key, value in description["input"].items() if value is not None}
    proto = copy.deepcopy(proto)
    onnx.helper.set_model_props(proto, {METADATA_KEY: json.dumps({**description, "format": FORMAT}), **facts})
    return bytes(proto.SerializeToString())


def as_function(content: bytes, batch: int | None) -> Callable[..., list[Tensor]]:
    """The file as a function of tensors. One with a fixed `batch` is fed in parts, the last padded."""
    run = session(content, torch.get_num_threads())

    def function(*arguments: Tensor) -> list[Tensor]:
        parts = [
            run(*(x.numpy() for x in some.tensors))
            for some in _full_batches(Batch(arguments), batch or len(arguments[0]))
        ]
        return [torch.from_numpy(np.concatenate(pieces))[: len(arguments[0])] for pieces in zip(*parts, strict=True)]

    return function


def quantise(proto: Any, samples: Batch, batch: int | None) -> Any:
    """ONNX Runtime's static quantisation: int8 weights with a scale for each channel, and uint8 activations."""
    import onnx
    from onnxruntime import quantization

    wanted = {value.name for value in proto.graph.input}
    inputs = names("input", len(samples.tensors))
    feeds = (
        {name: x.numpy() for name, x in zip(inputs, some.tensors, strict=True) if name in wanted}
        for some in _full_batches(samples[:QUANTISING_SAMPLES], batch or QUANTISING_BATCH)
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


def _full_batches(samples: Batch, size: int) -> list[Batch]:
    """Batches of exactly `size`. The last is filled up with the first samples."""
    return samples[torch.arange(-(-len(samples) // size) * size) % len(samples)].split(size)
