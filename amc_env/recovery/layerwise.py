"""Running many samples through a network one layer at a time, so that a layer can be fitted before it is run."""

import copy
from collections.abc import Iterator
from typing import Self

from torch import Tensor

from amc_env.data.batch import Batch
from amc_env.graph.layers import Layer, up_to_last_layer
from amc_env.recovery.patches import valid_positions
from amc_env.surgery.folded import FoldedNetwork, ForwardPass


class LayerwisePass:
    """Holds the live activations of all samples, in `chunks` that fit the processor's cache."""

    def __init__(self, network: FoldedNetwork, samples: Batch) -> None:
        self.network, self._samples = network, samples
        self.chunks = [ForwardPass(network, chunk) for chunk in samples.split(network.program.chunk)]
        # The steps after the last layer are not run: a language model's scores for all samples would not fit in memory.
        self._steps = up_to_last_layer(network.steps)

    def continued(self, network: FoldedNetwork) -> Self:
        """A copy that goes on in `network`, which has the next span of steps."""
        forward = copy.copy(self)
        forward.network, forward._steps = network, network.steps
        forward.chunks = [chunk.continued(network) for chunk in self.chunks]
        return forward

    def layers(self) -> Iterator[Layer]:
        """Run the steps between layers, and pause before each layer. The caller must advance every chunk past it."""
        for step in self._steps:
            if isinstance(step, Layer):
                yield step
            else:
                for chunk in self.chunks:
                    chunk.advance(step)

    def valid(self, layer: Layer) -> Tensor | None:
        return valid_positions(layer, self.network.program, self._samples)

    def advance(self, layer: Layer) -> None:
        for chunk in self.chunks:
            chunk.advance(layer)
