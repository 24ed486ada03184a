"""The cost model: a network's latency at any widths, as a share of the original's."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.optimize import nnls

from amc_env.analysis.analyze import Analysis
from amc_env.analysis.costs import ONE, Cost, DecisionIndex
from amc_env.constraints.widths import nearest
from amc_env.graph.trace import Trace
from amc_env.latency.cache import LatencyCache, digest
from amc_env.latency.profiler import Profiler, UserTimerProfiler
from amc_env.latency.tables import LayerTimes
from amc_env.surgery.folding import NEGLIGIBLE_WEIGHT

# The networks that are timed whole: their mean preserve ratio, its change from the first group to the last, and the
# share of their blocks that is dropped. Every second one has aligned widths.
ANCHORS = (
    (1.0, 0.0, 0.0),
    (0.75, 0.0, 0.0),
    (0.5, 0.0, 0.0),
    (0.25, 0.0, 0.0),
    (0.55, 0.8, 0.0),
    (0.55, -0.8, 0.0),
    (0.9, 0.0, 0.5),
    (0.6, 0.0, 0.3),
    (0.35, 0.0, 0.6),
)
SCATTER = 0.2
# The terms rise and fall together, so the fit leans on the measured layers, and on the others only as it must.
RIDGE = 0.15
TIMER_RIDGE = 0.02
# The widths that most kernels like are multiples of this.
ALIGNMENT = 8
STALE = 0.1
# Errors count relative to the latency, but no more below this share.
MIN_SCALE = 0.3


class LatencyModel:
    """A weighted sum of the layers' measured times, the operations, the values that they write, MACs and parameters.

    The weights are fitted to the `ANCHORS`. With the user's own timer, no layer is measured, and terms for widths
    that are not aligned take their place.
    """

    def __init__(self, analysis: Analysis, choices: Sequence[np.ndarray], profiler: Profiler) -> None:
        self._analysis, self._profiler = analysis, profiler
        self.cache = LatencyCache(profiler.context)
        self._network = _fingerprint(analysis.program.trace)
        self._terms: list[Callable[[np.ndarray], Any]] = [*_operation_costs(analysis), *analysis.costs.values()]
        if isinstance(profiler, UserTimerProfiler):
            self._terms += _alignment_costs(analysis)
            ridge = [0.0] + [TIMER_RIDGE] * len(self._terms)
        else:
            ridge = [0.0] + [RIDGE] * len(self._terms) + [0.0]
            self._terms.append(LayerTimes(analysis, choices, profiler, self.cache))

        self.anchors = _anchors(analysis, choices)
        shares, plans = np.array([self.measure(widths) for widths in self.anchors]), np.array(self.anchors)
        terms = np.stack([np.ones(len(plans)), *(term(plans) for term in self._terms)], 1)
        largest, scales = np.maximum(terms.max(0), 1e-9), np.maximum(shares, MIN_SCALE)
        rows = np.concatenate([terms / largest / scales[:, None], np.diag(ridge)])
        self._weights = nnls(rows, np.pad(shares / scales, (0, len(ridge))))[0] / largest

    def refresh(self) -> None:
        """Shares last, but the milliseconds remembered may be those of a busier or an idler hour."""
        if not isinstance(self._profiler, UserTimerProfiler):
            now = self._profiler.time(self._analysis.dummy_model(self._analysis.sizes), patient=False).reference_ms
            if abs(now / self.original_ms - 1) > STALE:
                self.cache.add({self._network: now})

    @property
    def original_ms(self) -> float:
        return self.cache.values[self._network]

    def __call__(self, widths: Sequence[int] | np.ndarray) -> Any:
        widths, (constant, *weights) = np.asarray(widths), self._weights
        used = (weight * term(widths) for weight, term in zip(weights, self._terms, strict=True) if weight)
        return sum(used, np.full(widths.shape[:-1], constant))

    def measure(self, widths: Sequence[int]) -> float:
        """The share that a network of these widths takes when it is timed whole."""
        name = digest(
            (self._network, [(g.name, int(w)) for g, w in zip(self._analysis.decisions, widths, strict=True)])
        )
        if not self.cache.values.keys() >= {name, self._network}:
            model = self._analysis.dummy_model(self._analysis.widen_failing(widths))
            for tensor in filter(torch.is_floating_point, model.state_dict().values()):
                tensor.masked_fill_(tensor.abs() < NEGLIGIBLE_WEIGHT, 0)  # as a refit does, for subnormals are slow
            timing = self._profiler.time_anchor(model)
            self.cache.add(
                {name: timing.share}
                | ({} if self._network in self.cache.values else {self._network: timing.reference_ms})
            )
        return self.cache.values[name]

    def undominated(self, choices: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The choices less each that some wider one is as fast as."""
        widest, kept = np.array([options[-1] for options in choices]), []
        for index, options in enumerate(choices):
            times = self(np.where(np.arange(len(choices)) == index, options[:, None], widest))
            best_wider = np.append(np.minimum.accumulate(times[::-1])[::-1][1:], np.inf)
            kept.append(options[times < best_wider])
        return kept


def _fingerprint(trace: Trace) -> str:
    return digest(
        [
            (op.kind, op.args, op.kwargs, [trace.shapes.get(name) for name in (*op.inputs, op.output)])
            for op in trace.operations
        ]
    )


def _alignment_costs(analysis: Analysis) -> list[Callable[[np.ndarray], Any]]:
    """The MACs with every width padded to the alignment, and the number of widths that need padding."""
    original, gates = np.array(analysis.sizes), analysis.gates
    return [
        lambda widths: analysis.costs["macs"](np.minimum(widths + -widths % ALIGNMENT, original)),
        lambda widths: ((widths % ALIGNMENT > 0) & (widths[..., gates] > 0)).sum(-1),
    ]


def _operation_costs(analysis: Analysis) -> tuple[Cost, Cost]:
    """The number of operations, and of the values that they write."""
    trace, channels = analysis.program.trace, analysis.program.channels
    index = DecisionIndex(channels, analysis.decisions, analysis.blocks)
    operations: Counter[tuple[int, ...]] = Counter()
    values: Counter[tuple[int, ...]] = Counter()
    for operation in trace.operations:
        gate, size = index.gate(operation.output), math.prod(trace.shapes.get(operation.output, ()))
        operations[ONE, ONE, gate] += 1
        if (known := channels.values.get(operation.output)) is None:
            values[ONE, ONE, gate] += size
        else:
            for group, count in index.length(known.ids).items():
                values[group, ONE, gate] += count * size // len(known.ids)
    return Cost.from_terms(operations, index.steps), Cost.from_terms(values, index.steps)


def _anchors(analysis: Analysis, choices: Sequence[np.ndarray]) -> list[list[int]]:
    generator, depths = np.random.default_rng(0), np.linspace(-0.5, 0.5, len(choices))
    optional, plans = np.flatnonzero([options[0] == 0 for options in choices]), []
    for number, (level, slope, dropped) in enumerate(ANCHORS):
        ratios = level + slope * depths + generator.uniform(-SCATTER, SCATTER, len(choices)) * (level < 1)
        multiple = ALIGNMENT if number % 2 else 1
        allowed = (c[(c > 0) & ((c % multiple == 0) | (c == c[-1]))] for c in choices)
        widths = np.array([nearest(c, r * c[-1]) for c, r in zip(allowed, ratios, strict=True)])
        widths[generator.permutation(optional)[: math.ceil(dropped * len(optional))]] = 0
        plans.append((widths * (widths[analysis.gates] > 0)).tolist())
    return plans
