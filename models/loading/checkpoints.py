"""Reading the common checkpoint layouts, without running any pickled code."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeGuard

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from models.data.preprocessing import Preprocessing
from models.errors import LoadError
from models.loading.torch_files import StandIn, holds_code, load_restricted

FORMAT = 1
METADATA_KEY = "amc_checkpoint"
WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "net")
# An exponential moving average (EMA) of the weights is used only if none of `WEIGHT_KEYS` holds a state dict.
EMA_KEYS = ("state_dict_ema", "ema_state_dict", "model_ema", "ema_model", "ema")
# The step counter that `torch.optim.swa_utils.AveragedModel` adds to its state dict.
EMA_COUNTER = "n_averaged"
# The usual names of the attribute in which a LightningModule stores its network.
LIGHTNING_PREFIXES = ("model.", "net.", "network.")
# The prefixes that DataParallel and `torch.compile` add.
WRAPPER_PREFIXES = ("module.", "_orig_mod.")
MISMATCHES_SHOWN = 3
# Other keys are searched to this depth, as in {"networks": {"generator": state_dict}}.
MAX_DEPTH = 3
# A copy of the network under a name that holds this word is used only if there is no other.
EMA_WORD = re.compile(r"(^|[._])ema([._]|$)", re.IGNORECASE)
# torchvision renames these keys of its published DenseNet and ViT files when it loads them.
RENAMED = {r"\.(norm|conv)\.([12])\.": r".\1\2.", r"\.mlp\.linear_1\.": ".mlp.0.", r"\.mlp\.linear_2\.": ".mlp.3."}
EXTRA_STATE = "_extra_state"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: dict[str, Tensor]
    preprocessing: Preprocessing | None = None

    def find(self, name: str) -> Tensor | None:
        """The tensor `name` or, if several networks are stored, the first one's."""
        if name in self.tensors:
            return self.tensors[name]
        return next((tensor for key, tensor in self.tensors.items() if key.endswith(f".{name}")), None)

    def size(self, name: str, axis: int) -> int | None:
        tensor = self.find(name)
        return tensor.shape[axis] if tensor is not None and tensor.ndim > axis else None

    def under(self, prefix: str) -> "Checkpoint":
        """The tensors whose names start with `prefix`, stripped of it and of any wrapper prefixes that all share."""
        tensors = {name.removeprefix(prefix): t for name, t in self.tensors.items() if name.startswith(prefix)}
        wrapper = next((p for p in WRAPPER_PREFIXES if tensors and all(name.startswith(p) for name in tensors)), None)
        return replace(self, tensors=tensors).under(wrapper) if wrapper else replace(self, tensors=tensors)

    def without_lightning_prefix(self) -> "Checkpoint":
        """Strip a Lightning prefix that more than half of the tensors have.

        This is for built-in, torchvision and timm networks, whose sizes are read from the checkpoint before they are
        built. It is unsafe for a user's network, which may itself have a submodule called `model`.
        """
        names = [name for name in self.tensors if not EMA_WORD.search(name)]
        counts = {prefix: sum(name.startswith(prefix) for name in names) for prefix in LIGHTNING_PREFIXES}
        return self.under(next((prefix for prefix, count in counts.items() if 2 * count > len(names)), ""))


def read_checkpoint(path: Path) -> Checkpoint:
    if path.is_dir() or path.name.endswith(".index.json"):
        files = [read_checkpoint(file) for file in _shards(path)]
        return Checkpoint(path, {name: t for file in files for name, t in file.tensors.items()}, files[0].preprocessing)
    if not path.is_file():
        raise LoadError(f"{path} is not a file: give --weights a state dict, checkpoint or .safetensors file")
    tensors, preprocessing = (
        _read_safetensors(path) if path.suffix.lower() == ".safetensors" else (_read_torch(path), None)
    )
    tensors = {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[2] != EMA_COUNTER}
    return Checkpoint(path, tensors, preprocessing).under("")


def checkpoint_bytes(model: nn.Module, preprocessing: Preprocessing) -> bytes:
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    metadata = {METADATA_KEY: json.dumps({"format": FORMAT, "mean": preprocessing.mean, "std": preprocessing.std})}
    return save(tensors, metadata)


