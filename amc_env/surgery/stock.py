"""Finding the transformers config that describes a pruned model, so that it loads with no custom code.

No family is known by name. A config's keys are changed on trial, and the model is built on the meta device to see which
shapes follow. What is found is then proved by running it.
"""

import contextlib
import copy
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import compress
from typing import Any

import torch
from torch import nn

from amc_env.base.copying import set_mode_
from amc_env.base.outputs import output_tensors, plain_output
from amc_env.data.batch import Batch
from amc_env.graph.export import run_example, suppress_output
from amc_env.surgery.modeling_pruned import KEY
from amc_env.surgery.origin import state_shapes

Shapes = Mapping[str, list[int]]
# A key of a config, after the keys of the sub-configs that lead to it.
Key = tuple[str, ...]
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-4}
HALF_TOLERANCE = 0.05


def is_pretrained(module: object) -> bool:
    """Whether this is a transformers model. If transformers was never imported, it cannot be one."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def stock_class(model_class: type) -> Any:
    """The class itself or, for one that an export's model file defines, the class that it extends."""
    is_exported = model_class.__bases__[0].__name__ == "PrunedModel"
    return model_class.__bases__[-1] if is_exported else model_class


def on_meta(model_class: Any, config: Any) -> nn.Module:
    """The model without its values, which takes no memory and little time."""
    from transformers import initialization

    with suppress_output(), torch.device("meta"), initialization.meta_device_safe_creation_ops():
        model: nn.Module = model_class(copy.deepcopy(config))
    return model


def as_stock(model: Any, example: Batch | None) -> Any:
    """A stock model that has `model`'s weights and gives its outputs on `example`, or None if no config has one."""
    if example is None or (config := find_config(model)) is None:
        return None
    model_class, kept = stock_class(type(model)), _kept_layers(model)
    state = {_renumbered(name, kept): tensor for name, tensor in model.state_dict().items()}
    with contextlib.suppress(Exception), suppress_output():  # a config may build a model that cannot run
        with torch.random.fork_rng(devices=[]):
            stock = model_class.from_pretrained(None, config=config, state_dict=state, dtype=model.dtype)
        if hasattr(model, "generation_config"):
            stock.generation_config = model.generation_config
        return stock if same_outputs(model, set_mode_(stock, False), example) else None
    return None


def same_outputs(model: nn.Module, other: nn.Module, example: Batch) -> bool:
    """Compares the first output, since the others may have an entry for each layer."""
    ours, theirs = (first_output(each, example) for each in (model, other))
    tolerance = TOLERANCE.get(next(model.parameters()).dtype, HALF_TOLERANCE) * float(ours.abs().max())
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True)


def first_output(model: nn.Module, example: Batch) -> torch.Tensor:
    like, modes = next(model.parameters()), [(module, module.training) for module in model.modules()]
    inputs = example.map(lambda x: x.to(like.device, like.dtype if x.is_floating_point() else x.dtype))
    try:
        return output_tensors(plain_output(run_example(set_mode_(model, False), inputs)))[0].cpu().float()
    finally:
        for module, mode in modes:
            module.training = mode


def made_up_inputs(model: Any) -> Batch | None:
    """Inputs of the sizes that the config states, or None if the model does not run on them."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    vision = getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", 224)
    shapes = {
        "pixel_values": (getattr(vision, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side or ())),
        "input_values": (8000,),
        "input_features": (getattr(config, "num_mel_bins", 1), 2 * getattr(config, "max_source_positions", 1)),
    }
    inputs = {name: torch.randn(2, *shape, generator=generator) for name, shape in shapes.items()}
    inputs |= dict.fromkeys(("input_ids", "decoder_input_ids"), torch.randint(3, 12, (2, 8), generator=generator))
    taken = [name for name in inputs if name in inspect.signature(model.forward).parameters]
    for given in ({name: inputs[name] for name in taken}, {model.main_input_name: inputs.get(model.main_input_name)}):
        with contextlib.suppress(Exception), suppress_output():
            first_output(model, batch := Batch((), given))
            return batch
    return None


def _kept_layers(model: nn.Module) -> dict[str, list[bool]]:
    """For each list of layers from which whole layers were dropped, which of its entries remain."""
    found = {
        name: [not (isinstance(layer, nn.Identity) or getattr(layer, "passes_input", False)) for layer in module]
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
    }
    return {name: kept for name, kept in found.items() if not all(kept)}


def _renumbered(name: str, kept: Mapping[str, list[bool]]) -> str:
    """A tensor's name once the dropped layers are taken out of their lists."""
    for parent in sorted(kept, key=len, reverse=True):
        if name.startswith(f"{parent}."):
            index, _, rest = name.removeprefix(f"{parent}.").partition(".")
            name = f"{parent}.{sum(kept[parent][: int(index)])}.{rest}"
    return name


