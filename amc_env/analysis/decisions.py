"""Decisions: what one step of an episode chooses.

A decision's value is its *level*, an integer from 0 to `size`. `size` leaves the network unchanged, and
level / size is the preserve ratio. The wall, the prior, the environment and the agents see only levels. A subclass of
`Decision` says what a level means for its kind.

Dropping a block is level 0 of the block's first decision, which is called its *gate*.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
from torch import Tensor

from amc_env.constraints.widths import rounded_widths
from amc_env.graph.groups import Group
from amc_env.graph.layers import Layer
from amc_env.sparsity.pattern import Pattern
from amc_env.surgery.plan import Plan
from amc_env.surgery.program import Program

Structure = Literal["plain", "inside a residual block", "depthwise", "residual"]
# A sparse layer's level counts hundredths of its weights, or whole blocks of weights if it has fewer than 100 blocks.
# Under 2:4, level 1 is sparse and level 2 is dense.
SPARSITY_LEVELS = 100


@dataclass(frozen=True)
class LayerFeatures:
    """The part of an observation that describes a decision's first layer. `kernel` counts the kernel's elements."""

    structure: Structure
    inputs: int = 1
    stride: int = 1
    kernel: int = 1


@dataclass(frozen=True, eq=False)
class Decision(ABC):
    """The interface of every kind of decision.

    Levels are multiples of `step`. `producers` and `layers` name the modules that `--bounds` and `--exclude` patterns
    are matched against. `lock` is the reason why the decision cannot be changed, if there is one. `group` holds the
    channels that it narrows, if any: their effect on the costs, and the dry run, follow from the group.
    """

    kind: ClassVar[str]
    name: str
    size: int
    step: int
    producers: tuple[str, ...]
    layers: tuple[str, ...]
    lock: str | None
    group: Group | None

    @abstractmethod
    def choices(self, allowed: range, round_to: int | None, is_timed: bool) -> list[int]:
        """Those of the `allowed` levels that an agent may choose, in ascending order."""

    @abstractmethod
    def plan(self, level: int, order: Tensor | None) -> Plan:
        """The part of a plan that carries out `level`. `order` is this decision's `Ranking.order`."""

    @abstractmethod
    def affected_layers(self, program: Program) -> list[Layer]:
        """The layers that lose inputs or weights. Calibration collects full input statistics for them."""

    def cost_change(self, cost: str) -> np.ndarray | None:
        """For each level, the change in "macs" or "params" that narrowing `group` does not account for."""
        return None

    def structure(self, program: Program) -> Structure:
        inside = any(layer.shortcut for layer in self.affected_layers(program))
        return "inside a residual block" if inside else "plain"

    def features(self, program: Program) -> LayerFeatures:
        layer, structure = program.layer_named.get(self.producers[0]), self.structure(program)
        if layer is None:  # an embedding, or a layer that cannot be refitted
            return LayerFeatures(structure)
        inputs = len(program.layer_channels(layer).inputs)
        if layer.window is None:
            return LayerFeatures(structure, inputs)
        return LayerFeatures(structure, inputs, max(layer.window.stride), math.prod(layer.window.kernel))


@dataclass(frozen=True, eq=False)
class WidthDecision(Decision):
    """The level is the number of a group's channels that are kept."""

    kind = "width"
    group: Group

    @classmethod
    def of(cls, group: Group) -> Self:
        return cls(group.name, group.width, group.step, group.producers, group.layers, group.lock, group)

    def choices(self, allowed: range, round_to: int | None, is_timed: bool) -> list[int]:
        return rounded_widths(allowed, self.size, self.step, round_to, is_timed)

    def plan(self, level: int, order: Tensor | None) -> Plan:
        assert order is not None
        return Plan({self.name: tuple(sorted(order[:level].tolist()))})

    def affected_layers(self, program: Program) -> list[Layer]:
        return program.consumers(self.group)

    def structure(self, program: Program) -> Structure:
        if len(self.producers) > 1:
            return "residual"
        layers = [program.layer_named[name] for name in self.layers if name in program.layer_named]
        if any(1 < layer.groups == len(program.layer_channels(layer).inputs) for layer in layers):
            return "depthwise"
        return super().structure(program)


@dataclass(frozen=True, eq=False)
class HeadsDecision(WidthDecision):
    """The level is the number of attention heads that are kept. Rounding applies to channels, so not to heads."""

    kind = "heads"

    def choices(self, allowed: range, round_to: int | None, is_timed: bool) -> list[int]:
        return [level for level in allowed if level % self.step == 0]


@dataclass(frozen=True, eq=False)
class SparsityDecision(Decision):
    """At level i, one layer keeps at most `nonzero[i]` non-zero weights, arranged in `pattern`.

    Under 2:4 there are two levels: 1 is sparse and 2 is dense.
    """

    kind = "sparsity"
    pattern: Pattern
    nonzero: np.ndarray

    @classmethod
    def of(cls, layer: Layer, weight_shape: tuple[int, ...], pattern: Pattern) -> Self:
        nonzero = _nonzero_counts(weight_shape[0], math.prod(weight_shape[1:]), pattern)
        lock = None
        if layer.window and layer.window.transposed:
            lock = "a transposed convolution"
        elif layer.operation.kind == "linear_in_out":
            lock = "its weight is stored as inputs x outputs"
        elif layer.groups > 1 and weight_shape[1] == 1:
            lock = "a depthwise convolution, which has too few weights to spare any"
        elif nonzero[1] == nonzero[-1]:
            lock = f"too small for {pattern}"
        return cls(layer.name, len(nonzero) - 1, 1, (layer.name,), (layer.name,), lock, None, pattern, nonzero)

    def choices(self, allowed: range, round_to: int | None, is_timed: bool) -> list[int]:
        return list(allowed)

    def plan(self, level: int, order: Tensor | None) -> Plan:
        return Plan(pattern=self.pattern, nonzero={self.name: int(self.nonzero[level])} if level < self.size else {})

    def affected_layers(self, program: Program) -> list[Layer]:
        return [program.layer_named[self.name]]

    def cost_change(self, cost: str) -> np.ndarray | None:
        """Zeros do not count as parameters. They save no MACs, because dense kernels still multiply them."""
        return self.nonzero - self.nonzero[-1] if cost == "params" else None


def _nonzero_counts(outputs: int, fan_in: int, pattern: Pattern) -> np.ndarray:
    """For each level, the number of non-zero weights allowed in an outputs x fan-in matrix.

    Every level above 0 keeps at least one block. If the blocks tile the matrix exactly, the counts are whole blocks.
    """
    if pattern.is_two_of_four:
        return outputs * np.array([0, fan_in // 4 * 2 + min(fan_in % 4, 2), fan_in])
    blocks = math.prod(pattern.grid(outputs, fan_in))
    block_size = min(pattern.rows, outputs) * min(pattern.columns, fan_in)
    levels, unit = min(blocks, SPARSITY_LEVELS), block_size if blocks * block_size == outputs * fan_in else 1
    counts = np.arange(levels + 1) * (outputs * fan_in // unit) // levels * unit
    return np.where(np.arange(levels + 1) > 0, np.maximum(counts, block_size), 0)
