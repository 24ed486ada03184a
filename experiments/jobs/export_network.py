"""The parts of `amc export` that handle the network: `--schedule`, sparse formats, and the data for `--int8`."""

import io
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import nn

from amc_env.base.copying import copy_module
from amc_env.base.devices import num_threads
from amc_env.base.files import FORMAT
from amc_env.base.formatting import table
from amc_env.base.outputs import output_tensors, put_first_
from amc_env.data.batch import Batch
from amc_env.data.call_format import CallFormat
from amc_env.data.padding import find_masks
from amc_env.data.reading import BATCH_SIZE, Data
from amc_env.data.samples import draw_split
from amc_env.data.sizes import resized
from amc_env.deploy.onnx_export import as_function
from amc_env.deploy.onnx_file import input_names, onnx_for_timing, session
from amc_env.deploy.onnx_storage import file_bytes
from amc_env.deploy.weights import read_pruned
from amc_env.errors import InputError, first_line
from amc_env.evaluation.evaluation_set import EvaluationSet
from amc_env.evaluation.language import LanguageModel
from amc_env.evaluation.output_layout import Output, find_outputs
from amc_env.graph.export import example_batch, run_example
from amc_env.latency.profiler import SECONDS_PER_COMPARISON, describe_conditions
from amc_env.latency.timing import Timing, compare, timed
from amc_env.scheduling.scheduler import Scheduler
from amc_env.settings import A_FUNCTION, LatencySettings, RecoverySettings
from amc_env.sparsity.pattern import Pattern
from amc_env.sparsity.storage import as_compressed
from experiments.cli.source import reload_data

# The two files of a text model are compared on this many tokens of the validation samples.
LABELLED_TOKENS, UNLABELLED_TOKENS = 2**16, 2**13
# A batch's outputs take at most this much memory. Scores for a vocabulary are far larger than the tokens.
OUTPUT_BYTES = 2**28


def scheduled(model: nn.Module, example: Batch, settings: LatencySettings) -> tuple[nn.Module, str]:
    """The fastest schedule of `model` in `settings.runtime`, and a message that says what changed."""
    inputs = example_batch(example, settings.latency_batch)
    if inputs.kwargs:
        raise InputError("a network that takes keyword inputs cannot be scheduled: leave --schedule out")
    with num_threads(settings.latency_threads):
        scheduler = Scheduler(model, inputs.args, for_export=True)
        found = scheduler.schedule()
        best = scheduler.fastest(found)
        if best is not found.original and settings.runtime == "onnx":
            files = (onnx_for_timing(module, inputs) for module in (model, best))
            threads = settings.latency_threads
            if best is not found.staged or _compare_latency(*files, inputs=inputs, threads=threads).share >= 1:
                return model, "Scheduled: no merge is measurably faster in ONNX Runtime, so the network is unchanged"
    if best is found.original:
        return model, "Scheduled: no schedule is measurably faster, so the network is unchanged"
    merges = found.merges if best is found.staged else 0
    return best, f"Scheduled: BatchNorms folded, and {merges} set{'s' * (merges != 1)} of sibling layers merged"


def compressed(run: Path, in_blocks: bool) -> bytes:
    """The state dict with its sparse weights in CSR or BSR layout. `torch.load` reads it with `weights_only=True`."""
    _, tensors, metadata = read_pruned(run)
    if not (sparsity := metadata.get("sparsity")):
        raise InputError(f"{run} has no sparse weights: search with --granularity, or export as onnx or pt2")
    pattern = Pattern.parse(sparsity["granularity"])
    if in_blocks and pattern and pattern.rows * pattern.columns == 1:
        raise InputError(f"{run} has {pattern} sparsity, but bsr needs HxW blocks: give --format csr")
    sparse = {name: as_compressed(tensors[name], pattern if in_blocks else None) for name in sparsity["weights"]}
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, "state_dict": tensors | sparse, "shapes": metadata["packed"]}, buffer)
    return buffer.getvalue()


