"""`save_pretrained` for a pruned transformers model. The library's own would write a folder that fails to load."""

import contextlib
import inspect
import json
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from amc_env.base import standalone
from amc_env.data.batch import Batch
from amc_env.errors import InputError, first_line
from amc_env.graph.export import suppress_output
from amc_env.surgery import modeling_pruned
from amc_env.surgery.modeling_pruned import FORMAT, KEY, PrunedModel, save_options, within
from amc_env.surgery.origin import origin_of, state_shapes
from amc_env.surgery.stock import as_stock, is_pretrained, made_up_inputs, on_meta, same_outputs, stock_class

MODEL_FILE = "modeling_pruned"
SUPPORT_FILE = "pruned_modules"
METHOD = "save_pretrained"
PROCESSORS = {"tokenizer_config.json": "AutoTokenizer", "preprocessor_config.json": "AutoImageProcessor"}


class Saver:
    """Takes the place of one model's `save_pretrained`, so that the model keeps its class.

    A strong reference would form a cycle, and keep each copy's weights in memory until the next garbage collection.
    `twin` shares the model's layers, and serves once the model is gone, as in `prune(...).save_pretrained(...)`.
    """

    def __init__(self, model: nn.Module, twin: nn.Module, origin: Mapping[str, Any]) -> None:
        self._model, self._twin, self._origin = weakref.ref(model), twin, origin

    def __reduce__(self) -> tuple[Any, ...]:
        return Saver, (self._model() or self._twin, self._twin, self._origin)

    def __call__(self, save_directory: str | os.PathLike[str], is_main_process: bool = True, **options: Any) -> None:
        if options.get("push_to_hub"):
            raise InputError("a pruned model is checked before it is pushed: call model.push_to_hub(repo_id) instead")
        if Path(save_directory).is_file():
            raise InputError(f"{save_directory} is a file: give a folder")
        if is_main_process:
            with staged(Path(save_directory)) as folder:
                write_model(self._model() or self._twin, self._origin, folder, None, options)
                _copy_processors(str(self._twin.name_or_path), folder, Path(save_directory))


def replace_save_pretrained_(model: nn.Module) -> None:
    """For `model` and each transformers model inside it."""
    for name, module in model.named_modules():
        if is_pretrained(module):
            origin = {key: within(entry, name and f"{name}.") for key, entry in origin_of(model).items()}
            vars(module)[METHOD] = Saver(module, _twin(module), origin)


def exported_class(model_class: type, config: Any) -> type:
    """The class that builds a model from `config`. For an export, this package stands in for its model file."""
    base = stock_class(model_class)
    return type(base.__name__, (PrunedModel, base), {}) if hasattr(config, KEY) else base


def adopt_(model: nn.Module) -> nn.Module:
    """Turn an instance of an `exported_class` into what pruning returns: an instance of the stock class."""
    if isinstance(model, PrunedModel):
        model.__class__ = stock_class(type(model))
        replace_save_pretrained_(model)
    return model


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder on the same file system. Its files reach `folder` only if the block succeeds."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    beside = folder if folder.is_dir() else folder.parent
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=beside) as scratch:
        (staging := Path(scratch, folder.name)).mkdir()
        yield staging
        if not folder.exists():
            staging.rename(folder)
            return
        for file in staging.iterdir():
            file.replace(folder / file.name)


def write_model(
    model: Any, origin: Mapping[str, Any], folder: Path, example: Batch | None, options: Mapping[str, Any]
) -> bool:
    """Write the weights, the config and any code, and check them by loading. Returns whether code was needed."""
    example, twin = example or made_up_inputs(model), _twin(model)
    try:
        with suppress_output():
            stock = None if options.get("state_dict") else as_stock(twin, example)
            entries = _write_custom(twin, origin, folder, options) if stock is None else None
            if stock is not None:
                stock.save_pretrained(folder, **options)
            _complete_config(folder, twin, entries or {})
            _check(twin, folder, entries, None if options.get("state_dict") else example, options.get("variant"))
    except OSError:
        raise
    except Exception as error:  # transformers has many errors of its own
        raise InputError(
            f"this {type(model).__name__} cannot be saved for from_pretrained ({first_line(error)[:160]}): "
            "keep the run's folder, and use amc_env.load_pruned or its model.pt2"
        ) from error
    return stock is None


def _copy_processors(source: str, folder: Path, target: Path) -> None:
    """The tokenizer or processor that the model came with, if it is on this machine and `target` has none yet."""
    import transformers

    for file, auto in PROCESSORS.items():
        with contextlib.suppress(Exception), suppress_output():  # the model is complete without it
            if source and transformers.utils.cached_file(source, file, local_files_only=True):
                found = getattr(transformers, auto).from_pretrained(
                    source, local_files_only=True, trust_remote_code=False
                )
                if not (target / file).exists():
                    found.save_pretrained(folder)


def _twin(model: nn.Module) -> Any:
    """A shallow copy in the stock class, with the library's own `save_pretrained`."""
    twin = object.__new__(stock_class(type(model)))
    vars(twin).update({key: value for key, value in vars(model).items() if key != METHOD})
    return twin


