"""What `--model` can name: a built-in network, one of torchvision's or timm's, or the user's function."""

import difflib
import inspect
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from models.data.preprocessing import Preprocessing
from models.errors import LoadError
from models.loading.checkpoints import Checkpoint, load_into, read_checkpoint
from models.loading.user_code import load_function
from models.loading.zoo import find_architecture

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Size = tuple[int, int]


@dataclass(frozen=True)
class Network:
    """A trained network, how its images are prepared, and the data that ships with it.

    `size_is_fixed` says that it runs at `preprocessing.size` alone, as a transformer with learnt positions does.
    """

    model: nn.Module
    preprocessing: Preprocessing
    data: Path | None = None
    size_is_fixed: bool = False

    @property
    def channels(self) -> int | None:
        """Of the first convolution, which is nearly always the one that reads the image."""
        return next((module.in_channels for module in self.model.modules() if isinstance(module, nn.Conv2d)), None)


def runs_code(name: str) -> bool:
    return ":" in name and name.partition(":")[0] not in ("torchvision", "timm")


def load_network(name: str, weights: Checkpoint | Path | None, num_classes: int | None, size: Size | None) -> Network:
    library, _, member = name.partition(":")
    if not member:
        architecture = find_architecture(name)
        if not (weights := weights or architecture.weights):
            raise LoadError(f"{name} ships without weights: give --weights, or make some with `amc train`")
        checkpoint = _read(weights).out_of_lightning()
        model = architecture.load(checkpoint, num_classes)
        return _normalised_as_stored(Network(model, architecture.preprocessing, architecture.data), checkpoint)
    given = _read(weights) if weights else None
    given = given.out_of_lightning() if given and not runs_code(name) else given
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        if runs_code(name):
            network = _from_function(name, num_classes)
        else:
            network = (_from_torchvision if library == "torchvision" else _from_timm)(member, given, num_classes, size)
    if given:
        load_into(network.model, given)
    network.model.eval()
    return _normalised_as_stored(network, given)


def _read(weights: Checkpoint | Path) -> Checkpoint:
    return weights if isinstance(weights, Checkpoint) else read_checkpoint(weights)


def _normalised_as_stored(network: Network, checkpoint: Checkpoint | None) -> Network:
    if checkpoint is None or (stored := checkpoint.preprocessing) is None:
        return network
    return replace(network, preprocessing=replace(network.preprocessing, mean=stored.mean, std=stored.std))


def _from_function(name: str, num_classes: int | None) -> Network:
    function = load_function(name)
    if num_classes and not {"num_classes", "kwargs"} & set(inspect.signature(function).parameters):
        raise LoadError(f"{name} takes no num_classes: give it that parameter, or leave out --num-classes")
    model = function(num_classes=num_classes) if num_classes else function()
    if not isinstance(model, nn.Module):
        raise LoadError(f"{name} returned a {type(model).__name__}: make it return a torch.nn.Module")
    config = getattr(model, "pretrained_cfg", None)
    return Network(model, _timm_preprocessing(config) if config else Preprocessing((0.0,), (1.0,)))


def _from_torchvision(name: str, checkpoint: Checkpoint | None, classes: int | None, size: Size | None) -> Network:
    from torchvision import models  # its import takes a second, which the built-in networks need not wait for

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
    if name in ("googlenet", "inception_v3"):  # as when they are built from the published weights
        has_auxiliary = any(key.lower().startswith("aux") for key in names)
        options = {"aux_logits": has_auxiliary, "transform_input": True, "init_weights": False}
    elif name in models.list_models(models.segmentation):
        options = {"weights_backbone": None, "aux_loss": any(key.startswith("aux") for key in names)}
    elif positions := checkpoint.size("encoder.pos_embedding", 1):
        side = math.isqrt(positions - 1) * (checkpoint.size("conv_proj.weight", 2) or 1)
        options, preprocessing = {"image_size": side}, replace(preprocessing, size=(side, side))
    elif is_fixed and size:
        options = {"input_size": size}
    model = _build_to_fit(lambda **more: models.get_model(name, **options, **more), checkpoint, classes)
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
        model = _build_to_fit(lambda **more: timm.create_model(name, **options, **more), checkpoint, classes)
    return Network(model, _timm_preprocessing(model.pretrained_cfg), size_is_fixed=is_fixed)


def _timm_preprocessing(config: Any) -> Preprocessing:
    mean, std, size = (
        config.get("mean", IMAGENET_MEAN),
        config.get("std", IMAGENET_STD),
        config.get("input_size", (224,) * 3),
    )
    return Preprocessing(
        mean, std, (size[1], size[2]), config.get("crop_pct", 0.875), config.get("interpolation", "bicubic")
    )


def _check_name(library: str, name: str, known: Iterable[str]) -> None:
    if name not in known:
        nearest = difflib.get_close_matches(name.lower(), list(known), n=1)
        hint = f"did you mean {library}:{nearest[0]}?" if nearest else f"see {library}'s list_models()"
        raise LoadError(f"{library} has no classifier or segmentation model {name!r}: {hint}")


def _download(name: str, classes: int | None, fetch: Callable[[], nn.Module]) -> nn.Module:
    if classes:
        raise LoadError(f"the published weights of {name} fix its classes: give --weights, or leave out --num-classes")
    try:
        return fetch()
    except Exception as error:  # each library, and each way of being offline, has its own
        cause = str(error).strip().partition("\n")[0][:120]
        raise LoadError(
            f"cannot get the weights of {name} ({cause}): check the connection, or give --weights"
        ) from error


def _build_to_fit(build: Callable[..., nn.Module], checkpoint: Checkpoint, classes: int | None) -> nn.Module:
    """The network with as many classes as the checkpoint's last layer of another length has outputs."""
    if classes:
        return build(num_classes=classes)
    model = build()
    for name, tensor in reversed(model.state_dict().items()):
        stored = checkpoint.tensors.get(name)
        if (
            stored is not None
            and stored.ndim > 1
            and stored.shape[1:] == tensor.shape[1:]
            and len(stored) != len(tensor)
        ):
            return build(num_classes=len(stored))
    return model
