"""The time of a network's convolutions and Linears at any widths, from a few measured shapes of each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from amc_env.analysis.analyze import Analysis
from amc_env.analysis.costs import ONE, DecisionIndex, with_one
from amc_env.latency.cache import LatencyCache
from amc_env.latency.kernels import Kernel
from amc_env.latency.profiler import Profiler

# Of a group's choices, at most about this many are measured. Those between are interpolated.
MAX_POINTS = 12
# Kernels take their turns in company up to this size.
COMPANY_BYTES = 2**29
Points = tuple[int, ...]


@dataclass(frozen=True)
class Table:
    """A kernel, and the numbers of inputs and of outputs at which it is measured.

    Not every pair is. With the fewest outputs taking low(i) and the most high(i), the time is taken to be
    low(i) + (high(i) - low(i)) rise(o), and rise(o) is measured with the most inputs.
    """

    kernel: Kernel
    inputs: Points
    outputs: Points

    def shapes(self) -> list[Kernel]:
        pairs = [*product(self.inputs, (self.outputs[0], self.outputs[-1])), *product(self.inputs[-1:], self.outputs)]
        return list(dict.fromkeys(self.kernel.resized(*pair) for pair in pairs))

    def curves(self, times: Mapping[str, float]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """low, high and rise, at every count from 0."""

        def curve(points: Points, most: int, shape: Callable[[int], Kernel]) -> np.ndarray:
            return np.asarray(np.interp(np.arange(most + 1), points, [times[repr(shape(point))] for point in points]))

        kernel, (fewest, most) = self.kernel, (self.outputs[0], self.outputs[-1])
        low = curve(self.inputs, kernel.inputs, lambda count: kernel.resized(count, fewest))
        high = curve(self.inputs, kernel.inputs, lambda count: kernel.resized(count, most))
        along = curve(self.outputs, kernel.outputs, lambda count: kernel.resized(self.inputs[-1], count))
        gap = high[-1] - low[-1]
        return low, high, ((along - low[-1]) / gap).clip(-1, 3) if gap else np.zeros_like(along)


class LayerTimes:
    """The sum over the layers, in yardsticks, as a function of the widths."""

    def __init__(
        self, analysis: Analysis, choices: Sequence[np.ndarray], profiler: Profiler, cache: LatencyCache
    ) -> None:
        program = analysis.program
        index = DecisionIndex(program.channels, analysis.decisions, analysis.blocks)
        layers = [layer for layer in program.layers if layer.origin.output in program.channels.layer_channels]
        self._steps, self._gates = np.array(index.steps), np.array([index.gate(k.output) for k in layers], dtype=int)
        grids = {group: _grid(options) // index.steps[group] for group, options in enumerate(choices)}
        grids[ONE] = np.ones(1, dtype=int)
        # For inputs and outputs, what each step of each group adds to each layer's count.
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
            for some in _companies([kernel for kernel in table.shapes() if repr(kernel) not in cache.values]):
                cache.add(dict(zip(map(repr, some), profiler.time_kernels(some), strict=True)))
        curves = [curve for table in distinct for curve in table.curves(cache.values)]
        starts = np.cumsum([0, *map(len, curves)])[:-1].reshape(-1, 3)
        self._curves, self._starts = np.concatenate([*curves, []]), starts[[distinct.index(t) for t in tables]].T

    def __call__(self, widths: np.ndarray) -> np.ndarray:
        factors = with_one(np.asarray(widths) // self._steps)
        inputs, outputs = ((factors @ counts).astype(int) for counts in self._counts)
        low, high, rise = (self._curves[s + at] for s, at in zip(self._starts, (inputs, inputs, outputs), strict=True))
        return np.asarray(((low + (high - low) * rise).clip(0) * (factors > 0)[..., self._gates]) @ self._scales)


def _grid(options: np.ndarray) -> np.ndarray:
    """The ends, and between them the roundest."""
    options, multiple = options[options > 0], 1
    while np.count_nonzero(options % multiple == 0) > MAX_POINTS:
        multiple *= 2
    return np.unique([options[0], *options[options % multiple == 0], options[-1]])


def _points(length: Mapping[int, int], grids: Mapping[int, np.ndarray]) -> Points:
    """Where several groups fill one axis, they widen together."""
    places = np.linspace(0, 1, max(len(grids[group]) for group in length))
    counts = sum(
        n * grids[group][(places * (len(grids[group]) - 1)).round().astype(int)] for group, n in length.items()
    )
    return tuple(np.unique(counts).tolist())


def _companies(kernels: Sequence[Kernel]) -> Iterator[list[Kernel]]:
    company: list[Kernel] = []
    for kernel in kernels:
        if company and sum(one.nbytes for one in (*company, kernel)) > COMPANY_BYTES:
            yield company
            company = []
        company.append(kernel)
    if company:
        yield company
