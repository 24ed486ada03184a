"""A small network of plain convolutions and max pooling (Simonyan and Zisserman, 2015)."""

from torch import Tensor, nn

STAGES = ((16, 24), (48, 48), (64, 64))
GRID = 3
HIDDEN_WIDTH = 96


class VGG(nn.Module):
    def __init__(self, in_channels: int, num_classes: int) -> None:
        super().__init__()
        channels = in_channels
        self.features = nn.Sequential()
        for stage in STAGES:
            for width in stage:
                self.features.append(nn.Conv2d(channels, width, 3, 1, 1, bias=False))
                self.features.append(nn.BatchNorm2d(width))
                self.features.append(nn.ReLU(inplace=True))
                channels = width
            self.features.append(nn.MaxPool2d(2))
        self.pool = nn.AdaptiveAvgPool2d(GRID)
        self.hidden = nn.Sequential(nn.Linear(channels * GRID * GRID, HIDDEN_WIDTH), nn.ReLU(inplace=True))
        self.linear = nn.Linear(HIDDEN_WIDTH, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.hidden(self.pool(self.features(x)).flatten(1)))