class RunData:
    """A run's calibration and validation samples, redrawn with its seed, and its test split."""

    def __init__(self, config: Mapping[str, Any], example: Batch, data: str | None, trust: bool = False) -> None:
        try:
            settings = RecoverySettings(
                **{key: config[key] for key in ("calibration_images", "validation_images", "seed")}
            )
        except KeyError as error:
            raise InputError(
                f"the run's config.json has no {error}: restore it from a copy, or search again"
            ) from error
        counts = settings.calibration_images, settings.validation_images
        train: Data
        if "model" in config:
            loaded = reload_data(config, example.sample_shapes[0], data, sum(counts), settings.seed, trust)
            train, validation, self._test = loaded.train, loaded.validation, loaded.test
        else:
            train, validation, self._test = _read_inputs(data, example), None, None
        self._output = config.get("output")
        balanced = not config.get("max_drop")
        self.calibration, self._validation, _ = draw_split(train, validation, *counts, settings.seed, balanced)
        self._is_text = "input_ids" in example.names
        if self._is_text:
            self.calibration = resized(self.calibration, example.sample_shapes)
            length = example.sample_shapes[example.names.index("input_ids")][0]
            tokens = UNLABELLED_TOKENS if self._validation.target is None else LABELLED_TOKENS
            self._validation = self._validation[: max(tokens // length, 8)]
        if self.calibration.sample_shapes != example.sample_shapes:
            raise InputError(
                f"the data's samples have the shape {self.calibration.sample_shapes} and the network takes "
                f"{example.sample_shapes}: give the run's data with --data"
            )

    def compare(
        self, model: nn.Module, files: tuple[Any, Any], batch: int | None, any_size: bool, settings: LatencySettings
    ) -> str:
        """A table of both ONNX files' size, accuracy, divergence and latency in ONNX Runtime."""
        functions = [as_function(content, batch, self.calibration) for content in files]
        samples, test = self._validation, self._test
        if self._is_text and not any_size:  # the file cannot run the texts at their own lengths
            samples, test = resized(samples, self.calibration.sample_shapes), None
        layout = self._layout(model, samples)
        # A program's embeddings are plain tensors. One of them has a row for each token of the vocabulary.
        vocabularies = {len(weight) for weight in model.parameters() if weight.ndim == 2 and self._is_text}
        batch_size = _batch_size(model, self.calibration)
        validation = EvaluationSet.build(functions[0], samples, batch_size, layout=layout, vocabularies=vocabularies)
        predictions = validation.reference, validation.predict(functions[1])
        before, after = map(validation.score_predictions, predictions)
        accuracies = {"validation": [before.accuracy, after.accuracy]}
        if test is not None and after.accuracy is not None:
            accuracies["test"] = [validation.accuracy_on(test, function) for function in functions]
        rows = [
            ["", "float32", "int8", ""],
            ["file", *(f"{file_bytes(file) / 1e6:.2f} MB" for file in files), ""],
        ]
        for split, (old, new) in accuracies.items():
            if old is not None and new is not None:
                rows.append([f"{split} accuracy", f"{old:.2%}", f"{new:.2%}", f"{100 * (new - old):+.2f} points"])
        unit = "squared error / output variance"
        if isinstance(validation.task, LanguageModel):
            unit, (old, new) = "KL divergence for each token", map(validation.task.perplexity, predictions)
            rows.append(["validation perplexity", f"{old:.1f}", f"{new:.1f}", f"{new / old:.2f}x that of float32"])
        rows.append(["divergence", "0", f"{after.divergence:.4f}", unit])
        inputs = example_batch(self.calibration, settings.latency_batch)
        timing = _compare_latency(*files, inputs=inputs, threads=settings.latency_threads)
        conditions = {"runtime": "onnx", "batch": settings.latency_batch, "threads": settings.latency_threads}
        times = f"{timing.reference_ms:.2f} ms", f"{timing.ms:.2f} ms"
        rows.append([f"latency, {describe_conditions(conditions)}", *times, f"{1 / timing.share:.2f}x as fast"])
        advice = "\nint8 is slower on this machine: ship the float32 file, without --int8, unless size matters more"
        return table(rows, "<>><") + advice * (timing.share > 1)

    def _layout(self, model: nn.Module, samples: Batch) -> tuple[Output, ...]:
        """The files' outputs have no keys, so the program says which of them holds the scores."""
        layout = find_outputs(model, samples)
        if self._output in (None, A_FUNCTION):
            return layout
        chosen, whole = run_example(put_first_(copy_module(model), self._output), example_batch(samples))
        scores = output_tensors(chosen)[0]
        return tuple(sorted(layout, key=lambda each: output_tensors(whole)[each.index] is not scores))


def _batch_size(model: nn.Module, samples: Batch) -> int:
    pair = sum(tensor.nbytes for tensor in output_tensors(run_example(model, example_batch(samples, 2))))
    return min(max(2 * OUTPUT_BYTES // max(pair, 1), 2), BATCH_SIZE)


def _read_inputs(path: str | None, example: Batch) -> Data:
    """Read an `.npz` without preprocessing, because a search from Python was given ready-made network inputs."""
    keys = [
        name.replace("input", "x") if name.rstrip("_0123456789") == "input" else name for name in input_names(example)
    ]
    remedy = f"give --data an .npz with {', '.join(keys)} already preprocessed, and optionally labels y"
    if path is None:
        raise InputError(f"a search from Python does not record where its data is: {remedy}")
    try:
        with np.load(path, allow_pickle=False) as arrays:
            stored = (torch.from_numpy(arrays[key]) for key in keys)
            inputs = example.map(lambda like: next(stored).to(like.dtype))
            checked = CallFormat("unpacked")((inputs.tensors, arrays.get("y")))
            return replace(inputs, target=checked.target, masks=find_masks(inputs.tensors, inputs.names))
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
        raise InputError(f"{path} cannot be read ({first_line(error)[:80]}): {remedy}") from error


def _compare_latency(*files: Any, inputs: Batch, threads: int) -> Timing:
    arrays = [x.numpy() for x in inputs.tensors]
    reference, subject = (timed(session(file, threads, input_names(inputs)), *arrays) for file in files)
    return compare(reference, subject, SECONDS_PER_COMPARISON)
