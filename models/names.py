"""The built-in networks and data sets by name, for help texts that must not wait for PyTorch."""

CIFAR_DEPTHS = (20, 32, 44, 56, 110)
NETWORKS = ("resnet", "mobilenet", "vgg", *(f"resnet{depth}" for depth in CIFAR_DEPTHS), "plain20")
# Each with its class in torchvision.
PUBLIC_DATA = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "fashion-mnist": "FashionMNIST"}
