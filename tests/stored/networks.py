"""The networks and data of the stored runs. Never change them: the runs hold digests of both.

Weights and samples are read from `inputs/`, since seeded random numbers can differ between processors.
"""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

INPUTS = Path(__file__).with_name("inputs")


class Residual(nn.Sequential):
    def forward(self, x):
        return torch.relu(x + super().forward(x))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.query, self.key, self.value, self.out = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        layers = self.query, self.key, self.value
        heads = (layer(self.norm(x)).unflatten(2, (-1, 4)).transpose(1, 2) for layer in layers)
        return x + self.out(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    """One layer with separate projections, and one of PyTorch's own."""

    def __init__(self):
        super().__init__()
        self.embedding, self.attention = nn.Embedding(12, 16), Attention()
        self.mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        self.classifier = nn.Linear(16, 3)

    def forward(self, tokens):
        x = self.attention(self.embedding(tokens))
        return self.classifier(self.encoder(x + self.mlp(x)).mean(1))


def cnn():
    def conv(inputs, outputs, stride=1):
        return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)

    block = Residual(*conv(8, 8), nn.ReLU(), *conv(8, 8))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 3)
    return nn.Sequential(*conv(1, 8), nn.ReLU(), block, *conv(8, 12, 2), nn.ReLU(), *head)


def trained(build):
    model = build()
    model.load_state_dict(load_file(INPUTS / f"{build.__name__.lower()}.safetensors"))
    return model.eval()


def images():
    with np.load(INPUTS / "images.npz") as arrays:
        return torch.from_numpy(arrays["x"]) / 255, torch.from_numpy(arrays["y"])


def sentences():
    with np.load(INPUTS / "sentences.npz") as arrays:
        return torch.from_numpy(arrays["x"]).long(), torch.from_numpy(arrays["y"])
