"""Loading arrays and image folders for a network."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from amc_env.base.copying import working_copy
from amc_env.data.batch import Batch
from amc_env.errors import InputError
from amc_env.graph.export import run_example
from experiments.cli.flags import Source
from experiments.cli.loaded import Loaded
from models.data.datasets import NormalisedImages, Reading, Splits, load_splits
from models.data.image_files import read_image
from models.data.image_folder import AllImages, SampledImages, assume_bit_depth, common_size, find_folders
from models.loading.sources import Network, is_user_code

# Image files larger than this multiple of the architecture's published input size are resized to the published size.
# They are probably raw photographs, which the network was not trained on at full resolution.
MAX_SIZE_RATIO = 2


def from_npz(source: Source, network: Network, path: Path, draw: tuple[int, int, bool], as_first: bool) -> Loaded:
    """`draw` has the number of samples that will be drawn, the seed, and whether the draw is balanced."""
    keeps_layout = bool(is_user_code(source.model) or network.pretrained) and not network.channels
    kind = network.arrays or ("tokens" if keeps_layout else "images")
    splits = load_splits(path, Reading(kind, source.bit_depth, as_first), *draw)
    if kind == "tokens" and not (network.arrays or as_first or _takes_tokens(network.model, splits.train.x[:2])):
        kind, splits = "numbers", splits.with_floats()
    return replace(from_arrays(source, network, splits), arrays=kind)


def _takes_tokens(model: nn.Module, x: Tensor) -> bool:
    """Integers are tokens for a network with an embedding, and floats for any other, unless only the reverse runs."""

    def runs(samples: Tensor) -> bool:
        try:
            run_example(working_copy(model), Batch((samples,)))
        except Exception:  # the user's forward can raise anything
            return False
        return True

    if x.dtype != torch.int64:
        return False
    if any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules()):
        return runs(x) or not runs(x.float())
    return not runs(x.float()) and runs(x)


def from_arrays(source: Source, network: Network, splits: Splits) -> Loaded:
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


def from_folder(source: Source, network: Network, path: Path, draw: tuple[int, int, bool], as_first: bool) -> Loaded:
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
        return preprocessing(read_image(file, channels, depth))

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
