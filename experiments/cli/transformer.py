"""Loading the network of `--model hf:NAME`."""

from dataclasses import replace

import torch
from torch import nn

from amc_env.data.batch import Batch
from amc_env.deploy.weights import load_pruned, read_origin
from amc_env.errors import InputError
from amc_env.surgery.pretrained import adopt_, exported_class
from amc_env.surgery.stock import made_up_inputs
from experiments.cli.flags import BLOCK_LENGTH, Source
from models.data.preprocessing import Preprocessing
from models.loading.checkpoints import load_weights_, read_checkpoint
from models.loading.hugging_face import Pretrained
from models.loading.image_processor import preprocessing_of
from models.loading.sources import Network

UNCHANGED = Preprocessing((0.0,), (1.0,))


def load_transformer(source: Source, stored: Preprocessing | None) -> Network:
    """`stored` is the preprocessing of the run that `--weights` names, if it had one."""
    if source.num_classes:
        raise InputError(f"the config of {source.model} states its classes: omit --num-classes")
    pretrained = Pretrained.open(source.model, source.trust_remote_code)
    preprocessing = stored or (_image_preprocessing(source, pretrained) if pretrained.takes_images else UNCHANGED)
    model = load_model(pretrained)
    if source.weights and read_origin(source.weights):
        model = load_pruned(model, source.weights)
    elif source.weights:
        load_weights_(model, read_checkpoint(source.weights))
    return Network(model, preprocessing, size_is_fixed=True, pretrained=pretrained)


def load_model(pretrained: Pretrained) -> nn.Module:
    """A folder that `amc export` wrote is built by this package, so its model file need not be trusted."""
    return adopt_(pretrained.load(lambda model_class: exported_class(model_class, pretrained.config)))


def example_without_data(source: Source, pretrained: Pretrained, model: nn.Module) -> Batch:
    """For `inspect`: made-up tokens, as many as a block of running text has, or other inputs of the config's sizes."""
    example = made_up_inputs(model)
    if example is None:
        raise InputError(f"the inputs of {source.model} are not known: give --data")
    config = pretrained.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    # Some models start counting positions at 2.
    length = source.max_length or (min(BLOCK_LENGTH, limit - 2) if limit and limit > 4 else BLOCK_LENGTH)
    inputs = {
        name: x if x.is_floating_point() else x[:, torch.arange(length) % x.shape[1]]
        for name, x in example.kwargs.items()
    }
    return Batch((), inputs)


def _image_preprocessing(source: Source, pretrained: Pretrained) -> Preprocessing:
    side = getattr(pretrained.config, "image_size", None)
    plain = replace(UNCHANGED, size=(side, side) if isinstance(side, int) else None)
    found = preprocessing_of(pretrained.processor) if pretrained.processor else None
    if found is None and source.data and not (source.mean and source.std):
        cause = "does more than resize, crop and normalise" if pretrained.processor else "is missing"
        raise InputError(f"the image processor of {source.model} {cause}: give --mean and --std, and --input-size")
    return found or plain
