"""LightningDataModules. Each is imported on first use, so that partitioners and arrivals need no torch."""

from typing import TYPE_CHECKING

from litflock.common.lazy import lazy_names

if TYPE_CHECKING:
    from litflock.datamodules.base import ImageDataModule
    from litflock.datamodules.cifar import CIFAR10DataModule, CIFAR100DataModule
    from litflock.datamodules.dirichlet import DirichletDataModule
    from litflock.datamodules.fashion_mnist import FashionMNISTDataModule
    from litflock.datamodules.imagenet import ImageNetDataModule, ImagenetteDataModule
    from litflock.datamodules.nodes import NodeDataModule
    from litflock.datamodules.partitioned import PartitionedDataModule
    from litflock.datamodules.partitioners import dirichlet_partition
    from litflock.datamodules.synthetic import SyntheticDataModule

_HOMES = {
    "CIFAR10DataModule": "cifar",
    "CIFAR100DataModule": "cifar",
    "DirichletDataModule": "dirichlet",
    "FashionMNISTDataModule": "fashion_mnist",
    "ImageDataModule": "base",
    "ImageNetDataModule": "imagenet",
    "ImagenetteDataModule": "imagenet",
    "NodeDataModule": "nodes",
    "PartitionedDataModule": "partitioned",
    "SyntheticDataModule": "synthetic",
    "dirichlet_partition": "partitioners",
}
__all__ = [
    "CIFAR10DataModule",
    "CIFAR100DataModule",
    "DirichletDataModule",
    "FashionMNISTDataModule",
    "ImageDataModule",
    "ImageNetDataModule",
    "ImagenetteDataModule",
    "NodeDataModule",
    "PartitionedDataModule",
    "SyntheticDataModule",
    "dirichlet_partition",
]

__getattr__, __dir__ = lazy_names(__name__, _HOMES)
