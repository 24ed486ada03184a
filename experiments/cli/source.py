"""Loading the network and the data that the `Source` flags name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from amc_env.base.copying import working_copy
from amc_env.base.versions import FIRST_ANALYSIS, NEWEST_ANALYSIS
from amc_env.data.batch import Batch
from amc_env.data.reading import Data
from amc_env.data.samples import draw
from amc_env.data.sizes import at_usual_size
from amc_env.deploy.weights import load_pruned, read_origin
from amc_env.errors import InputError
from amc_env.graph.export import run_example
from amc_env.parts.choosing import EXAMPLES
from experiments.cli.flags import Pixels, Source, Text
from experiments.cli.text_data import TEXT_FORMS, load_text, text_files_for
from experiments.cli.transformer import example_without_data, load_transformer
from models.data.datasets import ArrayKind, NormalisedImages, Reading, Splits, load_splits
from models.data.image_files import read_image
from models.data.image_folder import AllImages, SampledImages, assume_bit_depth, common_size, find_folders
from models.data.preprocessing import Preprocessing
from models.data.public_data import load_public
from models.loading.checkpoints import Checkpoint
from models.loading.hugging_face import PREFIX, Pretrained
from models.loading.memory import check_input_memory
from models.loading.sources import Network, is_user_code, load_network
from models.loading.zoo import find_architecture
from models.names import PUBLIC_DATA

# Image files larger than this multiple of the architecture's published input size are resized to the published size.
# They are probably raw photographs, which the network was not trained on at full resolution.
MAX_SIZE_RATIO = 2
# `inspect` finds the usual length of a text on this many samples.
MEASURED_SAMPLES = 256
ARRAY_FORMS = "an .npz file or a folder of images"


@dataclass(frozen=True)
class Loaded:
    """A network and its data. `label_ranges` holds every label in use, to check against the network's classes.

    Text has no `preprocessing`. `notices` are a label and a line each, for a command's header.
    """

    source: Source
    model: nn.Module
    preprocessing: Preprocessing | None
    train: Data
    validation: Data | None
    test: Data | None
    label_ranges: list[Tensor]
    notices: Sequence[tuple[str, str]] = ()
    arrays: ArrayKind | None = None

    @property
    def noun(self) -> str:
        return "Images" if self.preprocessing and self.preprocessing.axes == 2 else "Samples"

    @property
    def normalisation(self) -> str:
        """What is done to the stored values, for a command's header. Image files are always decoded to uint8."""
        if self.preprocessing is None:
            return "token ids"
        dtype = self.train.images.dtype if isinstance(self.train, NormalisedImages) else torch.uint8
        return self.preprocessing.describe(dtype)

    def describe(self) -> dict[str, Any]:
        """The entries for `config.json`: the flags that reload this source, with absolute paths, and the resizing."""
        source, preprocessing = self.source, self.preprocessing
        public, folder = split_public(source.data or "")
        files = {
            "model": absolute_reference(source.model),
            "weights": source.weights and str(source.weights.resolve()),
            "data": source.data and f"{public}{':' * bool(public)}{folder.resolve()}",
        }
        if preprocessing is None:
            return files | {field.name: getattr(source, field.name) for field in fields(Text)}
        return files | {
            "mean": list(preprocessing.mean),
            "std": list(preprocessing.std),
            "input_size": source.input_size,
            "num_classes": source.num_classes,
            "resize": preprocessing.stored_resize(),
            **{field.name: getattr(source, field.name) for field in fields(Pixels)},
            "arrays": self.arrays,
        }


def load_source_network(source: Source) -> Network:
    if source.model.startswith(PREFIX):
        origin = read_origin(source.weights) if source.weights else None
        network = load_transformer(source, Preprocessing.from_stored(origin[1]) if origin else None)
    elif source.weights and (origin := read_origin(source.weights)):
        network = _pruned_network(source, source.weights, *origin)
    else:
        network = load_network(source.model, source.weights, source.num_classes, source.size)
    if source.no_transform_input and network.transforms_input is None:
        raise InputError(f"{source.model} has no transform_input: leave --no-transform-input out")
    if source.no_transform_input:
        network.model.transform_input = False  # type: ignore[assignment]
    base = network.preprocessing
    chosen = replace(base, mean=source.mean or base.mean, std=source.std or base.std, size=source.size or base.size)
    return replace(network, preprocessing=chosen)


