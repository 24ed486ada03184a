"""A transformers model's class and config as JSON, from which a run is exported without the user's code or weights."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from amc_env.errors import InputError, first_line
from amc_env.graph.export import suppress_output
from amc_env.surgery.pretrained import adopt_, exported_class, without_paths
from amc_env.surgery.stock import is_pretrained, stock_class


def describe_architecture(model: Any) -> dict[str, Any] | None:
    """None unless the class is one of transformers' own. `name` is the model's name on the Hub, and never a path."""
    if not is_pretrained(model) or not (model_class := stock_class(type(model))).__module__.startswith("transformers."):
        return None
    name, generation = str(model.config.name_or_path), getattr(model, "generation_config", None)
    with contextlib.suppress(TypeError, ValueError), suppress_output():  # the user may have put anything into a config
        return {
            "class": model_class.__name__,
            "name": name if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not os.path.exists(name) else None,
            "config": without_paths(json.loads(model.config.to_json_string(use_diff=False))),
            "generation_config": generation and json.loads(generation.to_json_string()),
        }
    return None


def build_architecture(described: Mapping[str, Any]) -> nn.Module:
    """An untrained model, for `load_pruned`."""
    import transformers

    try:
        with suppress_output(), torch.random.fork_rng(devices=[]):
            model_class = getattr(transformers, described["class"])
            if not issubclass(model_class, transformers.PreTrainedModel):
                raise TypeError(f"{described['class']} is not a model")
            config = model_class.config_class.from_dict(described["config"] | {"dtype": "float32"})
            model: Any = exported_class(model_class, config)(config)
            if described["generation_config"]:
                model.generation_config = transformers.GenerationConfig.from_dict(described["generation_config"])
    except Exception as error:  # transformers has many errors of its own
        raise InputError(
            f"transformers {transformers.__version__} cannot build the run's model ({first_line(error)[:120]}): "
            "install the version in its config.json"
        ) from error
    return adopt_(model.eval())
