"""`Scope`: what is traced of the user's network, which is all of it or some of its parts."""

from dataclasses import dataclass

import torch
from torch import nn

from amc_env.base.copying import working_copy
from amc_env.base.devices import CPU
from amc_env.base.outputs import OutputChoice, put_first_
from amc_env.base.versions import FIRST_ANALYSIS, NEWEST_ANALYSIS
from amc_env.data.batch import Batch
from amc_env.errors import InputError
from amc_env.graph.standard_layers import use_standard_layers_
from amc_env.parts.wiring import Parts, Wiring


@dataclass(frozen=True)
class Scope:
    """Without a `wiring`, the whole network is traced.

    `reason` says why parts were chosen, and is None if the user named them. The costs are then the parts' alone.
    """

    version: int = NEWEST_ANALYSIS
    output: OutputChoice = None
    wiring: Wiring | None = None
    reason: str | None = None

    @property
    def parts(self) -> list[str]:
        return self.wiring.names if self.wiring else []

    @property
    def costs_parts_only(self) -> bool:
        return self.wiring is not None and self.reason is None

    def traced_(self, working: nn.Module) -> nn.Module:
        """The module to trace, made from a working copy of the whole network or of a pruned one."""
        if self.version > FIRST_ANALYSIS:
            use_standard_layers_(working)
        return Parts(working, self.wiring) if self.wiring else put_first_(working, self.output)

    def whole(self, model: nn.Module, device: torch.device = CPU) -> nn.Module:
        """A working copy that takes the user's data, and returns the chosen output first."""
        return put_first_(working_copy(model, device), self.output)

    def only_parts(self, model: nn.Module, device: torch.device = CPU) -> nn.Module:
        """A working copy of the parts, which takes their `inputs`."""
        assert self.wiring is not None
        return working_copy(Parts(model, self.wiring), device)

    def inputs(self, model: nn.Module, samples: Batch) -> Batch:
        """What the traced module takes for these samples of the user's data."""
        if self.wiring is None:
            return samples
        if (captured := self.wiring.capture(working_copy(model), samples)) is None:
            raise InputError(
                f"none of {len(samples)} samples reaches all of {', '.join(self.parts)}: give more data, or name the "
                "parts that always run with --submodule"
            )
        return captured
