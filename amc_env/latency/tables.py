"""Lookup tables for the time of each convolution and Linear, interpolated from a few measured widths."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from amc_env.analysis.analyze import Analysis
from amc_env.analysis.costs import ONE, DecisionIndex, with_one
from amc_env.latency.cache import LatencyCache
from amc_env.latency.kernels import Kernel
from amc_env.latency.profiler import Profiler

# At most about this many of a decision's choices are measured. The rest are interpolated.
MAX_POINTS = 12
# Kernels that are timed together are all in memory at once. This limits their total size.
MAX_CHUNK_BYTES = 2**29
Points = tuple[int, ...]


@dataclass(frozen=True)
class Table:
    """A kernel, and the numbers of input and output channels at which it is measured.

    To avoid measuring every pair, the time with i inputs and o outputs is modelled as

        time(i, o) = low(i) + (high(i) - low(i)) * rise(o)

    low(i) and high(i) are the times with the fewest and the most outputs. rise(o) goes from 0 to 1 between those, and
    is measured with the most inputs.
    """

    kernel: Kernel
    inputs: Points
    outputs: Points

    def shapes(self) -> list[Kernel]:
        pairs = [*product(self.inputs, (self.outputs[0], self.outputs[-1])), *product(self.inputs[-1:], self.outputs)]
        return list(dict.fromkeys(self.kernel.resized(*pair) for pair in pairs))

    def curves(self, times: Mapping[str, float]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """low, high and rise, linearly interpolated and indexed by the number of channels."""

        def curve(points: Points, max_count: int, shape: Callable[[int], Kernel]) -> np.ndarray:
            measured = [times[repr(shape(point))] for point in points]
            return np.asarray(np.interp(np.arange(max_count + 1), points, measured))

        kernel, (min_outputs, max_outputs) = self.kernel, (self.outputs[0], self.outputs[-1])
        low = curve(self.inputs, kernel.inputs, lambda count: kernel.resized(count, min_outputs))
        high = curve(self.inputs, kernel.inputs, lambda count: kernel.resized(count, max_outputs))
        along = curve(self.outputs, kernel.outputs, lambda count: kernel.resized(self.inputs[-1], count))
        gap = high[-1] - low[-1]
        return low, high, ((along - low[-1]) / gap).clip(-1, 3) if gap else np.zeros_like(along)


class LayerTimes:
    """The sum of the layers' times as a function of the levels, in multiples of the time of `REFERENCE_KERNEL`.

    The constructor measures every kernel that is not cached.
    """

    def __init__(
        self, analysis: Analysis, choices: Sequence[np.ndarray], profiler: Profiler, cache: LatencyCache
    ) -> None:
        program = analysis.program
        index = DecisionIndex(program.channels, analysis.decisions, analysis.blocks)
        layers = [layer for layer in program.layers if layer.operation.output in program.channels.layer_channels]
        self._steps = np.array(index.steps)
        self._gates = np.array([index.gate(layer.operation.output) for layer in layers], dtype=int)
        grids = {group: _grid(options) // index.steps[group] for group, options in enumerate(choices)}
        grids[ONE] = np.ones(1, dtype=int)
        # _counts[side, decision, layer]: the inputs (side 0) or outputs (side 1) that one step of the decision adds.
        self._counts = np.zeros((2, len(choices) + 1, len(layers)))
        self._scales, tables = np.zeros(len(layers)), []
        for number, layer in enumerate(layers):
            lengths = [
                index.length(ids)
                for ids in (program.layer_channels(layer).inputs, program.layer_channels(layer).outputs)
            ]
            for side, length in enumerate(lengths):
                self._counts[side, list(length), number] = list(length.values())
            kernel, self._scales[number] = Kernel.of(layer, program.trace, profiler.batch)
            tables.append(Table(kernel, *(_points(length, grids) for length in lengths)))

        distinct = list(dict.fromkeys(tables))
        for table in distinct:
            for chunk in _chunks([kernel for kernel in table.shapes() if repr(kernel) not in cache.values]):
                cache.add(dict(zip(map(repr, chunk), profiler.time_kernels(chunk), strict=True)))
        curves = [curve for table in distinct for curve in table.curves(cache.values)]
        starts = np.cumsum([0, *map(len, curves)])[:-1].reshape(-1, 3)
        self._curves, self._starts = np.concatenate([*curves, []]), starts[[distinct.index(t) for t in tables]].T

    def __call__(self, levels: np.ndarray) -> np.ndarray:
        factors = with_one(np.asarray(levels) // self._steps)
        inputs, outputs = ((factors @ counts).astype(int) for counts in self._counts)
        low, high, rise = (self._curves[s + at] for s, at in zip(self._starts, (inputs, inputs, outputs), strict=True))
        return np.asarray(((low + (high - low) * rise).clip(0) * (factors > 0)[..., self._gates]) @ self._scales)


def _grid(options: np.ndarray) -> np.ndarray:
    """The levels to measure: the lowest above 0, the highest, and up to `MAX_POINTS` multiples of a power of two."""
    options, multiple = options[options > 0], 1
    while np.count_nonzero(options % multiple == 0) > MAX_POINTS:
        multiple *= 2
    return np.unique([options[0], *options[options % multiple == 0], options[-1]])


def _points(length: Mapping[int, int], grids: Mapping[int, np.ndarray]) -> Points:
    """The channel counts at which to measure one axis. If it holds several groups, they are widened together."""
    fractions = np.linspace(0, 1, max(len(grids[group]) for group in length))
    counts = sum(
        n * grids[group][(fractions * (len(grids[group]) - 1)).round().astype(int)] for group, n in length.items()
    )
    return tuple(np.unique(counts).tolist())


def _chunks(kernels: Sequence[Kernel]) -> Iterator[list[Kernel]]:
    chunk: list[Kernel] = []
    for kernel in kernels:
        if chunk and sum(one.nbytes for one in (*chunk, kernel)) > MAX_CHUNK_BYTES:
            yield chunk
            chunk = []
        chunk.append(kernel)
    if chunk:
        yield chunk
