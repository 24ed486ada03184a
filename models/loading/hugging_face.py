"""`hf:NAME`: a transformers model from the Hugging Face Hub or from a folder, with its tokenizer or processor."""

import contextlib
import copy
import inspect
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from models.errors import LoadError
from models.loading.memory import check_memory

PREFIX = "hf:"
# A tokenizer that knows no limit reports a huge one.
MAX_REAL_LIMIT = 10**8
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json", "spiece.model")
INDEX = "model.safetensors.index.json"
TO_SAFETENSORS = "if you trust it, load it in Python and write it again with save_pretrained"


@dataclass(frozen=True)
class Pretrained:
    """A model's config and class. The weights and the tokenizer are read only when they are asked for."""

    location: str
    trust_remote_code: bool
    config: Any
    model_class: Any

    @classmethod
    def open(cls, name: str, trust_remote_code: bool) -> "Pretrained":
        transformers, location = import_transformers(name), os.path.expanduser(name.removeprefix(PREFIX))
        is_path = os.path.exists(location) or location.startswith((".", os.sep)) or not location
        if is_path and not Path(location, "config.json").is_file():
            raise LoadError(
                f"{name} is no folder with a config.json: give one that save_pretrained wrote, or a Hub name"
            )
        with _loading(name, "check the name or the folder, the connection, and that you have access to the model"):
            stored = transformers.PreTrainedConfig.get_config_dict(location)[0]
        custom = [each for auto, each in (stored.get("auto_map") or {}).items() if auto.startswith(("AutoM", "AutoC"))]
        # Many models on the Hub still carry the code of classes that transformers has since taken in.
        if not trust_remote_code and not all(hasattr(transformers, str(each).rpartition(".")[2]) for each in custom):
            raise LoadError(f"{name} runs Python code of its own: if you trust that code, give --trust-remote-code")
        if not trust_remote_code and any(not str(each).startswith("modeling_pruned.") for each in custom):
            message = f"{name} is loaded with transformers' classes of the same names: --trust-remote-code runs its own"
            warnings.warn(message, stacklevel=1)
        with _loading(name, "check its config.json, or upgrade transformers"):
            config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=trust_remote_code)
            return cls(location, trust_remote_code, config, _find_class(location, config, trust_remote_code))

    @property
    def name(self) -> str:
        return PREFIX + self.location

    @property
    def inputs(self) -> list[str]:
        return list(inspect.signature(self.model_class.forward).parameters)

    @property
    def takes_text(self) -> bool:
        return bool(self.model_class.main_input_name == "input_ids")

    @property
    def takes_images(self) -> bool:
        return bool(self.model_class.main_input_name == "pixel_values")

    @property
    def is_language_model(self) -> bool:
        return bool(self.model_class.can_generate() or self.model_class.__name__.endswith("ForMaskedLM"))

    @property
    def classes(self) -> dict[int, str]:
        """The names of the classes, if the model gives each sample one of several."""
        is_classifier = self.model_class.__name__.endswith(("SequenceClassification", "ImageClassification"))
        is_single_label = getattr(self.config, "problem_type", None) in (None, "single_label_classification")
        names = self.config.id2label if is_classifier and is_single_label and self.config.num_labels > 1 else {}
        return {int(index): str(name) for index, name in names.items()}

    @property
    def decoder_start(self) -> int | None:
        """The decoder's first token, if the data must supply the decoder's input. A classifier makes its own."""
        makes_its_own = self.model_class.__name__.endswith(("Classification", "QuestionAnswering"))
        if "decoder_input_ids" not in self.inputs or makes_its_own:
            return None
        tokens = (getattr(self.config, f"{name}_token_id", None) for name in ("decoder_start", "bos", "pad"))
        return next((int(token) for token in tokens if token is not None), 0)

    @cached_property
    def max_length(self) -> int | None:
        """The most tokens that the model takes, if its config or its tokenizer states a limit."""
        positions = getattr(self.config, "max_position_embeddings", None)
        with _loading(self.name, "check its config.json"), torch.device("meta"):
            modules = self.model_class(copy.deepcopy(self.config)).named_modules()
        for name, table in modules:  # RoBERTa's positions start after the padding token's index
            if "position" in name and isinstance(table, nn.Embedding) and table.padding_idx is not None:
                positions = table.num_embeddings - table.padding_idx - 1
        limits = positions, self.tokenizer.model_max_length
        return min((int(limit) for limit in limits if limit and 0 < limit < MAX_REAL_LIMIT), default=None)

    @cached_property
    def tokenizer(self) -> Any:
        remedy = "save one into the model's folder with tokenizer.save_pretrained"
        if not self.has_file(*TOKENIZER_FILES):  # transformers would make up a tokenizer with an empty vocabulary
            raise LoadError(f"{self.name} has no tokenizer: {remedy}")
        return self._auto("AutoTokenizer", remedy)

    @cached_property
    def processor(self) -> Any:
        """The image processor, or an audio model's feature extractor. None if the model comes without one."""
        if not self.has_file("preprocessor_config.json", "processor_config.json"):
            return None
        auto = "AutoImageProcessor" if "pixel_values" in self.inputs else "AutoFeatureExtractor"
        return self._auto(auto, "check its preprocessor_config.json")

    def processors(self) -> list[Any]:
        """The tokenizer and the processor, as far as the model has them."""
        found = [self.tokenizer] if self.has_file(*TOKENIZER_FILES) else []
        return found + ([] if self.processor is None else [self.processor])

    def has_file(self, *names: str) -> bool:
        return any(map(self._file, names))

    def load(self, adapt: Callable[[Any], Any] = lambda model_class: model_class) -> nn.Module:
        """The model in float32 and in evaluation mode. `adapt` may replace its class with a subclass."""
        model_class = adapt(self.model_class)
        with _loading(self.name, "check its config.json"), torch.device("meta"):
            check_memory(self.name, model_class(copy.deepcopy(self.config)).num_parameters())
        self._check_safetensors()
        with _loading(self.name, "check that its weights are complete, and belong to its config.json"):
            options = {"dtype": torch.float32, "use_safetensors": True, "output_loading_info": True}
            model, report = model_class.from_pretrained(self.location, config=self.config, **options)
        if missing := sorted(report["missing_keys"]):
            needs_code = getattr(self.config, "auto_map", None) and not self.trust_remote_code
            raise LoadError(
                f"{self.name} lacks {len(missing)} weights of {model_class.__name__}, such as {missing[0]}: "
                + ("if you trust its own code, give --trust-remote-code" if needs_code else "give a trained model")
            )
        loaded: nn.Module = model.eval()
        return loaded

    def _check_safetensors(self) -> None:
        """A config or an index of shards can name a pickled file, which `use_safetensors` does not prevent."""
        named = getattr(self.config, "transformers_weights", None)
        files = [named or ("model.safetensors" if self._file("model.safetensors") else INDEX)]
        if files[0].endswith(".index.json"):
            with _loading(self.name, "check its index of shards"):
                index = self._file(files[0])
                files = list(json.loads(Path(index).read_text())["weight_map"].values()) if index else [""]
        if not all(str(file).endswith(".safetensors") for file in files):
            raise LoadError(f"{self.name} has no weights in safetensors, and a pickle could run code: {TO_SAFETENSORS}")

    def _file(self, name: str) -> str | None:
        from transformers.utils import cached_file

        with _loading(self.name, "check the connection"):
            lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
            return cached_file(self.location, name, **lenient)

    def _auto(self, auto: str, remedy: str) -> Any:
        with _loading(self.name, remedy):
            loader = getattr(import_transformers(self.name), auto)
            return loader.from_pretrained(self.location, trust_remote_code=self.trust_remote_code)


