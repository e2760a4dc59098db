"""Data modules by name."""

from litflock.common.registry import Registry
from litflock.datamodules.base import ImageDataModule
from litflock.datamodules.cifar import CIFAR10DataModule, CIFAR100DataModule
from litflock.datamodules.fashion_mnist import FashionMNISTDataModule
from litflock.datamodules.imagenet import ImageNetDataModule, ImagenetteDataModule
from litflock.datamodules.synthetic import SyntheticDataModule

DATASETS: Registry[type[ImageDataModule]] = Registry(
    "data set",
    {
        "fmnist": FashionMNISTDataModule,
        "cifar10": CIFAR10DataModule,
        "cifar100": CIFAR100DataModule,
        "imagenet": ImageNetDataModule,
        "imagenette": ImagenetteDataModule,
        "folder": ImageNetDataModule,
        "synthetic": SyntheticDataModule,
    },
    aliases={"fashion-mnist": "fmnist", "fashionmnist": "fmnist", "cifar-10": "cifar10", "cifar-100": "cifar100"},
)
