"""Profilers, which time a network against the original: in PyTorch, in ONNX Runtime, or with the user's timer."""

import inspect
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from amc_env.base.copying import move_to_device_, working_copy
from amc_env.base.devices import CPU, num_threads
from amc_env.data.batch import Batch
from amc_env.deploy.onnx_file import input_names, onnx_for_timing, require_onnx, session
from amc_env.errors import InputError, first_line
from amc_env.graph.export import example_batch, failing_line, run_example
from amc_env.latency import kernels
from amc_env.latency.cache import digest, machine
from amc_env.latency.timing import Timed, Timing, compare, time_interleaved, timed, timed_on
from amc_env.settings import LatencySettings

Timer = Callable[[str], float]
Prepare = Callable[[nn.Module], nn.Module]
SECONDS_PER_COMPARISON = 1.0
SECONDS_PER_KERNEL = 0.01
# Beyond this spread, a measurement cannot tell whether a budget is met.
MAX_SPREAD = 0.15
# The user's timer is first called this many times on the original, to estimate its spread.
FIRST_TIMER_CALLS = 3


def check_spread(spread: float, what: str, remedy: str) -> None:
    if spread > MAX_SPREAD:
        raise InputError(
            f"{what} is too noisy to measure on: repeated timings have a spread of {spread:.0%}, and a latency budget "
            f"needs {MAX_SPREAD:.0%} or less; {remedy}, or give the budget in MACs"
        )


def describe_conditions(conditions: Mapping[str, Any]) -> str:
    threads = {None: "", 1: ", one thread"}.get(conditions["threads"], f", {conditions['threads']} threads")
    runtime = {"torch": "", "onnx": "ONNX Runtime, ", "timer": "your timer, "}[conditions["runtime"]]
    if device := conditions.get("device"):
        return f"{device}, batch {conditions['batch']}"
    return f"{runtime}batch {conditions['batch']}{threads}"


class Profiler:
    """Times networks on this machine. `conditions` are stored with each latency in a run's files.

    `timed_part` makes the working copy of a network, or of some of its parts, that is timed.
    """

    def __init__(
        self,
        original: nn.Module,
        example: Batch,
        settings: LatencySettings,
        device: torch.device = CPU,
        timed_part: Prepare = working_copy,
    ) -> None:
        self._timed_part, self._original, self._threads = timed_part, original, settings.latency_threads
        self._runtime, self._device = settings.runtime, device if settings.runtime == "torch" else CPU
        self.batch, working = settings.latency_batch, timed_part(original)
        try:
            run_example(working, example_batch(example, 1))
        except Exception:  # a `squeeze()` in `forward` removes a batch axis of size 1
            self.batch = max(self.batch, 2)
        self._example = example_batch(example, self.batch)
        self._timed_original: Timed | None = None
        if self._runtime == "onnx":
            require_onnx("--runtime onnx")
            self._reference()  # fail early if the network cannot be exported to ONNX

    @property
    def conditions(self) -> dict[str, Any]:
        device = {} if self._device == CPU else {"device": self._device.type}
        return {"runtime": self._runtime, "threads": self._threads, "batch": self.batch, **device}

    def cache_context(self) -> dict[str, Any] | None:
        """Everything that a measurement depends on, which selects the cache file. None disables the file."""
        version = metadata.version("onnxruntime") if self._runtime == "onnx" else torch.__version__
        gpu = {"card": torch.cuda.get_device_name()} if self._device.type == "cuda" else {}
        return {"processor": machine(), "version": str(version), **self.conditions, **gpu}

    def _reference(self) -> Timed:
        """A function that times the original. The first call copies it, and may export it to ONNX."""
        if self._timed_original is None:
            self._timed_original = self._prepare_(self._timed_part(self._original))
        return self._timed_original

    def time(self, model: nn.Module, until_stable: bool = True) -> Timing:
        """Time `model` against the original. With `until_stable`, a noisy measurement is extended: see `compare`."""
        with num_threads(self._threads):
            return compare(
                self._reference(), self._prepare_(self._timed_part(model)), SECONDS_PER_COMPARISON, until_stable
            )

    def time_checked(self, model: nn.Module) -> Timing:
        """`time`, for a measurement that a budget depends on. Raises InputError if it is too noisy twice."""
        timing = self.time(model)
        if timing.spread > MAX_SPREAD:  # another program may have caused a brief load
            timing = self.time(model)
        check_spread(timing.spread, "this machine", "close other programs")
        return timing

    def time_anchor(self, model: nn.Module) -> Timing:
        """Time one of the networks that the latency model is fitted to."""
        return self.time_checked(model)

    def time_kernels(self, to_time: Sequence[kernels.Kernel]) -> list[float]:
        """Each kernel's time, as a multiple of the time of `REFERENCE_KERNEL`."""
        with num_threads(self._threads):
            subjects = [
                kernels.timed_in_onnx(kernel, self._threads)
                if self._runtime == "onnx"
                else kernels.timed_in_torch(kernel, self._device)
                for kernel in (kernels.REFERENCE_KERNEL, *to_time)
            ]
            rounds = time_interleaved(subjects, SECONDS_PER_KERNEL * len(subjects))
        # Cancel changes in the machine's speed: divide each round by the median slowdown of its kernels.
        rounds /= np.median(rounds / np.median(rounds, 0), 1, keepdims=True)
        times = np.median(rounds, 0)
        return list((times[1:] / times[0]).tolist())

    def _prepare_(self, model: nn.Module) -> Timed:
        if self._runtime == "torch":
            return timed_on(self._device, move_to_device_(model, self._device), self._example)
        run = session(onnx_for_timing(model, self._example), self._threads, input_names(self._example))
        return timed(run, *(tensor.numpy() for tensor in self._example.tensors))