def _pruned_network(
    source: Source, path: Path, shapes: Mapping[str, list[int]], stored_input: Mapping[str, Any]
) -> Network:
    """Load an earlier run's result: build the unpruned network from zeros of its `shapes`, then `load_pruned`."""
    blank = Checkpoint(path, {name: torch.zeros(shape) for name, shape in shapes.items()})
    stored = Preprocessing.from_stored(stored_input)
    network = load_network(source.model, blank, source.num_classes, source.size or (stored.size if stored else None))
    model = load_pruned(network.model, path)
    return Network(
        model, stored or network.preprocessing, network.data, bool(stored and stored.size) or network.size_is_fixed
    )


def load(
    source: Source, max_samples: int = 1, seed: int = 0, balanced: bool = True, version: int = NEWEST_ANALYSIS
) -> Loaded:
    """Load the network and its data. Image folders and large arrays are subsampled, for a draw of `max_samples`."""
    return with_data(source, load_source_network(source), max_samples, seed, balanced, version)


def absolute_reference(reference: str) -> str:
    """Make the path in `FILE.py:FUNCTION` or `hf:FOLDER` absolute. Any other reference is returned unchanged."""
    if reference.startswith(PREFIX):
        folder = Path(reference.removeprefix(PREFIX)).expanduser()
        return f"{PREFIX}{folder.resolve()}" if folder.is_dir() else reference
    file, _, function = reference.rpartition(":")
    return f"{Path(file).resolve()}:{function}" if file.endswith(".py") else reference


def load_with_example(source: Source) -> tuple[nn.Module, Batch]:
    """The network and an example: a few samples of the data or, without data, zeros of the network's input size."""
    network = load_source_network(source)
    if source.data or network.data:
        data = with_data(source, network, EXAMPLES, 0).train
        if network.pretrained:
            return network.model, at_usual_size(draw(data, MEASURED_SAMPLES, 0))[:EXAMPLES]
        return network.model, draw(data, EXAMPLES, 0)
    if network.pretrained and not (network.pretrained.takes_images and network.preprocessing.size):
        return network.model, example_without_data(source, network.pretrained, network.model)
    if network.preprocessing.size is None:
        raise InputError(f"the input size of {source.model} is not known: give --input-size, or --data")
    shape = (1, network.channels or 3, *network.preprocessing.size)
    check_input_memory(network.model, shape)
    return network.model, Batch((torch.zeros(shape),))


def reload_data(
    config: Mapping[str, Any], shape: Sequence[int], data: str | None, max_samples: int, seed: int, trust: bool = False
) -> Loaded:
    """A run's data, with its stored preprocessing. The network is not built, because that may need the user's code."""
    name, preprocessing = config["model"], Preprocessing.from_stored(config) or Preprocessing((0.0,), (1.0,))
    data = data or config.get("data") or str(find_architecture(name).data)
    if not split_public(data)[1].exists():
        raise InputError(f"the data {data} does not exist: give its new location with --data")
    # The loaders use the network only to read the input channels of its first convolution.
    dummy_model = nn.Conv2d(shape[0], 1, 1) if len(shape) == 3 else nn.Identity()
    text = {field.name: config[field.name] for field in fields(Text) if field.name in config}
    source = Source(name, data=data, bit_depth=config.get("bit_depth"), input_size=preprocessing.size, **text)
    pretrained = Pretrained.open(name, trust) if name.startswith(PREFIX) else None
    network = Network(dummy_model, preprocessing, pretrained=pretrained, arrays=config.get("arrays"))
    return with_data(source, network, max_samples, seed, not config.get("max_drop"), analysis_version(config))


def analysis_version(config: Mapping[str, Any]) -> int:
    return int(config.get("analysis", FIRST_ANALYSIS))


def split_public(data: str) -> tuple[str, Path]:
    """Split a `--data` such as `cifar10:DIR` into the data set's name and folder. A plain path has an empty name."""
    name, _, folder = data.partition(":")
    return (name, Path(folder).expanduser()) if name in PUBLIC_DATA and folder else ("", Path(data))


