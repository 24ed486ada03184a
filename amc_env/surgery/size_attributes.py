"""Widths that a module keeps in a plain attribute, as in `x.split(self.half, 1)`, and that must change with a cut.

The trace shows only the number. So an attribute with that value is a guess, which the dry run must prove.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import combinations, islice

import numpy as np
from torch import nn

from amc_env.graph.groups import Group
from amc_env.surgery.program import Program

Attributes = Mapping[tuple[str, str], np.ndarray]
# A class, and the name of one of its attributes.
Kind = tuple[type, str]
# For one group, at most this many sets of attributes are tried, smallest first, and then all of them together.
MAX_TRIALS = 12
# These are changed even if the dry run passes without them, since code that it does not reach may read them.
HEAD_SIZES = re.compile(r"(.*_)?(heads|n_head|nhead|all_head_size|inner_dim|attn_dim|split_size|key_value_groups)")
# The number of query heads for each key. It follows the heads only if they all share one key.
PER_KEY = "key_value_groups"


class Candidates:
    """The attributes that equal a number of the group's channels, in the modules that work on those channels.

    Instances of one class are tried together. `signature` is equal for groups that the same code handles.
    """

    def __init__(self, model: nn.Module, program: Program, group: Group) -> None:
        self._has_heads, span = group.has_heads, program.channels.span(group)
        heads = (product.ids for product in program.channels.products.values())
        has_several_keys = any(len(ids) > group.width and span.start <= ids[0] < span.stop for ids in heads)
        self._by_kind: dict[Kind, dict[tuple[str, str], np.ndarray]] = defaultdict(dict)
        classes = set()
        for name, ids in _widths(program, group):
            classes.add(type(module := model.get_submodule(name)))
            if type(module).__module__.startswith("torch.nn"):
                continue  # surgery/module.py resizes PyTorch's own layers
            settings = vars(module)
            if group.has_heads and hasattr(config := settings.get("config"), "__dict__"):
                settings = settings | {f"config.{k}": v for k, v in vars(config).items() if HEAD_SIZES.fullmatch(k)}
            for key, value in settings.items():
                if type(value) is int and value == len(ids) and key != "layer_idx":
                    if has_several_keys and key.endswith(PER_KEY):
                        continue
                    self._by_kind[type(module), key].setdefault((name, key), ids)
        self.kinds = frozenset(self._by_kind)
        self.signature = self.kinds, frozenset(classes)

    def of(self, kinds: Collection[Kind]) -> Attributes:
        return {key: ids for kind in kinds for key, ids in self._by_kind[kind].items()}

    def named(self) -> list[Kind]:
        """Those whose names say that they count heads."""
        return [
            kind for kind in self._by_kind if self._has_heads and HEAD_SIZES.fullmatch(kind[1]) and "." not in kind[1]
        ]

    def search(self, works: Callable[[Attributes], bool]) -> Collection[Kind] | None:
        """The `named` kinds and the fewest others with which cutting the group `works`. None if none are found."""
        named = self.named()
        others = sorted((kind for kind in self._by_kind if kind not in named), key=lambda kind: "." not in kind[1])
        subsets = (subset for count in range(len(others)) for subset in combinations(others, count))
        trials = [(*named, *subset) for subset in (*islice(subsets, MAX_TRIALS), others)]
        if named:  # a name may mislead, since sizes can be equal by chance
            trials += [(), *combinations(named, len(named) - 1)]
        return next((kinds for kinds in dict.fromkeys(trials) if works(self.of(kinds))), None)


def _widths(program: Program, group: Group) -> Iterator[tuple[str, np.ndarray]]:
    """Each size argument, operand and layer output that holds channels of the group, with its module's name."""
    channels = program.channels
    for operation in program.trace.operations:
        found = [size.ids for size in channels.sizes.get(operation.output, ())]
        if found and (operand := channels.values.get((*operation.inputs, "")[0])):
            found.append(operand.ids)
        if layer := channels.layer_channels.get(operation.output):
            found.append(layer.outputs)
        for ids in found:
            if channels.occurs_in(group, ids):
                yield operation.module, ids
