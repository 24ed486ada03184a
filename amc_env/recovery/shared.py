"""The refit of a weight that several layers share: one least-squares fit over all its uses."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from amc_env.data.batch import Batch
from amc_env.graph.layers import Layer
from amc_env.recovery.calibration import fan_in
from amc_env.recovery.least_squares import RunningSums, damped_cholesky, solve
from amc_env.recovery.patches import (
    as_matrix,
    as_weight,
    by_group,
    patches_at,
    rows_at,
    sample_positions,
    valid_positions,
)
from amc_env.surgery.folded import FoldedNetwork, ForwardPass
from amc_env.surgery.folding import Affine

# Each shared weight needs forward passes of its own, so it is fitted on fewer samples than other layers are.
MAX_SAMPLES = 512


def fit_shared_(pruned: FoldedNetwork, original: FoldedNetwork, uses: Sequence[Layer], samples: Batch) -> None:
    """Fit the weight of `uses` in `pruned` to the original's outputs at all of them.

    A later use's input may depend on the weight itself, as in a recurrent block. So the weight is first fitted on the
    original's inputs without the removed channels, and then on the inputs that the pruned network gives with that fit.
    """
    program, first, samples = pruned.program, uses[0], samples[:MAX_SAMPLES]
    generator, groups, take = torch.Generator().manual_seed(0), pruned.groups(first), pruned.selection.take
    positions = [
        sample_positions(use, fan_in(use, pruned), len(samples), generator, valid_positions(use, program, samples))
        for use in uses
    ]
    chunks = list(zip(samples.split(program.chunk), *(each.split(program.chunk) for each in positions), strict=True))
    targets: list[Tensor] = []
    for network in (original, pruned):
        sums, index = RunningSums(first.has_offset), 0
        for chunk, *here in chunks:
            for x, y in _patches_and_outputs(network, chunk, uses, here):
                if network is original:
                    channels = program.layer_channels(first)
                    x = take(channels.inputs, x, 2)
                    targets.append(by_group(take(channels.outputs, y, 1)[:, None], groups))
                sums.add(by_group(x, groups), targets[index])
                index += 1
        statistics, weight = sums.statistics(), pruned.weights[first.name].weight
        factor, _ = damped_cholesky(statistics.gram, statistics.rows)
        matrix, bias = solve(statistics, as_matrix(weight, groups), factor)
        pruned.assign(first, Affine(as_weight(matrix, weight.shape), bias))


def _patches_and_outputs(
    network: FoldedNetwork, batch: Batch, uses: Sequence[Layer], positions: Sequence[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Run `batch` as far as the last use, and yield each use's input patches and output rows at its `positions`."""
    forward, steps = ForwardPass(network, batch), iter(network.steps)
    for use, here in zip(uses, positions, strict=True):
        while (step := next(steps)) is not use:
            forward.advance(step)
        yield patches_at(use, forward[use.input], here), rows_at(use, forward.advance(use), here)