def with_data(
    source: Source, network: Network, max_samples: int, seed: int, balanced: bool = True, version: int = NEWEST_ANALYSIS
) -> Loaded:
    """A run of an older `version` gets its data as that version read it."""
    if not (source.data or network.data):
        forms = TEXT_FORMS if network.pretrained and network.pretrained.takes_text else ARRAY_FORMS
        raise InputError(f"{source.model} ships without data: give --data {forms}")
    public, path = split_public(str(source.data or network.data))
    if files := text_files_for(source, network.pretrained, path):
        assert network.pretrained is not None
        text = load_text(source, network.pretrained, files, max_samples, seed)
        resolved = replace(source, max_length=text.max_length)
        return Loaded(resolved, network.model, None, text.train, text.validation, text.test, [], text.notices)
    if as_first := version == FIRST_ANALYSIS:
        network = replace(
            network, preprocessing=replace(network.preprocessing, stretch=False, pad=False, method="first")
        )
    if public:
        loaded = _from_arrays(source, network, load_public(public, path))
    elif path.is_dir() and not any(file.suffix.lower() == ".npz" for file in path.iterdir()):
        loaded = _from_folder(source, network, path, (max_samples, seed, balanced), as_first)
    else:
        keeps_layout = bool(is_user_code(source.model) or network.pretrained) and not network.channels
        kind = network.arrays or ("tokens" if keeps_layout else "images")
        splits = load_splits(path, Reading(kind, source.bit_depth, as_first), max_samples, seed, balanced)
        if kind == "tokens" and not (network.arrays or as_first or _takes_tokens(network.model, splits.train.x[:2])):
            kind, splits = "numbers", splits.with_floats()
        loaded = replace(_from_arrays(source, network, splits), arrays=kind)
    if network.transforms_input is None:
        return loaded
    line = f"transform_input={network.transforms_input}"
    line += (
        ", as for the published weights; if you trained without it, give --no-transform-input"
        * network.transforms_input
    )
    return replace(loaded, notices=[*loaded.notices, ("Model", line)])


def _takes_tokens(model: nn.Module, x: Tensor) -> bool:
    """Integers are tokens if the network runs on them, and has an embedding or does not run on floats."""

    def runs(samples: Tensor) -> bool:
        try:
            run_example(working_copy(model), Batch((samples,)))
        except Exception:  # the user's forward can raise anything
            return False
        return True

    has_embedding = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules())
    if x.dtype != torch.int64:
        return False
    return runs(x) or not runs(x.float()) if has_embedding else not runs(x.float()) and runs(x)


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
    counts = {len(preprocessing.mean), len(preprocessing.std)} - {1}
    if not network.channels and counts == {splits.train.x.shape[-1]} != {channels}:  # the channels are last
        preprocessing, channels = replace(preprocessing, axes=0), splits.train.x.shape[-1]
    preprocessing.check_channels(channels)
    train, validation, test = (
        None if part is None else NormalisedImages(part, preprocessing)
        for part in (splits.train, splits.validation, splits.test)
    )
    assert train is not None
    labels = [part.y for part in splits.present() if part.y is not None]
    return Loaded(source, network.model, preprocessing, train, validation, test, labels)


def _from_folder(source: Source, network: Network, path: Path, draw: tuple[int, int, bool], as_first: bool) -> Loaded:
    """`draw` has the arguments of `Folder.sample`."""
    names = network.pretrained.classes if network.pretrained else {}
    train, validation, test = (folder and folder.labelled_as(names) for folder in find_folders(path, as_first))
    assert train is not None
    files, preprocessing = train.sample(*draw), network.preprocessing
    if not source.size and not _requires_model_size(source, network):
        size, published = common_size(train.sample(32, 0)), preprocessing.size
        is_oversized = size and published and min(size) > MAX_SIZE_RATIO * min(published)
        preprocessing = replace(preprocessing, size=published if is_oversized else size or published)
    if preprocessing.size is None:
        raise InputError(f"the images in {path} have different sizes: give the network's input size with --input-size")
    channels = network.channels if network.channels in (1, 4) else 3
    preprocessing.check_channels(channels)
    assumed = None if source.bit_depth or as_first else assume_bit_depth(files)
    depth = source.bit_depth or assumed
    notices = [("Depth", f"{depth} bits a value" + ", assumed (--bit-depth)" * bool(assumed))] if depth else []

    def read(file: str) -> Tensor:
        return preprocessing(read_image(file, channels, depth or (None if as_first else 16)))

    return Loaded(
        source,
        network.model,
        preprocessing,
        SampledImages(train, files, read),
        SampledImages(validation, validation.sample(*draw), read) if validation else None,
        AllImages(test, read, is_checked=depth is None) if test else None,
        [torch.arange(len(train.classes))] if train.classes else [],
        notices,
    )


def _requires_model_size(source: Source, network: Network) -> bool:
    """Whether images must be resized to the model's input size: it accepts no other, or it has published weights.

    The user's weights were probably trained at the size of the user's data, so that size is kept.
    """
    return network.size_is_fixed or (source.weights is None and ":" in source.model and not is_user_code(source.model))
