"""`Recovered`: a pruned network after a refit or a distillation, and its conversion to the user's module."""

from dataclasses import dataclass
from typing import Self

from amc_env.base.copying import Module
from amc_env.base.quantisation import quantiser_state
from amc_env.graph.layers import Layer
from amc_env.graph.weight_rules import layer_name
from amc_env.recovery.calibration import fan_in
from amc_env.recovery.least_squares import MAX_FAN_IN
from amc_env.sparsity import record
from amc_env.surgery.computed import computed_weights, stored_weights
from amc_env.surgery.folded import FoldedNetwork
from amc_env.surgery.folding import Moments, swap_layout, unfold
from amc_env.surgery.module import attribute_sizes, narrow_state, stateless_norm_sizes, with_state
from amc_env.surgery.plan import Plan
from amc_env.surgery.program import Program


@dataclass(frozen=True)
class Recovered:
    """A pruned network with folded norms.

    `moments` has an entry for each layer whose weights changed: its outputs' mean and variance, which become its
    BatchNorm's statistics, or None if they were not measured.
    """

    network: FoldedNetwork
    moments: dict[str, Moments | None]

    @classmethod
    def cut_only(cls, program: Program, plan: Plan) -> Self:
        """With no recovery: the original's weights are sliced, and a sparse layer keeps its largest."""
        network = FoldedNetwork(program, plan)
        for layer in network.layers:
            network.mask_by_magnitude(layer)
        return cls(network, dict.fromkeys(plan.nonzero))

    def as_module(self, original: Module) -> Module:
        """The same network as a pruned copy of the user's module, with the norms unfolded again."""
        network, program, selection = self.network, self.network.program, self.network.selection
        state = narrow_state(program.trace.state, selection)
        state |= {name: tensor for name, tensor in network.stored.items() if name in state}
        for layer in network.layers:
            if layer.name in self.moments:
                state |= computed_weights(layer, program.trace, state, selection)
                state |= unfold(layer, network.weights[layer.name], self.moments[layer.name], state)
                state[layer.weight] = swap_layout(layer, state[layer.weight], network.groups(layer))
                state |= stored_weights(layer, program.trace, state, selection)
        norms = stateless_norm_sizes(original, program, selection)
        state = {name: state[name] for name in state.keys() - quantiser_state(original)}
        attributes = attribute_sizes(program, selection)
        module = with_state(original, state, norms, None, selection.identities, attributes, selection.stand_ins)
        sparse = (layer.weight for layer in program.layers if layer.name in network.plan.nonzero)
        record.set_record_(module, record.make_record(network.plan.pattern, sparse))
        return module


def can_refit(layer: Layer, network: FoldedNetwork) -> bool:
    """False for a sparse or shared weight with a fan-in above `MAX_FAN_IN`, which the dual solver does not handle."""
    return fan_in(layer, network) <= MAX_FAN_IN or not (layer.is_shared or layer.name in network.plan.nonzero)


def layers_not_refitted(network: FoldedNetwork) -> list[str]:
    """The convolutions and Linears that lose inputs or weights, and that the full refit cannot solve."""
    program, names = network.program, []
    for step in network.steps:
        operation = step.operation if isinstance(step, Layer) else step
        if isinstance(step, Layer) and can_refit(step, network):
            continue
        if channels := program.channels.layer_channels.get(operation.output):
            name, inputs = layer_name(operation, program.trace), channels.inputs
            if name in network.plan.nonzero or (channels.groups < len(inputs) > network.selection.size(inputs)):
                names.append(name)
    return list(dict.fromkeys(names))
