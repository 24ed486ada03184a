"""Widths that a module keeps in a plain attribute, as in `x.split(self.half, 1)`, and that must change with a cut.

The trace shows only the number. So an attribute with that value is a guess, which the dry run must prove.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import combinations, islice

import numpy as np
from torch import nn

from amc_env.graph.groups import Group
from amc_env.surgery.program import Program

Attributes = Mapping[tuple[str, str], np.ndarray]
# For one group, at most this many sets of attributes are tried, smallest first, and then all of them together.
MAX_TRIALS = 6


def find_attributes(
    model: nn.Module, program: Program, group: Group, works: Callable[[Attributes], bool]
) -> Attributes:
    """The fewest attributes with which cutting `group` `works`, or none. Instances of one class are tried together."""
    by_class = _candidates(model, program, group)
    subsets = (subset for count in range(1, len(by_class)) for subset in combinations(by_class, count))
    for subset in (*islice(subsets, MAX_TRIALS), by_class):
        attributes = {key: ids for each in subset for key, ids in each.items()}
        if attributes and works(attributes):
            return attributes
    return {}


def _candidates(model: nn.Module, program: Program, group: Group) -> list[Attributes]:
    """The calling module's attributes that equal a size argument, or the width that the operation is applied to."""
    channels, span = program.channels, program.channels.span(group)
    by_class: dict[tuple[type, str], dict[tuple[str, str], np.ndarray]] = defaultdict(dict)
    for name, sizes in channels.sizes.items():
        operation = program.trace.producers[name]
        module, operand = model.get_submodule(operation.module), channels.values.get((*operation.inputs, "")[0])
        if type(module).__module__.startswith("torch.nn") and not list(module.children()):
            continue  # surgery/module.py resizes PyTorch's own layers
        for ids in (*(size.ids for size in sizes), *([operand.ids] if operand else [])):
            if ((ids >= span.start) & (ids < span.stop)).any():
                for key, value in vars(module).items():
                    if type(value) is int and value == len(ids):
                        by_class[type(module), key].setdefault((operation.module, key), ids)
    return list(by_class.values())
