"""Loading the network and the data that the `Source` flags name."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from amc_env.base.versions import FIRST_ANALYSIS, NEWEST_ANALYSIS
from amc_env.data.batch import Batch
from amc_env.data.samples import draw
from amc_env.data.sizes import at_usual_size
from amc_env.deploy.weights import load_pruned, read_origin
from amc_env.errors import InputError
from amc_env.parts.choosing import EXAMPLES
from experiments.cli.array_data import from_arrays, from_folder, from_npz
from experiments.cli.flags import Source, Text
from experiments.cli.loaded import Loaded, split_public
from experiments.cli.text_data import TEXT_FORMS, load_text, text_files_for
from experiments.cli.transformer import example_without_data, load_transformer
from models.data.preprocessing import Preprocessing
from models.data.public_data import load_public
from models.loading.checkpoints import Checkpoint
from models.loading.hugging_face import PREFIX, Pretrained
from models.loading.memory import check_input_memory
from models.loading.sources import Network, load_network
from models.loading.zoo import find_architecture

# `inspect` finds the usual length of a text on this many samples.
MEASURED_SAMPLES = 256
ARRAY_FORMS = "an .npz file or a folder of images"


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
    if stored_input.get("no_transform_input"):
        model.transform_input = False  # type: ignore[assignment]
    return Network(
        model, stored or network.preprocessing, network.data, bool(stored and stored.size) or network.size_is_fixed
    )


def load(
    source: Source, max_samples: int = 1, seed: int = 0, balanced: bool = True, version: int = NEWEST_ANALYSIS
) -> Loaded:
    """Load the network and its data. Image folders and large arrays are subsampled, for a draw of `max_samples`."""
    return with_data(source, load_source_network(source), max_samples, seed, balanced, version)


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
    dummy_model = (
        nn.Conv2d(shape[0], 1, 1) if len(shape) == 3 and config.get("arrays") in (None, "images") else nn.Identity()
    )
    text = {field.name: config[field.name] for field in fields(Text) if field.name in config}
    source = Source(name, data=data, bit_depth=config.get("bit_depth"), input_size=preprocessing.size, **text)
    pretrained = Pretrained.open(name, trust) if name.startswith(PREFIX) else None
    network = Network(dummy_model, preprocessing, pretrained=pretrained, arrays=config.get("arrays"))
    return with_data(source, network, max_samples, seed, not config.get("max_drop"), analysis_version(config))


def analysis_version(config: Mapping[str, Any]) -> int:
    return int(config.get("analysis", FIRST_ANALYSIS))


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
        loaded = from_arrays(source, network, load_public(public, path))
    elif path.is_dir() and not any(file.suffix.lower() == ".npz" for file in path.iterdir()):
        loaded = from_folder(source, network, path, (max_samples, seed, balanced), as_first)
    else:
        loaded = from_npz(source, network, path, (max_samples, seed, balanced), as_first)
    if network.transforms_input is None:
        return loaded
    line = f"transform_input={network.transforms_input}"
    line += (
        ", as for the published weights; if you trained without it, give --no-transform-input"
        * network.transforms_input
    )
    return replace(loaded, notices=[*loaded.notices, ("Model", line)])
