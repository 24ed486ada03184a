"""Loading the network and the data that the `Source` flags name."""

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
from amc_env.parts.choosing import EXAMPLES
from experiments.cli.flags import Source
from models.data.datasets import NormalisedImages, Splits, load_splits
from models.data.image_folder import AllImages, SampledImages, common_size, find_folders
from models.data.preprocessing import Preprocessing
from models.data.public_data import load_public
from models.loading.checkpoints import Checkpoint
from models.loading.sources import Network, is_user_code, load_network
from models.loading.zoo import find_architecture
from models.names import PUBLIC_DATA

# Image files larger than this multiple of the architecture's published input size are resized to the published size.
# They are probably raw photographs, which the network was not trained on at full resolution.
MAX_SIZE_RATIO = 2


@dataclass(frozen=True)
class Loaded:
    """A network and its data. `label_ranges` holds every label in use, to check against the network's classes."""

    source: Source
    model: nn.Module
    preprocessing: Preprocessing
    train: Dataset[Any]
    validation: Dataset[Any] | None
    test: Dataset[Any] | None
    label_ranges: list[Tensor]

    @property
    def normalisation(self) -> str:
        """What is done to the stored values, for a command's header. Image files are always decoded to uint8."""
        dtype = self.train.images.dtype if isinstance(self.train, NormalisedImages) else torch.uint8
        return self.preprocessing.describe(dtype)

    def describe(self) -> dict[str, Any]:
        """The entries for `config.json`: the flags that reload this source, with absolute paths, and the resizing."""
        source, preprocessing = self.source, self.preprocessing
        public, folder = split_public(source.data or "")
        resize = {key: getattr(preprocessing, key) for key in ("size", "crop", "interpolation")}
        return {
            "model": absolute_reference(source.model),
            "weights": source.weights and str(source.weights.resolve()),
            "data": source.data and f"{public}{':' * bool(public)}{folder.resolve()}",
            "mean": list(preprocessing.mean),
            "std": list(preprocessing.std),
            "input_size": source.input_size,
            "num_classes": source.num_classes,
            "resize": resize if preprocessing.size else None,
        }


def load_source_network(source: Source) -> Network:
    if source.weights and (origin := read_origin(source.weights)):
        network = _pruned_network(source, source.weights, *origin)
    else:
        network = load_network(source.model, source.weights, source.num_classes, source.size)
    base = network.preprocessing
    chosen = replace(base, mean=source.mean or base.mean, std=source.std or base.std, size=source.size or base.size)
    return replace(network, preprocessing=chosen)


def _pruned_network(
    source: Source, path: Path, shapes: Mapping[str, list[int]], stored_input: Mapping[str, Any]
) -> Network:
    """Load an earlier run's result: build the unpruned network from zeros of its `shapes`, then `load_pruned`."""
    blank = Checkpoint(path, {name: torch.zeros(shape) for name, shape in shapes.items()})
    stored = _stored_preprocessing(stored_input)
    network = load_network(source.model, blank, source.num_classes, source.size or (stored.size if stored else None))
    model = load_pruned(network.model, path)
    return Network(
        model, stored or network.preprocessing, network.data, bool(stored and stored.size) or network.size_is_fixed
    )


def load(source: Source, max_samples: int = 1, seed: int = 0, balanced: bool = True) -> Loaded:
    """Load the network and its data. Image folders and large arrays are subsampled, for a draw of `max_samples`."""
    return with_data(source, load_source_network(source), max_samples, seed, balanced)


def absolute_reference(reference: str) -> str:
    """Make the path in `FILE.py:FUNCTION` absolute. Any other reference is returned unchanged."""
    file, _, function = reference.rpartition(":")
    return f"{Path(file).resolve()}:{function}" if file.endswith(".py") else reference


def load_with_example(source: Source) -> tuple[nn.Module, Batch]:
    """The network and an example: a few samples of the data or, without data, zeros of the network's input size."""
    network = load_source_network(source)
    if source.data or network.data:
        return network.model, draw(with_data(source, network, EXAMPLES, 0).train, EXAMPLES, 0)
    if network.preprocessing.size is None:
        raise InputError(f"the input size of {source.model} is not known: give --input-size, or --data")
    return network.model, Batch((torch.zeros(1, network.channels or 3, *network.preprocessing.size),))