def find_config(model: Any) -> Any:
    """A config that gives `model`'s shapes, or None. It takes each change of one key that brings the shapes closer."""
    model_class, kept = stock_class(type(model)), _kept_layers(model)
    wanted = {_renumbered(name, kept): shape for name, shape in state_shapes(model).items()}

    def shapes_of(config: Any) -> Shapes | None:
        with contextlib.suppress(Exception):  # a config or a model may refuse the sizes in any way
            with suppress_output():
                type(config).from_dict(config.to_dict())
            return state_shapes(on_meta(model_class, config))
        return None

    config = copy.deepcopy(model.config)
    vars(config).pop(KEY, None)
    if not (shapes := shapes_of(config) or {}) or _has_unequal_layers(shapes, wanted):
        return None
    for parent, layers in kept.items():
        built = ((trial, shapes_of(trial) or {}) for trial in _shallower(config, layers))
        config, shapes = next((pair for pair in built if _depth(pair[1], parent) == sum(layers)), (config, shapes))
    while distance := _distance(shapes, wanted):
        for trial in _narrower(config, shapes, wanted):
            if (found := shapes_of(trial)) and _distance(found, wanted) < distance:
                config, shapes = trial, found
                break
        else:
            return None
    return config


def _has_unequal_layers(stock: Shapes, wanted: Shapes) -> bool:
    """A quick test that spares most plans the trials: tensors in the same place of each layer no longer match."""
    by_role = defaultdict(set)
    for name, shape in wanted.items():
        by_role[re.sub(r"\d+", "", name, count=1), tuple(stock.get(name, ()))].add(tuple(shape))
    return any(len(shapes) > 1 for shapes in by_role.values())


def _distance(shapes: Shapes, wanted: Shapes) -> int:
    """The number of axes that differ. All axes of a tensor that only one side has count."""
    unmatched = sum(len((shapes.get(name) or wanted.get(name)) or [0]) for name in shapes.keys() ^ wanted.keys())
    return unmatched + len(_differences(shapes, wanted))


def _differences(shapes: Shapes, wanted: Shapes) -> list[tuple[int, int]]:
    pairs = (pair for name in shapes if name in wanted for pair in zip(shapes[name], wanted[name], strict=False))
    return [(old, new) for old, new in pairs if old != new]


def _depth(shapes: Shapes, parent: str) -> int:
    return len({name.removeprefix(f"{parent}.").partition(".")[0] for name in shapes if name.startswith(f"{parent}.")})


def _shallower(config: Any, layers: list[bool]) -> Iterator[Any]:
    """For each key that may be the number of these layers, the config without the dropped ones."""
    values = dict(_entries(config))
    for *path, key in [key for key, value in values.items() if type(value) is int and value == len(layers)]:
        changes = {(*path, key): sum(layers)}
        lists = {k: v for k, v in values.items() if list(k[:-1]) == path and type(v) is list and len(v) == len(layers)}
        trial = _changed(config, changes | {k: list(compress(v, layers)) for k, v in lists.items()})
        if stages := values.get((*path, "stage_names")):  # a vision backbone names the stem and each layer
            backbone = reduce(getattr, path, trial)
            backbone.stage_names = stages[: sum(layers) + 1]
            vars(backbone).update(_out_features=[backbone.stage_names[-1]], _out_indices=[sum(layers)])
        yield trial


def _narrower(config: Any, shapes: Shapes, wanted: Shapes) -> Iterator[Any]:
    """Configs with a size scaled as one of the axes must be, then with a value for an unset key."""
    values, differences = dict(_entries(config)), sorted(set(_differences(shapes, wanted)))
    sizes = {key: value for key, value in values.items() if type(value) is int and value > 0}
    for old, new in differences:
        scaled = {key: size * new // old for key, size in sizes.items() if old % size == 0 == size * new % old}
        # A smaller head size would give the same shapes as fewer heads, so counts of heads are tried first.
        for key in sorted(scaled, key=lambda key: ("head" not in key[-1] or "dim" in key[-1], -sizes[key])):
            yield _changed(config, {key: scaled[key]})
    for key in [key for key, value in values.items() if value is None and not key[-1].endswith("_id")]:
        yield from (_changed(config, {key: new}) for _, new in differences)


def _entries(config: Any, path: Key = ()) -> Iterator[tuple[Key, Any]]:
    for key, value in vars(config).items():
        if key in config.sub_configs and value is not None:
            yield from _entries(value, (*path, key))
        elif not key.startswith("_"):
            yield (*path, key), value


def _changed(config: Any, changes: Mapping[Key, Any]) -> Any:
    config = copy.deepcopy(config)
    for (*path, key), value in changes.items():
        vars(reduce(getattr, path, config))[key] = value
    return config
