"""ONNX files for deployment: checked against the module, with preprocessing metadata, and optionally in int8."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from amc_env.base.files import FORMAT
from amc_env.base.outputs import output_tensors
from amc_env.data.batch import Batch
from amc_env.deploy.free_axes import NamedAxes, at_other_size
from amc_env.deploy.onnx_file import input_names, session, to_onnx
from amc_env.deploy.onnx_storage import save_onnx
from amc_env.errors import InputError, first_line
from amc_env.graph.export import TRACED_BATCH, example_batch, run_example, suppress_output
from amc_env.surgery.dry_run import outputs_match

METADATA_KEY = "amc_prune"
QUANTISING_BATCH = 16
# Estimating activation ranges takes far fewer samples than a refit does.
QUANTISING_SAMPLES = 512


def checked_onnx(model: nn.Module, samples: Batch, opset: int | None, batch: int | None, axes: NamedAxes = ()) -> Any:
    """Export `model` as a `ModelProto`, and check on `samples` that ONNX Runtime reproduces its outputs.

    `batch` fixes the batch size and every other size. With None, the batch axis is dynamic, and so are `axes`, unless
    the file is wrong at another size.
    """
    if any(axes) and not batch:
        with contextlib.suppress(InputError):
            proto = to_onnx(model, example_batch(samples), opset, axes)
            _check(proto, model, [*_probes(samples, None), at_other_size(model, example_batch(samples), axes)])
            return proto
    fixed = None if batch else [dict[int, str]() for _ in samples.tensors]
    proto = to_onnx(model, example_batch(samples, batch or TRACED_BATCH), opset, fixed)
    _check(proto, model, _probes(samples, batch))
    return proto


def _probes(samples: Batch, batch: int | None) -> list[Batch]:
    return [samples[torch.arange(size) % len(samples)] for size in ([batch] if batch else [1, TRACED_BATCH + 1])]


def _check(proto: Any, model: nn.Module, probes: Sequence[Batch]) -> None:
    run = session(proto, names=input_names(probes[0]))
    for inputs in probes:
        expected = output_tensors(run_example(model, inputs))
        try:
            outputs = [torch.from_numpy(output) for output in run(*(x.contiguous().numpy() for x in inputs.tensors))]
            if len(inputs) == 1:  # a `squeeze()` in `forward` removes the batch axis, and the file keeps it
                expected, outputs = ([tensor.squeeze() for tensor in each] for each in (expected, outputs))
            cause = None if outputs_match(expected, outputs) else "its outputs differ"
        except Exception as error:  # the runtime's errors share no base class
            cause = first_line(error)[:120]
        if cause:
            raise InputError(
                f"the ONNX file fails its check at batch {len(inputs)} ({cause}), and is not written: "
                "try --batch N or another --opset, or use the pt2 format"
            )


def describe_(proto: Any, description: Mapping[str, Any]) -> None:
    """Put `description` into the metadata of `proto`, as JSON.

    Each entry of `description["input"]` also gets a key of its own, so that model viewers show it.
    """
    import onnx

    entries = {key: json.dumps(value) for key, value in description["input"].items() if value is not None}
    onnx.helper.set_model_props(proto, {METADATA_KEY: json.dumps({**description, "format": FORMAT}), **entries})


def as_function(proto: Any, batch: int | None, like: Batch) -> Callable[..., list[Tensor]]:
    """An ONNX model as a function of inputs like `like`. With a fixed `batch`, they are split and padded to it."""
    run = session(proto, torch.get_num_threads(), input_names(like))

    def function(*args: Any, **kwargs: Any) -> list[Tensor]:
        inputs = Batch(args, kwargs)
        if batch is None:
            return [torch.from_numpy(output) for output in run(*(x.numpy() for x in inputs.tensors))]
        parts = [run(*(x.numpy() for x in part.tensors)) for part in _full_batches(inputs, batch)]
        return [torch.from_numpy(np.concatenate(pieces))[: len(inputs)] for pieces in zip(*parts, strict=True)]

    return function


def quantise(proto: Any, samples: Batch, batch: int | None) -> Any:
    """ONNX Runtime's static quantisation: int8 weights with a scale for each channel, and uint8 activations.

    A transformer on text gets dynamic quantisation, which reads no samples. A few of its channels are far larger than
    the rest, and its masks are near -infinity, so fixed ranges would leave too few levels for the other values.
    """
    import onnx
    from onnxruntime import quantization

    wanted = {value.name for value in proto.graph.input}
    inputs = input_names(samples)
    is_dynamic = "input_ids" in inputs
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
        is_external = save_onnx(original, proto) is not None
        try:
            quantization.quant_pre_process(
                original,
                prepared,
                skip_symbolic_shape=True,
                skip_optimization=is_external,
                save_as_external_data=is_external,
            )
            # `reduce_range` uses 7-bit weights, which cannot overflow the accumulators of CPUs without VNNI.
            options = {"per_channel": True, "reduce_range": True, "use_external_data_format": is_external}
            if is_dynamic:
                _forget_shapes(prepared)
                quantization.quantize_dynamic(prepared, quantised, ["MatMul", "Gather"], **options)
            else:
                activations = quantization.QuantType.QUInt8
                quantization.quantize_static(prepared, quantised, Reader(), activation_type=activations, **options)
        except Exception as error:  # the runtime's errors share no base class
            raise InputError(
                f"ONNX Runtime cannot quantise the network ({first_line(error)[:160]}): leave --int8 out"
            ) from error
        return _without_unused_domains(onnx.load(quantised))


def _forget_shapes(path: Path) -> None:
    """ONNX Runtime 1.24's dynamic quantiser transposes a Gemm's weight, and then trips over its recorded shape."""
    import onnx

    proto = onnx.load(path, load_external_data=False)
    del proto.graph.value_info[:]
    onnx.save(proto, path)


def _without_unused_domains(proto: Any) -> Any:
    """The quantiser imports every domain that its runtime knows, and an older runtime refuses their versions."""

    def domains(nodes: Any) -> Iterator[str]:
        for node in nodes:
            yield node.domain
            for attribute in node.attribute:
                yield from (domain for graph in (attribute.g, *attribute.graphs) for domain in domains(graph.node))

    used = {"", *domains(proto.graph.node), *(name for function in proto.functions for name in domains(function.node))}
    for entry in [entry for entry in proto.opset_import if entry.domain not in used]:
        proto.opset_import.remove(entry)
    return proto


def _full_batches(samples: Batch, size: int) -> list[Batch]:
    """Batches of exactly `size` samples. The last is padded with samples from the start."""
    return samples[torch.arange(-(-len(samples) // size) * size) % len(samples)].split(size)
