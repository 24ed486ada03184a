"""ONNX files for deployment: checked against the module, with preprocessing metadata, and optionally in int8."""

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
from amc_env.deploy.onnx_file import io_names, session, to_onnx
from amc_env.errors import InputError, first_line
from amc_env.graph.export import TRACED_BATCH, example_batch, output_tensors, run_example, suppress_output
from amc_env.surgery.dry_run import outputs_match

METADATA_KEY = "amc_prune"
QUANTISING_BATCH = 16
# Estimating activation ranges takes far fewer samples than a refit does.
QUANTISING_SAMPLES = 512


def checked_onnx(model: nn.Module, example: Batch, opset: int | None, batch: int | None) -> Any:
    """Export `model` as a `ModelProto`, and check that ONNX Runtime reproduces its outputs.

    `batch` fixes the batch size. With None, the batch axis is dynamic.
    """
    proto = to_onnx(model, example_batch(example, batch or TRACED_BATCH), opset, free_batch=batch is None)
    run, generator = session(proto.SerializeToString()), torch.Generator().manual_seed(0)
    for size in [batch] if batch else [1, TRACED_BATCH + 1]:
        for noise in (torch.randn, torch.rand):  # retry with positive inputs if negative ones give NaN, as in a log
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
    """Serialise `proto` with `description` as JSON in its metadata.

    Each entry of `description["input"]` also gets a key of its own, so that model viewers show it.
    """
    import onnx

    entries = {key: json.dumps(value) for key, value in description["input"].items() if value is not None}
    proto = copy.deepcopy(proto)
    onnx.helper.set_model_props(proto, {METADATA_KEY: json.dumps({**description, "format": FORMAT}), **entries})
    return bytes(proto.SerializeToString())


def as_function(content: bytes, batch: int | None) -> Callable[..., list[Tensor]]:
    """Wrap an ONNX file as a function of tensors. With a fixed `batch`, inputs are split and the last part padded."""
    run = session(content, torch.get_num_threads())

    def function(*arguments: Tensor) -> list[Tensor]:
        parts = [
            run(*(x.numpy() for x in part.tensors))
            for part in _full_batches(Batch(arguments), batch or len(arguments[0]))
        ]
        return [torch.from_numpy(np.concatenate(pieces))[: len(arguments[0])] for pieces in zip(*parts, strict=True)]

    return function


def quantise(proto: Any, samples: Batch, batch: int | None) -> Any:
    """ONNX Runtime's static quantisation: int8 weights with a scale for each channel, and uint8 activations."""
    import onnx
    from onnxruntime import quantization

    wanted = {value.name for value in proto.graph.input}
    inputs = io_names("input", len(samples.tensors))
    feeds = (
        {name: x.numpy() for name, x in zip(inputs, part.tensors, strict=True) if name in wanted}
        for part in _full_batches(samples[:QUANTISING_SAMPLES], batch or QUANTISING_BATCH)
    )

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    with tempfile.TemporaryDirectory() as scratch, suppress_output():
        original, prepared, quantised = (
            Path(scratch, f"{name}.onnx") for name in ("original", "prepared", "quantised")
        )
        onnx.save(proto, original)
        try:
            quantization.quant_pre_process(original, prepared, skip_symbolic_shape=True)
            # `reduce_range` uses 7-bit weights, which cannot overflow the accumulators of CPUs without VNNI.
            quantization.quantize_static(
                prepared,
                quantised,
                Reader(),
                per_channel=True,
                reduce_range=True,
                activation_type=quantization.QuantType.QUInt8,
            )
        except Exception as error:  # the runtime's errors share no base class
            raise InputError(
                f"ONNX Runtime cannot quantise the network ({first_line(error)[:160]}): leave --int8 out"
            ) from error
        return onnx.load(quantised)


def _full_batches(samples: Batch, size: int) -> list[Batch]:
    """Batches of exactly `size` samples. The last is padded with samples from the start."""
    return samples[torch.arange(-(-len(samples) // size) * size) % len(samples)].split(size)
