"""`Recovered`: the result of the full refit or the proxy refit."""

from dataclasses import dataclass

from amc_env.base.copying import Module
from amc_env.sparsity import record
from amc_env.surgery.folded import FoldedNetwork
from amc_env.surgery.folding import Moments, swap_layout, unfold
from amc_env.surgery.module import narrow_state, stateless_norm_sizes, with_state


@dataclass(frozen=True)
class Recovered:
    """A pruned network with folded norms, and the output mean and variance of each layer whose weights changed."""

    network: FoldedNetwork
    moments: dict[str, Moments]

    def as_module(self, original: Module) -> Module:
        """The same network as a pruned copy of the user's module, with the norms unfolded again."""
        program, selection = self.network.program, self.network.selection
        state = narrow_state(program.trace.state, selection)
        for layer in program.layers:
            if layer.name in self.moments:
                state |= unfold(layer, self.network.weights[layer.name], self.moments[layer.name], state)
                state[layer.weight] = swap_layout(layer, state[layer.weight], self.network.groups(layer))
        norms = stateless_norm_sizes(original, program, selection)
        module = with_state(original, state, norms, dropped=[block.name for block in selection.dropped])
        plan = self.network.plan
        sparse = (layer.weight for layer in program.layers if layer.name in plan.nonzero)
        record.set_record_(module, record.make_record(plan.pattern, sparse))
        return module