def import_transformers(purpose: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise LoadError(
            f"{purpose} needs transformers: run `pip install transformers`, or install amc-prune with that extra"
        ) from error
    return transformers


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """No progress bars, warnings or log messages from transformers and the Hub's client."""
    from transformers.utils import logging as their_logging

    level, had_bars = logging.root.manager.disable, their_logging.is_progress_bar_enabled()
    with warnings.catch_warnings(action="ignore"):
        logging.disable(logging.CRITICAL)
        their_logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.disable(level)
            if had_bars:
                their_logging.enable_progress_bar()


@contextlib.contextmanager
def _loading(name: str, remedy: str) -> Iterator[None]:
    # Without this variable, transformers asks a service on the Hub to convert pickled weights.
    with quiet_transformers(), mock.patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"):
        try:
            yield
        except LoadError:
            raise
        except Exception as error:  # the type depends on the file, and on how the download fails
            if "trust_remote_code" in str(error):
                remedy = "if you trust its code, give --trust-remote-code"
            cause = str(error).strip().partition("\n")[0][:160] or type(error).__name__
            raise LoadError(f"{name} cannot be loaded ({cause}): {remedy}") from error


def _find_class(location: str, config: Any, trust_remote_code: bool) -> Any:
    """The class that the config names or, if it names none, the family's model without a head."""
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    name = next(iter(config.architectures or ()), None)
    custom = {auto: each for auto, each in getattr(config, "auto_map", {}).items() if auto.startswith("AutoModel")}
    if trust_remote_code and custom:
        named = [each for each in custom.values() if each.rpartition(".")[2] == name]
        if named or not hasattr(transformers, name or ""):
            return get_class_from_dynamic_module(next(iter(named or custom.values())), location)
    if name is None:
        return transformers.MODEL_MAPPING[type(config)]
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise LoadError(
            f"{PREFIX}{location} names the class {name}, which transformers {transformers.__version__} does not have: "
            'upgrade transformers, or correct "architectures" in its config.json'
        )
    return found