def load_weights_(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Load the checkpoint into `model`, or raise a `LoadError` that lists the first mismatches."""
    expected = model.state_dict(keep_vars=True)
    found = _for_network(expected, checkpoint)
    mismatches = []
    for name, tensor in expected.items():
        if name not in found:
            if not _is_optional(name):
                mismatches.append(f"{name} is missing")
        elif name.endswith(EXTRA_STATE):
            if any(isinstance(leaf, StandIn) for leaf in tree_leaves(found[name])):
                raise LoadError(
                    f"{name} in {checkpoint.path} holds pickled objects, which could run code: load the weights in "
                    "your own function, and leave --weights out"
                )
        elif found[name].shape != tensor.shape:
            mismatches.append(f"{name} is {tuple(found[name].shape)}, not {tuple(tensor.shape)}")
        elif not found[name].isfinite().all():
            raise LoadError(f"{name} in {checkpoint.path} holds NaN or infinity: use an earlier checkpoint")
    mismatches += [f"{name} is not in the network" for name in found if name not in expected]
    if mismatches:
        more = len(mismatches) - MISMATCHES_SHOWN
        listed = "; ".join(mismatches[:MISMATCHES_SHOWN]) + (f"; and {more} more" if more > 0 else "")
        raise LoadError(
            f"{checkpoint.path} does not fit the network ({listed}): "
            "check that --model names the network that these weights belong to"
        )
    state = model.state_dict()  # it carries the modules' versions, without which some refuse to load
    state.update(found)
    model.load_state_dict(state, strict=False)


def _is_optional(name: str) -> bool:
    return name.endswith(("num_batches_tracked", EXTRA_STATE))


def _shards(path: Path) -> list[Path]:
    """The weight files that an index names. A folder must hold one index, or else one `.safetensors` file."""
    if path.is_dir():
        patterns = "*.safetensors.index.json", "*.safetensors", "*.index.json"
        files = next(filter(None, (sorted(path.glob(pattern)) for pattern in patterns)), [])
        if len(files) != 1:
            raise LoadError(f"{path} holds {len(files) or 'no'} .safetensors files or indexes: give --weights one file")
        return _shards(files[0]) if files[0].suffix == ".json" else files
    try:
        names = sorted({Path(name).name for name in json.loads(path.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise LoadError(f"{path} is not an index of weight files: give --weights the index that lists them") from error
    if not names or (missing := next((name for name in names if not path.with_name(name).is_file()), None)):
        raise LoadError(f"{path} names {missing if names else 'no file'}, which is missing: copy every shard beside it")
    return [path.with_name(name) for name in names]


def _unwrapped(name: str) -> str:
    """Remove wrapper prefixes anywhere in `name`: a submodule may have been compiled or parallelised separately."""
    return ".".join(part for part in name.split(".") if f"{part}." not in WRAPPER_PREFIXES)


def _for_network(expected: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The network's tensors under its own names, even if it was saved as a part of a larger module or beside others."""
    shapes = {name: tensor.shape for name, tensor in expected.items() if not _is_optional(name)}
    whole = _with_own_names(expected, checkpoint.tensors)
    if shapes.keys() <= whole.keys():
        return whole
    firsts = [_unwrapped(name) for name in shapes if expected[name] is expected[next(iter(shapes))]]
    prefixes = [
        name.removesuffix(first) for name in checkpoint.tensors for first in firsts if name.endswith(f".{first}")
    ]
    parts = {prefix: _with_own_names(expected, checkpoint.under(prefix).tensors) for prefix in prefixes}
    complete = {prefix: part for prefix, part in parts.items() if shapes.keys() <= part.keys()}
    fitting = [prefix for prefix, part in complete.items() if all(part[name].shape == shapes[name] for name in shapes)]
    fitting = [prefix for prefix in fitting if not EMA_WORD.search(prefix)] or fitting
    if len(fitting) > 1:
        raise LoadError(
            f"{checkpoint.path} holds this network under both {fitting[0]} and {fitting[1]}: save only one of them"
        )
    return complete[fitting[0]] if fitting else next(iter(complete.values()), whole)


def _with_own_names(expected: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undo wrapper prefixes and torchvision's old names, and repeat a tied tensor that was saved under one name."""
    own = {_unwrapped(name): name for name in expected}

    def own_name(name: str) -> str:
        forms = (_unwrapped(name), *(re.sub(old, new, _unwrapped(name)) for old, new in RENAMED.items()))
        return name if name in expected else next((own[form] for form in forms if form in own), name)

    found = {own_name(name): tensor for name, tensor in tensors.items()}
    by_id = {id(expected[name]): t for name, t in found.items() if name in expected and not _is_optional(name)}
    return {name: by_id[id(tensor)] for name, tensor in expected.items() if id(tensor) in by_id} | found


def _read_safetensors(path: Path) -> tuple[dict[str, Tensor], Preprocessing | None]:
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            stored = json.loads((file.metadata() or {}).get(METADATA_KEY, "null"))
    except (SafetensorError, OSError, ValueError) as error:
        raise LoadError(f"{path} is not a readable .safetensors file: copy or save it again") from error
    if not tensors:
        raise LoadError(f"{path} holds no weights: save the network's state_dict()")
    if stored is None:
        return tensors, None
    if stored["format"] > FORMAT:
        raise LoadError(f"{path} has format {stored['format']}, from a later amc-prune: upgrade amc-prune")
    return tensors, Preprocessing(tuple(stored["mean"]), tuple(stored["std"]))


def _read_torch(path: Path) -> dict[str, Tensor]:
    """Under other keys than the usual ones, every state dict is returned, with its keys as a prefix."""
    content, foreign = load_restricted(path)
    if isinstance(content, Mapping):
        for candidate in (*(content.get(key) for key in (*WEIGHT_KEYS, *EMA_KEYS)), content):
            if _is_state_dict(candidate):
                return dict(candidate)
    found = dict(_state_dicts(content, "", MAX_DEPTH))
    if found:
        return {prefix * (len(found) > 1) + name: t for prefix, state in found.items() for name, t in state.items()}
    if foreign:
        raise holds_code(path, foreign[0])
    raise LoadError(f"{path} holds no state dict: save the weights with torch.save(model.state_dict(), path)")


def _state_dicts(content: Any, prefix: str, depth: int) -> Iterator[tuple[str, Mapping[str, Tensor]]]:
    """An optimizer's state is left out."""
    if _is_state_dict(content):
        yield prefix, content
    elif depth and type(content) in (list, tuple):
        yield from _state_dicts(dict(enumerate(content)), prefix, depth)
    elif depth and isinstance(content, Mapping) and "param_groups" not in content:
        for key, value in content.items():
            yield from _state_dicts(value, f"{prefix}{key}.", depth - 1)


def _is_state_dict(content: Any) -> TypeGuard[Mapping[str, Tensor]]:
    return (
        isinstance(content, Mapping)
        and len(content) > 0
        and all(isinstance(name, str) for name in content)
        and all(isinstance(value, Tensor) or name.endswith(EXTRA_STATE) for name, value in content.items())
    )
