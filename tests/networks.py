"""Small networks and independent references that the tests share."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from models.networks.mobilenet import SeparableBlock
from models.networks.resnet import BasicBlock


class Net(nn.Module):
    """A network from a function of (self, x) and named modules."""

    def __init__(self, forward, **modules):
        super().__init__()
        self.function = forward
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def conv(inputs, outputs, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, **({"padding": kernel // 2} | options))


def unit(inputs, outputs, **options):
    return nn.Sequential(conv(inputs, outputs, bias=False, **options), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def head(inputs, classes=4):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


def settle(model, *inputs):
    """Give the norms random scales and true statistics, and switch to evaluation mode."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = None
            if module.affine:
                nn.init.uniform_(module.weight, 0.5, 1.5)
                nn.init.normal_(module.bias, 0, 0.3)
    with torch.no_grad():
        model.train()(*inputs)
    return model.eval()


def images(count=64, side=8, seed=0):
    return torch.randn(count, 3, side, side, generator=torch.Generator().manual_seed(seed))


def small_resnet():
    blocks = [BasicBlock(16, 16, 1, "project"), BasicBlock(16, 24, 2, "project")]
    return nn.Sequential(unit(3, 16), *blocks, head(24))


def siblings():
    """Four branches on one 16-channel input, which `schedule` can merge into one convolution."""
    branches = nn.ModuleList(unit(16, 4, kernel=kernel) for kernel in (1, 3, 1, 3))
    return Net(lambda self, x: torch.cat([branch(x) for branch in self.branches], 1), branches=branches)


def with_zeroed_filters(model, share, seed, biases=True):
    """A copy with a random `share` of each layer's filters zeroed; with `biases`, their bias and norm too."""
    model, chance, width, gone = copy.deepcopy(model), random.Random(seed), None, []
    for module in model.modules():
        is_layer = isinstance(module, nn.modules.conv._ConvNd | nn.Linear) and isinstance(module.weight, nn.Parameter)
        if is_layer:
            width = module.out_features if isinstance(module, nn.Linear) else module.out_channels
            gone = chance.sample(range(width), int(share * width))
            for channel in gone:
                if getattr(module, "transposed", False):  # its weight is inputs x outputs of one group
                    group, column = divmod(channel, module.weight.shape[1])
                    module.weight.data.chunk(module.groups)[group][:, column] = 0
                else:
                    module.weight.data[channel] = 0
        is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm) and module.num_features == width
        for name in ("bias",) * (biases and is_layer) + ("weight", "bias") * (biases and is_norm):
            if getattr(module, name) is not None:
                getattr(module, name).data[gone] = 0
    return model


def random_network(seed):
    """A seeded mix of plain, depthwise and residual blocks, for 3 x 8 x 8 images."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    width = chance.randint(4, 20)
    layers = [unit(3, width)]
    for _ in range(chance.randint(2, 4)):
        before, width = width, chance.choice([width, chance.randint(4, 40)])
        kind = chance.choice(["plain", "bare", "separable", "residual", "padded"])
        if kind == "plain":
            layers.append(unit(before, width))
        elif kind == "bare":
            layers += [
                conv(before, width, chance.choice([1, 3])),
                chance.choice([nn.GELU(), nn.ReLU6(True), nn.Tanh()]),
            ]
        elif kind == "separable":
            layers.append(SeparableBlock(before, width, 1))
        elif kind == "residual":
            layers.append(BasicBlock(before, width, 1, "project"))
        else:
            width = before + 4
            layers.append(BasicBlock(before, width, 1, "pad"))
    flat = [nn.MaxPool2d(4), nn.Flatten(), nn.Linear(width * 4, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 4)]
    layers += chance.choice([[head(width)], flat])
    return settle(nn.Sequential(*layers), images())


def blobs(count, seed):
    """Four classes, each a fixed pattern under noise."""
    patterns = F.interpolate(torch.randn(4, 3, 2, 2, generator=torch.Generator().manual_seed(99)), size=8)
    y = torch.arange(count) % 4
    return patterns[y] + 1.5 * images(count, seed=seed), y


def counted_macs(model, *inputs):
    with FlopCounterMode(display=False) as counter:
        model(*inputs)
    return counter.get_total_flops() // (2 * len(inputs[0]))


def counted_params(model):
    return sum(parameter.numel() for parameter in model.parameters())


def masked(model, groups, kept):
    """A copy in which every tensor that writes a removed channel is zero there, so that nothing reads it.

    Valid for activations that map 0 to 0. It uses only the groups' names, and none of the surgery.
    """
    model = copy.deepcopy(model)
    for group in groups:
        gone = [channel for channel in range(group.width) if channel not in kept[group.name]]
        for name in group.layers:
            module = model.get_submodule(name)
            per_channel = isinstance(module, nn.modules.batchnorm._BatchNorm) or getattr(module, "groups", 1) > 1
            if name in group.producers or per_channel:
                for tensor in (module.weight, module.bias):
                    if tensor is not None:
                        tensor.data[gone] = 0
    return model


def random_plan(groups, seed):
    chance = random.Random(seed)
    return {g.name: tuple(sorted(chance.sample(range(g.width), chance.randint(1, g.width)))) for g in groups}


def deep_resnet(blocks=4):
    """All but its last block can be dropped."""
    body = [BasicBlock(16, 16, 1, "project") for _ in range(blocks)]
    return settle(nn.Sequential(unit(3, 16), *body, BasicBlock(16, 24, 2, "project"), head(24)), images())
