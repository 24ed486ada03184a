"""Resolving `--model`: a built-in network, a torchvision or timm model, or a function in the user's code."""

import difflib
import inspect
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from models.data.datasets import ArrayKind
from models.data.preprocessing import Preprocessing
from models.errors import LoadError
from models.loading.checkpoints import Checkpoint, load_weights_, read_checkpoint
from models.loading.hugging_face import Pretrained
from models.loading.user_code import load_function
from models.loading.zoo import find_architecture

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Size = tuple[int, int]


@dataclass(frozen=True)
class Network:
    """A trained network, its preprocessing, and the path of the data that ships with it, if any.

    `size_is_fixed` means that it accepts only `preprocessing.size`, like a transformer with learnt position embeddings.
    A Hugging Face model has its config and tokenizer in `pretrained`. `arrays` is how it takes an `.npz`, if a stored
    run has settled that: see `ArrayKind`.
    """

    model: nn.Module
    preprocessing: Preprocessing
    data: Path | None = None
    size_is_fixed: bool = False
    pretrained: Pretrained | None = None
    arrays: ArrayKind | None = None

    @property
    def transforms_input(self) -> bool | None:
        """For GoogLeNet and Inception, whether they normalise their input a second time. None for other networks."""
        return vars(self.model).get("transform_input")

    @property
    def channels(self) -> int | None:
        """The input channels of the first Conv2d, which is nearly always the layer that reads the image."""
        return next((module.in_channels for module in self.model.modules() if isinstance(module, nn.Conv2d)), None)


def is_user_code(name: str) -> bool:
    return ":" in name and name.partition(":")[0] not in ("torchvision", "timm", "hf")


def load_network(name: str, weights: Checkpoint | Path | None, num_classes: int | None, size: Size | None) -> Network:
    library, _, member = name.partition(":")
    if not member:
        architecture = find_architecture(name)
        if not (weights := weights or architecture.weights):
            raise LoadError(f"{name} ships without weights: give --weights, or train it with `amc train`")
        stripped = _read(weights).without_lightning_prefix()
        model = architecture.load(stripped, num_classes)
        return _with_stored_normalisation(Network(model, architecture.preprocessing, architecture.data), stripped)
    checkpoint = _read(weights) if weights else None
    if checkpoint and not is_user_code(name):
        checkpoint = checkpoint.without_lightning_prefix()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        if is_user_code(name):
            network = _from_function(name, num_classes)
        else:
            from_library = _from_torchvision if library == "torchvision" else _from_timm
            network = from_library(member, checkpoint, num_classes, size)
    if checkpoint:
        load_weights_(network.model, checkpoint)
    network.model.eval()
    return _with_stored_normalisation(network, checkpoint)


def _read(weights: Checkpoint | Path) -> Checkpoint:
    return weights if isinstance(weights, Checkpoint) else read_checkpoint(weights)


def _with_stored_normalisation(network: Network, checkpoint: Checkpoint | None) -> Network:
    if checkpoint is None or (stored := checkpoint.preprocessing) is None:
        return network
    return replace(network, preprocessing=replace(network.preprocessing, mean=stored.mean, std=stored.std))


def _from_function(name: str, num_classes: int | None) -> Network:
    function = load_function(name)
    if num_classes and not {"num_classes", "kwargs"} & set(inspect.signature(function).parameters):
        raise LoadError(f"{name} has no num_classes parameter: add one, or omit --num-classes")
    model = function(num_classes=num_classes) if num_classes else function()
    if not isinstance(model, nn.Module):
        raise LoadError(f"{name} returned a {type(model).__name__}: make it return a torch.nn.Module")
    config = getattr(model, "pretrained_cfg", None)
    return Network(model, _timm_preprocessing(config) if config else Preprocessing((0.0,), (1.0,)))


