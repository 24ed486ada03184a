"""Calibration: statistics of the original network's activations, from which channels are ranked and refitted."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from amc_env.base.pool import SERIAL, Pool
from amc_env.data.batch import Batch
from amc_env.graph.layers import Layer
from amc_env.recovery.layerwise import LayerwisePass
from amc_env.recovery.least_squares import MAX_FAN_IN, RunningSums, Statistics
from amc_env.recovery.moments import measure_moments
from amc_env.recovery.patches import by_group, patches_at, rows_at
from amc_env.recovery.row_weights import RowWeights
from amc_env.surgery.folded import FoldedNetwork
from amc_env.surgery.folding import Moments
from amc_env.surgery.program import Program

# The memory for one network's live activations over all samples. The full refit holds two networks' worth.
ACTIVATION_BYTES = 3 * 2**29
PROXY_SAMPLES = 64
MIN_SAMPLES = 8
# A layer that can lose no inputs or weights uses its X'X only as a preconditioner, so a rough estimate is enough.
# Its X gets about this many times fan-in rows.
ROUGH_ROWS_PER_WEIGHT = 24
# A wide layer with this many times fewer rows than its fan-in gets no X'X. The damping would outweigh it, and its
# factorisations would take most of the search's time.
MIN_WIDE_FAN_IN, WEIGHTS_PER_ROW = 1024, 8
# Tokens are less alike than neighbouring pixels, so a transformer's layers get this many times more rows.
TOKEN_ROW_FACTOR = 8
# Workers sum X'X over this many shards of the samples. Each shard sends back every matrix, so more would not pay.
SHARDS = 8


@dataclass(frozen=True)
class Calibration:
    """Statistics of the original network, by layer name.

    `inputs` holds X'X of the layer's input patches, summed over all uses of a shared weight. It is absent for grouped
    layers, for a fan-in above `MAX_FAN_IN`, and for a wide layer with very few rows.

    The other fields are measured on the few `proxy_samples`: each input channel's variance, each output channel's
    `moments`, and the `targets` of the proxy refit. A layer's target is a pair: randomly chosen output positions, and
    the layer's output at those positions, with any residual shortcut added.
    """

    proxy_samples: Batch
    inputs: dict[str, Statistics]
    input_variances: dict[str, Tensor]
    moments: dict[str, Moments]
    targets: dict[str, tuple[Tensor, Tensor]]
    row_weights: RowWeights


def fan_in(layer: Layer, network: FoldedNetwork) -> int:
    """The number of weights of one output channel: input channels times kernel elements."""
    return network.weights[layer.name].weight[0].numel()


def row_demand(layer: Layer, network: FoldedNetwork) -> int:
    """The fan-in for which `sample_positions` draws rows."""
    return fan_in(layer, network) * (TOKEN_ROW_FACTOR if network.program.has_attention and not layer.window else 1)


def max_samples(program: Program) -> int:
    return max(ACTIVATION_BYTES // program.peak_sample_bytes(), MIN_SAMPLES)


@torch.no_grad()
def calibrate(
    program: Program,
    samples: Batch,
    affected: Collection[str],
    proxy_count: int,
    sparse: Collection[str] = (),
    pool: Pool = SERIAL,
) -> Calibration:
    """`affected` names the layers that can lose inputs or weights, and `sparse` those that can lose weights.

    The first `proxy_count` samples serve the proxy refit.
    """
    original, row_weights = FoldedNetwork(program), RowWeights.measure(program, samples)
    generator = torch.Generator().manual_seed(0)
    summed = _summed_positions(original, samples, affected, sparse, row_weights, generator)
    size = program.chunk * math.ceil(len(samples) / program.chunk / (SHARDS if pool.is_remote else 1))
    shards = (slice(start, start + size) for start in range(0, len(samples), size))
    sum_inputs = partial(_sum_inputs, program, row_weights)
    tasks = [partial(sum_inputs, samples[s], {name: at[s] for name, at in summed.items()}) for s in shards]
    totals: dict[str, RunningSums] = {}
    for sums_by_weight in pool.map(tasks):
        while sums_by_weight:
            weight, sums = sums_by_weight.popitem()
            if totals.setdefault(weight, sums) is not sums:
                totals[weight].merge_(sums)
    statistics = {weight: totals.pop(weight).statistics() for weight in list(totals)}
    inputs = {name: statistics[program.layer_named[name].weight] for name in summed}

    input_variances, moments, targets = {}, {}, {}
    proxy_samples = samples[:proxy_count].clone()
    forward = LayerwisePass(original, proxy_samples)
    for layer in forward.layers():
        if layer.name in affected:
            values = [chunk[layer.input] for chunk in forward.chunks]
            input_variances[layer.name] = measure_moments(forward, layer, values).variance
        branches = [chunk.branch(layer) for chunk in forward.chunks]
        moments[layer.name] = measure_moments(forward, layer, branches)
        outputs = [chunk.finish_(layer, branch) for chunk, branch in zip(forward.chunks, branches, strict=True)]
        if fan_in(layer, original) <= MAX_FAN_IN:
            positions = row_weights.positions(layer, program, proxy_samples, fan_in(layer, original) // 4, generator)
            rows = map(partial(rows_at, layer), outputs, positions.split(program.chunk))
            targets[layer.name] = positions, torch.cat(list(rows))
    return Calibration(proxy_samples, inputs, input_variances, moments, targets, row_weights)


def _summed_positions(
    original: FoldedNetwork,
    samples: Batch,
    affected: Collection[str],
    sparse: Collection[str],
    row_weights: RowWeights,
    generator: torch.Generator,
) -> dict[str, Tensor]:
    """For each layer that gets an X'X, the positions of its rows. They may cover only the first samples."""
    program, found = original.program, {}
    for layer in original.layers:
        columns = fan_in(layer, original)
        has_few_rows = columns >= max(MIN_WIDE_FAN_IN, WEIGHTS_PER_ROW * len(samples) * layer.positions)
        is_skipped = has_few_rows and not layer.is_shared and layer.name not in sparse
        if layer.groups == 1 and columns <= MAX_FAN_IN and not is_skipped:
            demand = row_demand(layer, original) if layer.name in affected and layer.shortcut else columns
            positions = row_weights.positions(layer, program, samples, demand, generator)
            needed = ROUGH_ROWS_PER_WEIGHT * columns // (positions.shape[1] * program.chunk) + 1
            found[layer.name] = positions if layer.name in affected else positions[: needed * program.chunk]
    return found


@torch.no_grad()
def _sum_inputs(
    program: Program, row_weights: RowWeights, samples: Batch, positions: Mapping[str, Tensor]
) -> dict[str, RunningSums]:
    """The sums of the layers' input patches at their `positions`, by the name of the weight."""
    forward, found = LayerwisePass(FoldedNetwork(program), samples), dict[str, RunningSums]()
    for layer in forward.layers():
        has_rows = len(positions.get(layer.name, ())) > 0
        for chunk, here in zip_longest(forward.chunks, positions[layer.name].split(program.chunk) if has_rows else ()):
            x = None if here is None else by_group(patches_at(layer, chunk[layer.input], here), 1)
            output = chunk.advance(layer)
            if x is not None:
                is_weighted = row_weights.applies_to(layer)
                weights = row_weights(layer, here, rows_at(layer, output, here)) if is_weighted else None
                found.setdefault(layer.weight, RunningSums(layer.has_offset)).add(x, x[:, :, :0], weights)
    return found