class UserTimerProfiler(Profiler):
    """Times networks with the user's `timer`, a function from an ONNX file's path to milliseconds.

    One call may take minutes, so it is called as few times as possible.
    """

    def __init__(
        self,
        original: nn.Module,
        example: Batch,
        settings: LatencySettings,
        timer: Timer,
        timed_part: Prepare = working_copy,
    ) -> None:
        if not callable(timer):
            raise InputError(f"the timer is {timer!r:.60}: give a function from an ONNX file's path to milliseconds")
        require_onnx("your timer")
        self._timer = timer
        super().__init__(original, example, LatencySettings(latency_batch=settings.latency_batch), CPU, timed_part)
        self._reference()  # fail early if the network cannot be exported to ONNX
        self._first_times: list[float] = []

    @property
    def conditions(self) -> dict[str, Any]:
        return {"runtime": "timer", "threads": None, "batch": self.batch}

    def cache_context(self) -> dict[str, Any] | None:
        """The timer's source file identifies the device that it measures.

        A closure, a lambda or a callable object could choose the device elsewhere, so its results are not stored.
        """
        timer = self._timer
        if not inspect.isfunction(timer) or timer.__closure__ or "<" in timer.__qualname__:
            return None
        file = Path(timer.__code__.co_filename)
        if not file.is_file():
            return None
        return {"timer": f"{file}:{timer.__qualname__}", "text": digest(file.read_bytes()), **self.conditions}

    def _original_ms(self) -> float:
        """The median of `FIRST_TIMER_CALLS` timings of the original, which only the first call makes."""
        if not self._first_times:
            time_original = self._reference()
            times = [time_original() for _ in range(FIRST_TIMER_CALLS)]
            check_spread(float(np.std(times) / np.median(times)), "the timer", "let it return the median of more runs")
            self._first_times = times
        return float(np.median(self._first_times))

    def time(self, model: nn.Module, until_stable: bool = True) -> Timing:
        time_original = self._reference()
        reference, subject = time_original(), self._prepare_(self._timed_part(model))()
        return Timing(subject / reference, reference, 0.0)

    def time_anchor(self, model: nn.Module) -> Timing:
        reference = self._original_ms()
        return Timing(self._prepare_(self._timed_part(model))() / reference, reference, 0.0)

    def _prepare_(self, model: nn.Module) -> Timed:
        content = onnx_for_timing(model, self._example)
        return lambda: self._call_timer(content)

    def _call_timer(self, content: bytes) -> float:
        with tempfile.TemporaryDirectory() as scratch, torch.random.fork_rng(devices=[]):
            file = Path(scratch, "model.onnx")
            file.write_bytes(content)
            try:
                result = self._timer(str(file))
            except Exception as error:  # the user's function can raise anything
                raise InputError(
                    f"the timer fails{failing_line(error)} ({first_line(error)[:160]}): fix it, or check the device"
                ) from error
        if isinstance(result, bool) or not isinstance(result, Real) or not 0 < float(result) < math.inf:
            raise InputError(f"the timer returned {result!r:.60}: return the milliseconds, as one number above 0")
        return float(result)
