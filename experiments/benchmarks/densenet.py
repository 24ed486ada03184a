"""DenseNet-BC-100 for CIFAR-10 (Huang et al., 2017), which a benchmark loads as a user's own code."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GROWTH, LAYERS = 12, 16
MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)


class DenseLayer(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), nn.Conv2d(inputs, 4 * GROWTH, 1, bias=False)
        self.bn2, self.conv2 = nn.BatchNorm2d(4 * GROWTH), nn.Conv2d(4 * GROWTH, GROWTH, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.conv2(F.relu(self.bn2(self.conv1(F.relu(self.bn1(x))))))], 1)


class DenseBlock(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.layer = nn.Sequential(*(DenseLayer(inputs + index * GROWTH) for index in range(LAYERS)))

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.layer(x)
        return output


class Transition(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), nn.Conv2d(inputs, inputs // 2, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(self.conv1(F.relu(self.bn1(x))), 2)


class DenseNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 24, 3, padding=1, bias=False)
        self.block1, self.trans1 = DenseBlock(24), Transition(216)
        self.block2, self.trans2 = DenseBlock(108), Transition(300)
        self.block3, self.bn1, self.fc = DenseBlock(150), nn.BatchNorm2d(342), nn.Linear(342, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.block3(self.trans2(self.block2(self.trans1(self.block1(self.conv1(x))))))
        scores: Tensor = self.fc(F.relu(self.bn1(x)).mean((2, 3)))
        return scores
