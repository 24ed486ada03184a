"""From flags to a trained network and its data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from amc_env.data.batch import Batch
from amc_env.data.samples import draw
from amc_env.deploy.weights import load_pruned, read_origin
from amc_env.errors import InputError
from experiments.cli.flags import Source
from models.data.datasets import NormalisedImages, Splits, load_splits
from models.data.image_folder import AllImages, SampledImages, common_size, find_folders
from models.data.preprocessing import Preprocessing
from models.data.public_data import load_public
from models.loading.checkpoints import Checkpoint
from models.loading.sources import Network, load_network, runs_code
from models.loading.zoo import find_architecture
from models.names import PUBLIC_DATA

# Photographs this many times the architecture's published size were hardly trained on as they are.
CAMERA_FACTOR = 2


@dataclass(frozen=True)
class Loaded:
    """`label_ranges` has labels from each split, its highest among them."""

    source: Source
    model: nn.Module
    preprocessing: Preprocessing
    train: Dataset[Any]
    validation: Dataset[Any] | None
    test: Dataset[Any] | None
    label_ranges: list[Tensor]

    def describe(self) -> dict[str, Any]:
        """The flags that load the same again, from any folder, and how an image is resized."""
        source, preprocessing = self.source, self.preprocessing
        public, folder = split_public(source.data or "")
        resize = {key: getattr(preprocessing, key) for key in ("size", "crop", "interpolation")}
        return {
            "model": from_anywhere(source.model),
            "weights": source.weights and str(source.weights.resolve()),
            "data": source.data and f"{public}{':' * bool(public)}{folder.resolve()}",
            "mean": list(preprocessing.mean),
            "std": list(preprocessing.std),
            "input_size": source.input_size,
            "num_classes": source.num_classes,
            "resize": resize if preprocessing.size else None,
        }


def network_of(source: Source) -> Network:
    if source.weights and (origin := read_origin(source.weights)):
        network = _pruned_network(source, source.weights, *origin)
    else:
        network = load_network(source.model, source.weights, source.num_classes, source.size)
    own = network.preprocessing
    chosen = replace(own, mean=source.mean or own.mean, std=source.std or own.std, size=source.size or own.size)
    return replace(network, preprocessing=chosen)


def _pruned_network(
    source: Source, path: Path, shapes: Mapping[str, list[int]], prepared: Mapping[str, Any]
) -> Network:
    """An earlier run's network: the original is built around blank weights, and then cut."""
    blank = Checkpoint(path, {name: torch.zeros(shape) for name, shape in shapes.items()})
    stored = _stored_preprocessing(prepared)
    network = load_network(source.model, blank, source.num_classes, source.size or (stored.size if stored else None))
    model = load_pruned(network.model, path)
    return Network(
        model, stored or network.preprocessing, network.data, bool(stored and stored.size) or network.size_is_fixed
    )


def load(source: Source, most: int = 1, seed: int = 0, balanced: bool = True) -> Loaded:
    """Of an image folder or a large array, `most` training and validation images can be drawn."""
    return with_data(source, network_of(source), most, seed, balanced)


def from_anywhere(reference: str) -> str:
    file, _, function = reference.rpartition(":")
    return f"{Path(file).resolve()}:{function}" if file.endswith(".py") else reference


def load_with_example(source: Source) -> tuple[nn.Module, Batch]:
    """An input from the data or, where there is none, a blank one of the network's size."""
    network = network_of(source)
    if source.data or network.data:
        return network.model, draw(with_data(source, network, 1, 0).train, 1, 0)
    if network.preprocessing.size is None:
        raise InputError(f"the input size of {source.model} is not known: give --input-size, or --data")
    return network.model, Batch((torch.zeros(1, network.channels or 3, *network.preprocessing.size),))


