"""Running many samples through a network one layer at a time, so that a layer can be fitted before it is run."""

from collections.abc import Iterator

from amc_env.data.batch import Batch
from amc_env.graph.layers import Layer
from amc_env.surgery.folded import FoldedNetwork, ForwardPass


class LayerwisePass:
    """Holds the live activations of all samples, in `chunks` that fit the processor's cache."""

    def __init__(self, network: FoldedNetwork, samples: Batch) -> None:
        self.network = network
        self.chunks = [ForwardPass(network, chunk) for chunk in samples.split(network.program.chunk)]

    def layers(self) -> Iterator[Layer]:
        """Run the steps between layers, and pause before each layer. The caller must advance every chunk past it."""
        for step in self.network.steps:
            if isinstance(step, Layer):
                yield step
            else:
                for chunk in self.chunks:
                    chunk.advance(step)

    def advance(self, layer: Layer) -> None:
        for chunk in self.chunks:
            chunk.advance(layer)