def reload_data(
    config: Mapping[str, Any], shape: Sequence[int], data: str | None, max_samples: int, seed: int
) -> Loaded:
    """A run's data, with its stored preprocessing. The network is not built, because that may need the user's code."""
    name, preprocessing = config["model"], _stored_preprocessing(config) or Preprocessing((0.0,), (1.0,))
    data = data or config.get("data") or str(find_architecture(name).data)
    if not split_public(data)[1].exists():
        raise InputError(f"the data {data} does not exist: give its new location with --data")
    # The loaders use the network only to read the input channels of its first convolution.
    dummy_model = nn.Conv2d(shape[0], 1, 1) if len(shape) == 3 else nn.Identity()
    source = Source(name, data=data, input_size=preprocessing.size)
    return with_data(source, Network(dummy_model, preprocessing), max_samples, seed, not config.get("max_drop"))


def _stored_preprocessing(stored: Mapping[str, Any]) -> Preprocessing | None:
    if stored.get("mean") is None:
        return None
    resize = stored.get("resize") or {}
    return Preprocessing(stored["mean"], stored["std"], **(resize and resize | {"size": tuple(resize["size"])}))


def split_public(data: str) -> tuple[str, Path]:
    """Split a `--data` such as `cifar10:DIR` into the data set's name and folder. A plain path has an empty name."""
    name, _, folder = data.partition(":")
    return (name, Path(folder).expanduser()) if name in PUBLIC_DATA and folder else ("", Path(data))


def with_data(source: Source, network: Network, max_samples: int, seed: int, balanced: bool = True) -> Loaded:
    if not (source.data or network.data):
        raise InputError(f"{source.model} ships without data: give --data an .npz file or a folder of images")
    public, path = split_public(str(source.data or network.data))
    if public:
        return _from_arrays(source, network, load_public(public, path))
    if path.is_dir() and not any(path.glob("*.npz")):
        return _from_folder(source, network, path, max_samples, seed, balanced)
    allow_non_images = is_user_code(source.model) and not network.channels
    return _from_arrays(source, network, load_splits(path, allow_non_images, max_samples, seed, balanced))


def _from_arrays(source: Source, network: Network, splits: Splits) -> Loaded:
    channels = splits.train.x.shape[1]
    # A user's network may change the channels before its first convolution, so only running it can show a mismatch.
    if network.channels not in (None, channels) and not is_user_code(source.model):
        raise InputError(
            f"the images in {splits.train.path} have {channels} channel(s) and the network takes {network.channels}: "
            "give the data that it was trained for"
        )
    preprocessing = replace(network.preprocessing, axes=splits.train.x.ndim - 2)
    if source.size and preprocessing.axes != 2:
        raise InputError(f"the samples in {splits.train.path} are not images: omit --input-size")
    if not source.size and not _requires_model_size(source, network):
        preprocessing = replace(preprocessing, size=None)
    preprocessing.check_channels(channels)
    train, validation, test = (
        None if part is None else NormalisedImages(part, preprocessing)
        for part in (splits.train, splits.validation, splits.test)
    )
    assert train is not None
    labels = [part.y for part in splits.present() if part.y is not None]
    return Loaded(source, network.model, preprocessing, train, validation, test, labels)


def _from_folder(source: Source, network: Network, path: Path, max_samples: int, seed: int, balanced: bool) -> Loaded:
    train, validation, test = find_folders(path)
    files, preprocessing = train.sample(max_samples, seed, balanced), network.preprocessing
    if not source.size and not _requires_model_size(source, network):
        size, published = common_size(train.sample(32, 0)), preprocessing.size
        is_oversized = size and published and min(size) > MAX_SIZE_RATIO * min(published)
        preprocessing = replace(preprocessing, size=published if is_oversized else size or published)
    if preprocessing.size is None:
        raise InputError(f"the images in {path} have different sizes: give the network's input size with --input-size")
    channels = network.channels if network.channels in (1, 4) else 3
    preprocessing.check_channels(channels)
    return Loaded(
        source,
        network.model,
        preprocessing,
        SampledImages(train, files, preprocessing, channels),
        SampledImages(validation, validation.sample(max_samples, seed, balanced), preprocessing, channels)
        if validation
        else None,
        AllImages(test, preprocessing, channels) if test else None,
        [torch.arange(len(train.classes))] if train.classes else [],
    )


def _requires_model_size(source: Source, network: Network) -> bool:
    """Whether images must be resized to the model's input size: it accepts no other, or it has published weights.

    The user's weights were probably trained at the size of the user's data, so that size is kept.
    """
    return network.size_is_fixed or (source.weights is None and ":" in source.model and not is_user_code(source.model))
