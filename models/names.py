"""The names of the built-in networks and data sets. This module imports no PyTorch, so that `--help` is fast."""

CIFAR_DEPTHS = (20, 32, 44, 56, 110)
NETWORKS = ("resnet", "mobilenet", "vgg", *(f"resnet{depth}" for depth in CIFAR_DEPTHS), "plain20")
# Maps the NAME of `--data NAME:DIR` to its class in `torchvision.datasets`.
PUBLIC_DATA = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "fashion-mnist": "FashionMNIST"}
