"""A `FoldedNetwork` as trainable parameters, in units in which each layer's inputs and outputs are standardised.

Folded norms make a training step about a third cheaper, and leave no batch statistics to go wrong on few samples. The
change of units does for the optimizer what BatchNorm did: it centres the inputs, and scales each channel's steps.
"""

import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from amc_env.data.batch import Batch
from amc_env.graph.layers import Layer
from amc_env.recovery.layerwise import LayerwisePass
from amc_env.recovery.moments import advance_and_measure_, measure_moments
from amc_env.recovery.recovered import Recovered
from amc_env.surgery.folded import FoldedNetwork
from amc_env.surgery.folding import Affine, Moments, per_output
from amc_env.tuning.muon import parameter_group
from amc_env.tuning.trainable import MIN_VECTOR_RMS

# An input's variance is raised by this share of the mean variance, so that a dead input gets no huge weights.
INPUT_FLOOR = 0.1
# A bias's step, in standard deviations of its output, is this times the learning rate.
BIAS_RATE = 0.5


@dataclass(frozen=True)
class StandardisedLayer:
    """y = `output_scale` * (`weight` * (x - `input_mean`) / `input_scale` + `bias`).

    `mask` is false at a sparse layer's zeros. A layer that cannot store an offset has no `bias`.
    """

    weight: Tensor
    bias: Tensor | None
    input_mean: Tensor
    input_scale: Tensor
    output_scale: Tensor
    mask: Tensor | None

    @classmethod
    def of(cls, layer: Layer, network: FoldedNetwork, inputs: Moments, outputs: Moments) -> Self:
        affine, groups = network.weights[layer.name], network.groups(layer)

        def per_input(values: Tensor) -> Tensor:
            rows = values.view(groups, -1, *[1] * (affine.weight.ndim - 2))
            return rows.repeat_interleave(len(affine.weight) // groups, 0) if groups > 1 else rows

        mean = inputs.mean * layer.has_offset
        variance = inputs.variance + (inputs.mean - mean).square()
        input_scale = per_input(variance + INPUT_FLOOR * variance.mean() * (groups < len(variance)) + 1e-12).sqrt()
        output_scale = (outputs.variance + 1e-12).sqrt()
        weight = affine.weight * input_scale / per_output(output_scale, affine.weight)
        bias = (affine.bias + (affine.weight * per_input(mean)).flatten(1).sum(1)) / output_scale
        mask = affine.weight != 0 if layer.name in network.plan.nonzero else None
        bias_parameter = bias.requires_grad_() if layer.has_offset else None
        return cls(weight.requires_grad_(), bias_parameter, per_input(mean), input_scale, output_scale, mask)

    def affine(self) -> Affine:
        weight = self.weight * per_output(self.output_scale, self.weight) / self.input_scale
        weight = weight if self.mask is None else weight * self.mask
        if self.bias is None:
            return Affine(weight, torch.zeros_like(self.output_scale))
        return Affine(weight, self.bias * self.output_scale - (weight * self.input_mean).flatten(1).sum(1))


class StandardisedNetwork:
    """`parameters` has every tensor that is trained, by a name. `samples` give the layers' moments."""

    @torch.no_grad()
    def __init__(self, start: FoldedNetwork, samples: Batch) -> None:
        self._start, self._samples, trace = start, samples, start.program.trace
        inputs, outputs = _measure(start, samples)
        self._layers = {
            layer.name: StandardisedLayer.of(layer, start, inputs[layer.name], outputs[layer.name])
            for layer in start.layers
            if layer is start.uses(layer)[0]
        }
        trained = trace.parameters - trace.frozen
        # Embeddings stay as they are: a few samples reach too few of their rows.
        self._others = {
            name: tensor.clone().requires_grad_()
            for name, tensor in start.stored.items()
            if name in trained and tensor.is_floating_point() and tensor.numel()
            if not any(use.kind.startswith("embedding") for use in trace.consumers[name])
        }
        self.parameters = self._others | {f"{name}/weight": layer.weight for name, layer in self._layers.items()}
        self.parameters |= {f"{name}/bias": each.bias for name, each in self._layers.items() if each.bias is not None}

    def parameter_groups(self, rate: float) -> list[dict[str, Any]]:
        groups = []
        for layer in self._layers.values():
            groups.append(parameter_group(layer.weight, rate, is_matrix=True))
            if layer.bias is not None:
                groups.append({"params": [layer.bias], "peak": BIAS_RATE * rate, "is_matrix": False})
        for tensor in self._others.values():
            groups.append(parameter_group(tensor, BIAS_RATE * rate, False, MIN_VECTOR_RMS * (tensor.ndim < 2)))
        return groups

    def folded(self) -> FoldedNetwork:
        """The network with the current parameters. Gradients flow back to them."""
        network = copy.copy(self._start)
        network.weights, network.stored = {}, network.stored | {name: t.clone() for name, t in self._others.items()}
        for name, layer in self._layers.items():
            network.assign(network.program.layer_named[name], layer.affine())
        return network

    @torch.no_grad()
    def recovered(self) -> Recovered:
        network = self.folded()
        return Recovered(network, dict(_measure(network, self._samples)[1]))


def _measure(network: FoldedNetwork, samples: Batch) -> tuple[dict[str, Moments], dict[str, Moments]]:
    """The moments of each layer's inputs, and of its outputs before the residual sum."""
    forward, inputs, outputs = LayerwisePass(network, samples), {}, {}
    for layer in forward.layers():
        inputs[layer.name] = measure_moments(forward, layer, [chunk[layer.input] for chunk in forward.chunks])
        outputs[layer.name] = advance_and_measure_(forward, layer)
    return inputs, outputs
