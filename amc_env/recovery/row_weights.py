"""Weights for the rows of a transformer's least-squares fits. Its tokens are far from equally important.

A classifier may read only one token, such as the first. In its later layers, that token's row then decides the output.

A few tokens, such as a language model's first, have residual values that are dozens of times the others'. They would
dominate a plain fit, although the norm that follows sees only each token's relative error.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import torch
from torch import Tensor

from amc_env.base.devices import to_device_of
from amc_env.data.batch import Batch
from amc_env.errors import is_out_of_memory
from amc_env.graph.layers import Layer
from amc_env.recovery.patches import NO_POSITION, all_rows, row_positions, sample_positions, valid_positions
from amc_env.surgery.folded import FoldedNetwork, ForwardPass
from amc_env.surgery.folding import Affine
from amc_env.surgery.program import Program

GRADIENT_SAMPLES, GRADIENT_BATCH = 16, 2
# A position is salient if it has this share of a typical sample's squared gradient.
MIN_SHARE = 0.15
# The salient positions get only this much of their share. Their few rows alone would be overfitted.
TRUST = 0.5


@dataclass(frozen=True)
class RowWeights:
    """`shares[name][p]` is position p's share of a sample's weight in that layer, or 0 if it is not salient."""

    has_attention: bool
    shares: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def measure(cls, program: Program, samples: Batch) -> Self:
        """Only a network that gives one vector for each sample can have salient positions."""
        shapes = (program.trace.shapes.get(name, ()) for name in program.trace.outputs)
        if not program.has_attention or any(len(shape) > 2 for shape in shapes):
            return cls(program.has_attention)
        try:
            medians = dict(_gradient_shares(program, samples[:GRADIENT_SAMPLES]))
        except RuntimeError as error:  # an operator has no derivative, or its input was overwritten
            if is_out_of_memory(error):
                raise
            return cls(True)
        salient = {name: median * (median >= MIN_SHARE) for name, median in medians.items()}
        return cls(True, {name: TRUST * each / each.sum().clamp_min(1) for name, each in salient.items() if each.any()})

    def positions(
        self, layer: Layer, program: Program, samples: Batch, fan_in: int, generator: torch.Generator
    ) -> Tensor:
        """`sample_positions` for a fit with this `fan_in`: the salient positions first, and never padding."""
        valid = valid_positions(layer, program, samples)
        return sample_positions(layer, fan_in, len(samples), generator, valid, self.shares.get(layer.name))

    def applies_to(self, layer: Layer) -> bool:
        return layer.name in self.shares or self.is_normalised(layer)

    def is_normalised(self, layer: Layer) -> bool:
        """Whether the layer adds to a transformer's residual, which a norm then scales token by token."""
        return self.has_attention and _has_tokens(layer) and layer.shortcut is not None

    def __call__(self, layer: Layer, positions: Tensor, target: Tensor) -> Tensor | None:
        """A column for the rows at `positions`, whose outputs in the original are `target`. None if all weigh 1."""
        weights = None
        if self.is_normalised(layer):
            squares = target.square().sum(-1, keepdim=True).clamp_min(1e-30)
            weights = (squares.median() / squares).clamp_max(1)
        if (shares := self.shares.get(layer.name)) is None:
            return weights
        counts = (positions != NO_POSITION).sum(1)
        odds = shares[row_positions(layer, positions)] / (1 - shares.sum())
        factors = to_device_of((odds * counts.repeat_interleave(counts)).clamp_min(1), target).view(
            *target.shape[:-1], 1
        )
        return factors if weights is None else factors * weights


def _has_tokens(layer: Layer) -> bool:
    return layer.window is None and layer.groups == 1 and layer.positions > 1


@torch.inference_mode(False)
@torch.enable_grad()
def _gradient_shares(program: Program, samples: Batch) -> Iterator[tuple[str, Tensor]]:
    """For each layer, the median over the samples of each position's share of |d(r'y) / d(layer's output)|^2.

    y is the network's output, and r is random.
    """
    network, generator = FoldedNetwork(program), torch.Generator().manual_seed(0)
    squares: dict[str, list[Tensor]] = defaultdict(list)

    def record(layer: Layer, gradient: Tensor) -> None:
        squares[layer.name].append(all_rows(layer, gradient).square().sum(1).view(-1, layer.positions).cpu())

    for layer in network.layers:
        affine = network.weights[layer.name]
        network.assign(layer, Affine(affine.weight, affine.bias.clone().requires_grad_()))
    for part in samples.split(GRADIENT_BATCH):
        forward = ForwardPass(network, part.map(Tensor.clone))
        for step in network.steps:
            value = forward.advance(step)
            if isinstance(step, Layer) and _has_tokens(step):
                value.register_hook(partial(record, step))
        outputs = [y for y in map(forward.__getitem__, program.trace.outputs) if getattr(y, "requires_grad", False)]
        directions = [to_device_of(torch.randn(y.shape, generator=generator), y) for y in outputs]
        torch.autograd.backward(outputs, directions)
    for name, parts in squares.items():
        rows = torch.cat(parts)
        yield name, (rows / rows.sum(1, keepdim=True)).nan_to_num(0).median(0).values
