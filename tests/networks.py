"""Small networks and independent reference implementations that the tests share."""

import copy
import random

import torch
import torch.nn.functional as F
import torchvision  # noqa: F401 (it registers deform_conv2d)
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from models.networks.mobilenet import SeparableBlock
from models.networks.resnet import BasicBlock


class Net(nn.Module):
    """A network whose forward is the function `forward(self, *inputs)`, with the given submodules."""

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


def calibrate_norms_(model, *inputs):
    """Give the BatchNorms random affine parameters and the statistics of `inputs`, and switch to evaluation mode."""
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
    """A copy with a random `share` of each layer's filters zeroed. `biases` also zeroes their bias and BatchNorm."""
    model, rng, width, zeroed = copy.deepcopy(model), random.Random(seed), None, []
    for module in model.modules():
        is_layer = isinstance(module, nn.modules.conv._ConvNd | nn.Linear) and isinstance(module.weight, nn.Parameter)
        if is_layer:
            width = module.out_features if isinstance(module, nn.Linear) else module.out_channels
            zeroed = rng.sample(range(width), int(share * width))
            for channel in zeroed:
                if getattr(module, "transposed", False):  # its weight is inputs x outputs of one group
                    group, column = divmod(channel, module.weight.shape[1])
                    module.weight.data.chunk(module.groups)[group][:, column] = 0
                else:
                    module.weight.data[channel] = 0
        is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm) and module.num_features == width
        for name in ("bias",) * (biases and is_layer) + ("weight", "bias") * (biases and is_norm):
            if getattr(module, name) is not None:
                getattr(module, name).data[zeroed] = 0
    return model


def random_network(seed):
    """A seeded mix of plain, depthwise and residual blocks, for 3 x 8 x 8 images."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    width = rng.randint(4, 20)
    layers = [unit(3, width)]
    for _ in range(rng.randint(2, 4)):
        before, width = width, rng.choice([width, rng.randint(4, 40)])
        kind = rng.choice(["plain", "bare", "separable", "residual", "padded"])
        if kind == "plain":
            layers.append(unit(before, width))
        elif kind == "bare":
            layers += [
                conv(before, width, rng.choice([1, 3])),
                rng.choice([nn.GELU(), nn.ReLU6(True), nn.Tanh()]),
            ]
        elif kind == "separable":
            layers.append(SeparableBlock(before, width, 1))
        elif kind == "residual":
            layers.append(BasicBlock(before, width, 1, "project"))
        else:
            width = before + 4
            layers.append(BasicBlock(before, width, 1, "pad"))
    flat = [nn.MaxPool2d(4), nn.Flatten(), nn.Linear(width * 4, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 4)]
    layers += rng.choice([[head(width)], flat])
    return calibrate_norms_(nn.Sequential(*layers), images())


def blobs(count, seed):
    """Images and labels of four classes, each a fixed pattern plus noise."""
    patterns = F.interpolate(torch.randn(4, 3, 2, 2, generator=torch.Generator().manual_seed(99)), size=8)
    y = torch.arange(count) % 4
    return patterns[y] + 1.5 * images(count, seed=seed), y


def counted_macs(model, *inputs):
    """Unfused, LSTMs and attention run as products that PyTorch counts. A deformable layer counts as a plain one."""
    plain = {torch.ops.torchvision.deform_conv2d: lambda x, w, *_, out_shape: 2 * out_shape.numel() * w[1:].numel()}
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping=plain) as counter,
    ):
        model(*inputs)
    return counter.get_total_flops() // (2 * len(inputs[0]))


def counted_params(model):
    return sum(parameter.numel() for parameter in model.parameters())


def masked(model, groups, kept):
    """A reference for pruning: a copy in which the channels that are not `kept` are zeroed instead of removed.

    It is valid for activations that map 0 to 0. It uses only the groups' layer names, and none of `amc_env.surgery`.
    """
    model = copy.deepcopy(model)
    for group in groups:
        removed = [channel for channel in range(group.width) if channel not in kept[group.name]]
        for name in group.layers:
            module = model.get_submodule(name)
            per_channel = isinstance(module, nn.modules.batchnorm._BatchNorm) or getattr(module, "groups", 1) > 1
            if name in group.producers or per_channel:
                for tensor in (module.weight, module.bias):
                    if tensor is not None:
                        tensor.data[removed] = 0
    return model


def random_plan(groups, seed):
    rng = random.Random(seed)
    return {g.name: tuple(sorted(rng.sample(range(g.width), rng.randint(1, g.width)))) for g in groups}


def deep_resnet(blocks=4):
    """A ResNet with `blocks` blocks that can be dropped, and a last, strided one that cannot."""
    body = [BasicBlock(16, 16, 1, "project") for _ in range(blocks)]
    return calibrate_norms_(nn.Sequential(unit(3, 16), *body, BasicBlock(16, 24, 2, "project"), head(24)), images())
