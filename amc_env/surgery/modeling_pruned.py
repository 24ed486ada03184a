"""A transformers model whose layers were pruned by amc-prune, to sizes that its config cannot describe.

A Hugging Face export holds a copy of this file, followed by the model's classes. It needs only torch and transformers.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from amc_env.base.standalone import restructure_

# The key in config.json. Its `shapes` and `sizes` are the tensors and attributes that differ from the stock model's.
KEY = "amc_prune"
FORMAT = 1


class PrunedModel(nn.Module):
    """Comes before a transformers class among the bases. `prefix` is where this model lies in the saved one."""

    prefix = ""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        record = getattr(config, KEY)
        if record["format"] > FORMAT:
            raise ValueError(f"config.json has format {record['format']}, from a later amc-prune: upgrade amc-prune")
        tensors, modules = self.state_dict(keep_vars=True), dict(self.named_modules())
        for name, shape in within(record["shapes"], self.prefix).items():
            tensors[name].data = tensors[name].new_zeros(shape)  # in place, so that tied tensors stay tied
        for name, sizes in within(record["sizes"], self.prefix).items():
            vars(modules[name]).update({key: tuple(n) if isinstance(n, list) else n for key, n in sizes.items()})
        self.amc_origin = {key: within(entry, self.prefix) for key, entry in record["origin"].items()}
        restructure_(self, self.amc_origin)
        ignored = getattr(self, "_keys_to_ignore_on_load_unexpected", None) or ()
        self._keys_to_ignore_on_load_unexpected = {*ignored, *record["placeholders"]}

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        return super().save_pretrained(*args, **save_options(self, getattr(self.config, KEY), kwargs))  # type: ignore[misc]


def save_options(model: nn.Module, record: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for `save_pretrained`. transformers renames no tensors for custom code, so none are renamed here.

    Without this file, the stock class would fill dropped layers with random weights. An empty tensor under one of their
    names makes it fail instead.
    """
    state = dict(given.get("state_dict") or model.state_dict())
    state |= {name: next(iter(state.values())).new_empty(0) for name in record["placeholders"]}
    return {**given, "state_dict": state, "save_original_format": False}


def within(entries: Any, prefix: str) -> Any:
    """Of a list of names or a dict by name, the part for the submodule that `prefix` names with a dot after it."""
    names = {name: f"{name}.".removeprefix(prefix)[:-1] for name in entries if f"{name}.".startswith(prefix)}
    return list(names.values()) if isinstance(entries, list) else {new: entries[old] for old, new in names.items()}
