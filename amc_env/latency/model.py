"""The latency model: predicts a plan's latency from its levels, as a share of the original's latency."""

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

# The anchors are the pruned networks that are timed whole, to fit the model. Each row has the mean preserve ratio, the
# ratio's change from the first decision to the last, and the share of blocks that is dropped. Every second anchor has
# widths that are multiples of `ALIGNMENT`.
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
RATIO_JITTER = 0.2
# The terms are strongly correlated. A ridge penalty on all but the constant and the layer times makes the fit rely on
# the measured layers, and use the other terms only where it must.
RIDGE = 0.15
TIMER_RIDGE = 0.02
# Most kernels are fastest at widths that are multiples of this.
ALIGNMENT = 8
# The original's cached milliseconds are replaced if a new measurement differs by more than this share.
MAX_DRIFT = 0.1
# The fit minimises relative errors: each is divided by max(measured share, MIN_SCALE).
MIN_SCALE = 0.3


class LatencyModel:
    """latency(levels) = w[0] + sum over terms t of w[t] * t(levels), with all w >= 0.

    The terms are the number of operations, the number of elements that they write, MACs, parameters, and the sum of the
    layers' measured times. The weights are fitted to the `ANCHORS` by non-negative least squares. With the user's timer
    no layer is timed alone, and two terms for unaligned widths replace the layer times.
    """

    def __init__(self, analysis: Analysis, choices: Sequence[np.ndarray], profiler: Profiler) -> None:
        self._analysis, self._profiler = analysis, profiler
        self.cache = LatencyCache(profiler.cache_context())
        self._network = _fingerprint(analysis.program.trace)
        self._terms: list[Callable[[np.ndarray], Any]] = [*_operation_costs(analysis), *analysis.costs.values()]
        if isinstance(profiler, UserTimerProfiler):
            self._terms += _alignment_costs(analysis)
            ridge = [0.0] + [TIMER_RIDGE] * len(self._terms)
        else:
            ridge = [0.0] + [RIDGE] * len(self._terms) + [0.0]
            self._terms.append(LayerTimes(analysis, choices, profiler, self.cache))

        self.anchors = _anchors(analysis, choices)
        shares, plans = np.array([self.measure(levels) for levels in self.anchors]), np.array(self.anchors)
        terms = np.stack([np.ones(len(plans)), *(term(plans) for term in self._terms)], 1)
        largest, scales = np.maximum(terms.max(0), 1e-9), np.maximum(shares, MIN_SCALE)
        rows = np.concatenate([terms / largest / scales[:, None], np.diag(ridge)])
        self._weights = nnls(rows, np.pad(shares / scales, (0, len(ridge))))[0] / largest

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a worker's, only predicts. Measuring needs the user's module, which may not be picklable."""
        return {"_terms": self._terms, "_weights": self._weights}

    def refresh(self) -> None:
        """Time the original again. Cached shares stay valid, but its milliseconds depend on the machine's load."""
        if not isinstance(self._profiler, UserTimerProfiler):
            unpruned = self._analysis.dummy_model(self._analysis.sizes)
            current_ms = self._profiler.time(unpruned, until_stable=False).reference_ms
            if abs(current_ms / self.original_ms - 1) > MAX_DRIFT:
                self.cache.add({self._network: current_ms})

    @property
    def original_ms(self) -> float:
        return self.cache.values[self._network]

    def __call__(self, levels: Sequence[int] | np.ndarray) -> Any:
        levels, (constant, *weights) = np.asarray(levels), self._weights
        used = (weight * term(levels) for weight, term in zip(weights, self._terms, strict=True) if weight)
        return sum(used, np.full(levels.shape[:-1], constant))

    def measure(self, levels: Sequence[int]) -> float:
        """The measured latency of a dummy model with these levels, as a share of the original's. It is cached."""
        name = digest(
            (self._network, [(d.name, int(level)) for d, level in zip(self._analysis.decisions, levels, strict=True)])
        )
        if not self.cache.values.keys() >= {name, self._network}:
            model = self._analysis.dummy_model(self._analysis.widen_failing(levels))
            for tensor in filter(torch.is_floating_point, model.state_dict().values()):
                tensor.masked_fill_(tensor.abs() < NEGLIGIBLE_WEIGHT, 0)  # tiny weights give slow, subnormal products
            timing = self._profiler.time_anchor(model)
            self.cache.add(
                {name: timing.share}
                | ({} if self._network in self.cache.values else {self._network: timing.reference_ms})
            )
        return self.cache.values[name]

    def rescale_(self, levels: Sequence[int]) -> None:
        """Scale all predictions, so that the one for `levels` equals its measurement."""
        self._weights = self._weights * self.measure(levels) / self(levels)

    def undominated(self, choices: Sequence[np.ndarray]) -> list[np.ndarray]:
        """`choices` without each level for which a higher level is predicted to be at least as fast.

        Each decision is varied alone, with the others at their highest level.
        """
        highest, kept = np.array([options[-1] for options in choices]), []
        for index, options in enumerate(choices):
            times = self(np.where(np.arange(len(choices)) == index, options[:, None], highest))
            best_above = np.append(np.minimum.accumulate(times[::-1])[::-1][1:], np.inf)
            kept.append(options[times < best_above])
        return kept


def _fingerprint(trace: Trace) -> str:
    """A digest of the network's operations and shapes, which identifies it in the latency cache."""
    return digest(
        [
            (op.kind, op.args, op.kwargs, [trace.shapes.get(name) for name in (*op.inputs, op.output)])
            for op in trace.operations
        ]
    )


def _alignment_costs(analysis: Analysis) -> list[Callable[[np.ndarray], Any]]:
    """Two terms: the MACs with every width rounded up to `ALIGNMENT`, and the number of unaligned widths."""
    original, gates, macs = np.array(analysis.sizes), analysis.gates, analysis.costs["macs"]
    return [
        lambda levels: macs(np.minimum(levels + -levels % ALIGNMENT, original)),
        lambda levels: ((levels % ALIGNMENT > 0) & (levels[..., gates] > 0)).sum(-1),
    ]


def _operation_costs(analysis: Analysis) -> tuple[Cost, Cost]:
    """Two terms: the number of operations, and the number of tensor elements that they write."""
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
    """The levels of each row of `ANCHORS`. The seed is fixed, so that later runs find them in the cache."""
    generator, depths = np.random.default_rng(0), np.linspace(-0.5, 0.5, len(choices))
    droppable, plans = np.flatnonzero([options[0] == 0 for options in choices]), []
    for number, (mean, slope, dropped) in enumerate(ANCHORS):
        ratios = mean + slope * depths + generator.uniform(-RATIO_JITTER, RATIO_JITTER, len(choices)) * (mean < 1)
        multiple = ALIGNMENT if number % 2 else 1
        allowed = (c[(c > 0) & ((c % multiple == 0) | (c == c[-1]))] for c in choices)
        levels = np.array([nearest(c, r * c[-1]) for c, r in zip(allowed, ratios, strict=True)])
        levels[generator.permutation(droppable)[: math.ceil(dropped * len(droppable))]] = 0
        plans.append((levels * (levels[analysis.gates] > 0)).tolist())
    return plans