def _from_torchvision(name: str, checkpoint: Checkpoint | None, classes: int | None, size: Size | None) -> Network:
    from torchvision import models  # imported lazily, because it takes a second

    _check_name("torchvision", name, models.list_models(models) + models.list_models(models.segmentation))
    published = getattr(models.get_model_weights(name), "DEFAULT", None)
    preset = published.transforms() if published else None
    preprocessing = Preprocessing(IMAGENET_MEAN, IMAGENET_STD, (224, 224))
    if preset:
        side = getattr(preset, "crop_size", preset.resize_size)[0]
        crop = side / preset.resize_size[0]
        preprocessing = Preprocessing(preset.mean, preset.std, (side, side), crop, preset.interpolation.value)
    is_fixed = name.startswith(("vit_", "maxvit_"))
    if checkpoint is None:
        model = _download(f"torchvision:{name}", classes, lambda: models.get_model(name, weights="DEFAULT"))
        return Network(model, preprocessing, size_is_fixed=is_fixed)

    names, options = checkpoint.tensors, dict[str, Any]()
    if name in ("googlenet", "inception_v3"):  # match the options that torchvision uses with its published weights
        has_auxiliary = any(key.lower().startswith("aux") for key in names)
        options = {"aux_logits": has_auxiliary, "transform_input": True, "init_weights": False}
    elif name in models.list_models(models.segmentation):
        options = {"weights_backbone": None, "aux_loss": any(key.startswith("aux") for key in names)}
    elif positions := checkpoint.size("encoder.pos_embedding", 1):
        side = math.isqrt(positions - 1) * (checkpoint.size("conv_proj.weight", 2) or 1)
        options, preprocessing = {"image_size": side}, replace(preprocessing, size=(side, side))
    elif is_fixed and size:
        options = {"input_size": size}
    model = _build_for_checkpoint(lambda **more: models.get_model(name, **options, **more), checkpoint, classes)
    return Network(model, preprocessing, size_is_fixed=is_fixed)


def _from_timm(name: str, checkpoint: Checkpoint | None, classes: int | None, size: Size | None) -> Network:
    try:
        import timm
    except ImportError as error:
        raise LoadError(
            "timm is not installed: run `pip install timm`, or install amc-prune with its timm extra"
        ) from error

    _check_name("timm", name, timm.list_models() + timm.list_pretrained())
    config = timm.get_pretrained_cfg(name)
    is_fixed = bool(config and config.fixed_input_size)
    options: dict[str, Any] = {"img_size": size} if is_fixed and size else {}
    if checkpoint is None:
        model = _download(f"timm:{name}", classes, lambda: timm.create_model(name, pretrained=True, **options))
    else:
        model = _build_for_checkpoint(lambda **more: timm.create_model(name, **options, **more), checkpoint, classes)
    return Network(model, _timm_preprocessing(model.pretrained_cfg), size_is_fixed=is_fixed)


def _timm_preprocessing(config: Any) -> Preprocessing:
    mean, std, size = (
        config.get("mean", IMAGENET_MEAN),
        config.get("std", IMAGENET_STD),
        config.get("input_size", (224,) * 3),
    )
    resize = (size[1], size[2]), config.get("crop_pct") or 0.875, config.get("interpolation", "bicubic")
    mode = config.get("crop_mode")
    return Preprocessing(mean, std, *resize, stretch=mode == "squash", pad=mode == "border")


def _check_name(library: str, name: str, known: Iterable[str]) -> None:
    if name not in known:
        nearest = difflib.get_close_matches(name.lower(), list(known), n=1)
        hint = f"did you mean {library}:{nearest[0]}?" if nearest else f"see {library}'s list_models()"
        raise LoadError(f"{library} has no classifier or segmentation model {name!r}: {hint}")


def _download(name: str, classes: int | None, fetch: Callable[[], nn.Module]) -> nn.Module:
    if classes:
        raise LoadError(
            f"the published weights of {name} have a fixed number of classes: give --weights, or omit --num-classes"
        )
    try:
        return fetch()
    except Exception as error:  # the type depends on the library, and on how the download fails
        cause = str(error).strip().partition("\n")[0][:120]
        raise LoadError(
            f"cannot download the weights of {name} ({cause}): check the connection, or give --weights"
        ) from error


def _build_for_checkpoint(build: Callable[..., nn.Module], checkpoint: Checkpoint, classes: int | None) -> nn.Module:
    """Build the network with `classes` outputs, or else with the number that the checkpoint implies.

    The classifier is taken to be the last weight whose stored shape differs from the default only in its outputs.
    """
    if classes:
        return build(num_classes=classes)
    model = build()
    for name, tensor in reversed(model.state_dict().items()):
        stored = checkpoint.find(name)
        if (
            isinstance(stored, Tensor)
            and stored.ndim > 1
            and stored.shape[1:] == tensor.shape[1:]
            and len(stored) != len(tensor)
        ):
            return build(num_classes=len(stored))
    return model
