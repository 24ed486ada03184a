"""Finds out whether a network's Linears may skip padding, which is half of a batch of sentences."""

import copy

import torch

from amc_env.data.batch import Batch
from amc_env.data.padding import real_rows
from amc_env.graph.layers import Layer, up_to_last_layer
from amc_env.surgery.folded import FoldedNetwork, ForwardPass
from amc_env.surgery.program import Program

# With a larger share of real positions, gathering them costs about as much as it saves.
MAX_REAL_SHARE = 0.8
MAX_CHUNK_FACTOR = 4
TOLERANCE = 1e-3


@torch.no_grad()
def skipping_padding(program: Program, samples: Batch) -> Program:
    """A copy of `program` that `skips_padding`, if the most padded of `samples` prove that harmless. Else `program`.

    The proof fails for a network that reads its padding, such as one that averages over all positions.
    """
    masks = [mask.flatten(1).float().mean(1).cpu() for mask in samples.valid()]
    if not masks or not program.has_attention:
        return program
    shares = torch.stack(masks).mean(0)
    if shares.mean() > MAX_REAL_SHARE:
        return program
    skipping, padded = copy.copy(program), samples[shares.argsort(stable=True)[:2]].at_least_two().to(program.device)
    skipping.skips_padding = True
    skipping.chunk *= min(round(1 / max(float(shares.mean()), 1e-3)), MAX_CHUNK_FACTOR)
    passes = [ForwardPass(FoldedNetwork(each), padded.map(torch.clone)) for each in (program, skipping)]
    for step in up_to_last_layer(program.steps):
        values = [forward.advance(step) for forward in passes]
        if isinstance(step, Layer):
            plain, skipped = (real_rows(value, -1, padded.valid()) for value in values)
            if not (plain - skipped).norm() <= TOLERANCE * plain.norm():
                return program
    return skipping