def load_data_again(config: Mapping[str, Any], shape: Sequence[int], data: str | None, most: int, seed: int) -> Loaded:
    """A run's data, prepared as it was then. The network is not built, since that may take the user's code."""
    name, preprocessing = config["model"], _stored_preprocessing(config) or Preprocessing((0.0,), (1.0,))
    data = data or config.get("data") or str(find_architecture(name).data)
    if not split_public(data)[1].exists():
        raise InputError(f"the data {data} is not there: give --data the place where it is now")
    # All that the loaders ask of a network is the channels of its first convolution.
    dummy_model = nn.Conv2d(shape[0], 1, 1) if len(shape) == 3 else nn.Identity()
    source = Source(name, data=data, input_size=preprocessing.size)
    return with_data(source, Network(dummy_model, preprocessing), most, seed, not config.get("max_drop"))


def _stored_preprocessing(stored: Mapping[str, Any]) -> Preprocessing | None:
    if stored.get("mean") is None:
        return None
    resize = stored.get("resize") or {}
    return Preprocessing(stored["mean"], stored["std"], **(resize and resize | {"size": tuple(resize["size"])}))


def split_public(data: str) -> tuple[str, Path]:
    name, _, folder = data.partition(":")
    return (name, Path(folder).expanduser()) if name in PUBLIC_DATA and folder else ("", Path(data))


def with_data(source: Source, network: Network, most: int, seed: int, balanced: bool = True) -> Loaded:
    if not (source.data or network.data):
        raise InputError(f"{source.model} ships without data: give --data an .npz file or a folder of images")
    public, path = split_public(str(source.data or network.data))
    if public:
        return _from_arrays(source, network, load_public(public, path))
    if path.is_dir() and not any(path.glob("*.npz")):
        return _from_folder(source, network, path, most, seed, balanced)
    signals = runs_code(source.model) and not network.channels
    return _from_arrays(source, network, load_splits(path, signals, most, seed, balanced))


def _from_arrays(source: Source, network: Network, splits: Splits) -> Loaded:
    channels = splits.train.x.shape[1]
    # The user's own network may do anything before its first convolution, so only running it can tell.
    if network.channels not in (None, channels) and not runs_code(source.model):
        raise InputError(
            f"the images in {splits.train.path} have {channels} channel(s) and the network takes {network.channels}: "
            "give the data that it was trained for"
        )
    preprocessing = replace(network.preprocessing, axes=splits.train.x.ndim - 2)
    if source.size and preprocessing.axes != 2:
        raise InputError(f"the samples in {splits.train.path} are not images: leave --input-size out")
    if not source.size and not _needs_own_size(source, network):
        preprocessing = replace(preprocessing, size=None)
    preprocessing.check_channels(channels)
    train, validation, test = (
        None if part is None else NormalisedImages(part, preprocessing)
        for part in (splits.train, splits.validation, splits.test)
    )
    assert train is not None
    labels = [part.y for part in splits.present() if part.y is not None]
    return Loaded(source, network.model, preprocessing, train, validation, test, labels)


def _from_folder(source: Source, network: Network, path: Path, most: int, seed: int, balanced: bool) -> Loaded:
    train, validation, test = find_folders(path)
    files, preprocessing = train.sample(most, seed, balanced), network.preprocessing
    if not source.size and not _needs_own_size(source, network):
        size, published = common_size(train.sample(32, 0)), preprocessing.size
        is_camera_size = size and published and min(size) > CAMERA_FACTOR * min(published)
        preprocessing = replace(preprocessing, size=published if is_camera_size else size or published)
    if preprocessing.size is None:
        raise InputError(
            f"the images in {path} have different sizes: give --input-size, the one that the network takes"
        )
    channels = network.channels if network.channels in (1, 4) else 3
    preprocessing.check_channels(channels)
    return Loaded(
        source,
        network.model,
        preprocessing,
        SampledImages(train, files, preprocessing, channels),
        SampledImages(validation, validation.sample(most, seed, balanced), preprocessing, channels)
        if validation
        else None,
        AllImages(test, preprocessing, channels) if test else None,
        [torch.arange(len(train.classes))] if train.classes else [],
    )


def _needs_own_size(source: Source, network: Network) -> bool:
    """Published weights were trained at their own size. The user's were most likely trained at their data's."""
    return network.size_is_fixed or (source.weights is None and ":" in source.model and not runs_code(source.model))