def _write_custom(model: Any, origin: Mapping[str, Any], folder: Path, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the new entries of config.json."""
    stock = on_meta(type(model), model.config)
    old, new = state_shapes(stock), state_shapes(model)
    shapes = {name: shape for name, shape in new.items() if old.get(name, shape) != shape}
    placeholders = [] if shapes else [name for name in old if name not in new][:1]
    record = {"format": FORMAT, "shapes": shapes, "sizes": _changed_sizes(stock, model), "origin": origin}
    record["placeholders"] = placeholders
    model.save_pretrained(folder, **save_options(model, record, options))

    code = inspect.getsource(modeling_pruned).replace(f"from {standalone.__name__} ", f"from .{SUPPORT_FILE} ")
    classes = {"": model}
    if model.base_model is not model and "AutoModel" in _auto_classes(model.base_model):
        classes[f"{model.base_model_prefix}."] = model.base_model
    auto_map: dict[str, str] = {}
    for prefix, part in classes.items():
        name, autos = type(part).__name__, ["AutoModel"] if prefix else _auto_classes(part)
        code += f"\n\n{_import_line(part, folder)} as Stock{name}\n\n\nclass {name}(PrunedModel, Stock{name}):\n"
        code += f'    prefix = "{prefix}"\n    _auto_class = "{autos[0]}"\n'
        auto_map = dict.fromkeys(autos, f"{MODEL_FILE}.{name}") | auto_map
    (folder / f"{MODEL_FILE}.py").write_text(code, encoding="utf-8")
    (folder / f"{SUPPORT_FILE}.py").write_text(inspect.getsource(standalone), encoding="utf-8")
    return {KEY: record, "auto_map": auto_map}


def _changed_sizes(stock: nn.Module, model: nn.Module) -> dict[str, dict[str, Any]]:
    """By module, the attributes such as `in_features` and `normalized_shape` that differ from the stock model's."""

    def is_size(value: Any) -> bool:
        return type(value) is int or (isinstance(value, tuple | list) and all(type(n) is int for n in value))

    originals, changed = dict(stock.named_modules()), {}
    for name, module in model.named_modules():
        old = vars(originals[name]) if name in originals else {}
        if sizes := {k: v for k, v in vars(module).items() if is_size(v) and is_size(old.get(k)) and old[k] != v}:
            changed[name] = sizes
    return changed


def _auto_classes(model: Any) -> list[str]:
    """The names of the `AutoModel…` classes that load this model's class, or one that it extends."""
    from transformers.models.auto import modeling_auto

    names = {each.__name__ for each in type(model).__mro__}
    custom = getattr(model.config, "auto_map", {})
    found = [auto for auto, each in custom.items() if auto.startswith("AutoModel") and each.split(".")[-1] in names]
    for name, auto in vars(modeling_auto).items():
        if name.startswith("AutoModel") and (mapping := getattr(auto, "_model_mapping", None)) is not None:
            listed = mapping._model_mapping.get(model.config.model_type, ())
            found += [name] * bool(names & {*([listed] if isinstance(listed, str) else listed)})
    return sorted(set(found)) or ["AutoModel"]


def _import_line(model: Any, folder: Path) -> str:
    """How the model file imports the class. The files of remote code are copied. A user's own must stay importable."""
    import transformers
    from transformers.dynamic_module_utils import custom_object_save

    module, name = type(model).__module__, type(model).__name__
    if _is_remote(model):
        custom_object_save(model, folder)
        module = f".{module.rpartition('.')[2]}"
    return f"from {'transformers' if getattr(transformers, name, None) is type(model) else module} import {name}"


def _is_remote(model: Any) -> bool:
    module = type(model).__module__
    return module.startswith("transformers_modules.") or (model.is_remote_code() and module != "__main__")


def _complete_config(folder: Path, model: Any, entries: Mapping[str, Any]) -> None:
    """Add `entries` to config.json. What it says of an earlier export's code, and any path, is removed."""
    file = folder / "config.json"
    config = without_paths(json.loads(file.read_text(encoding="utf-8")))
    config.pop(KEY, None)
    auto_map = config.pop("auto_map", {})
    if entries or not _is_remote(model):
        auto_map = {auto: each for auto, each in auto_map.items() if _is_remote(model) and "AutoModel" not in auto}
    auto_map |= entries.get("auto_map", {})
    config |= {**entries, "auto_map": auto_map} if auto_map else {}
    file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def without_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    entries = ((key, value) for key, value in config.items() if key != "_name_or_path")
    return {key: without_paths(value) if isinstance(value, dict) else value for key, value in entries}


def _check(
    model: Any, folder: Path, entries: Mapping[str, Any] | None, example: Batch | None, variant: str | None
) -> None:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    model_class: Any = type(model)
    if entries:
        model_class = get_class_from_dynamic_module(f"{MODEL_FILE}.{model_class.__name__}", folder)
    with torch.random.fork_rng(devices=[]):
        loaded, report = model_class.from_pretrained(folder, variant=variant, output_loading_info=True)
    if wrong := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise ValueError(f"{wrong[0]} is missing or left over")
    if example is not None and not same_outputs(model, loaded, example):
        raise ValueError("its outputs differ after loading")
