"""Deep networks with BatchNorm on CIFAR-10: plain Lightning beside `auto` on 16 skewed sites."""

import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, seed_everything
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from litflock.config.parser import command_parser
from litflock.datamodules import PartitionedDataModule
from litflock.lit_models import ImageClassifier
from litflock.scripts.benchmarks.timing import bare_trainer, silence_process
from litflock.strategies import GossipStrategy

NODES, NODE_BATCH = 16, 16


@dataclass(frozen=True)
class Setting:
    pixels: int
    steps: int
    options: dict[str, Any]


_SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}
SETTINGS = {
    "resnet20": Setting(16, 500, _SGD),
    "vgg11-slim": Setting(32, 500, _SGD),
    "mobilenet_v2": Setting(16, 400, {"optimizer": "adam", "lr": 0.003, "network_kwargs": {"width_mult": 0.35}}),
}


@cache
def images(folder: Path, pixels: int) -> TensorDataset:
    files = ImageFolder(folder, transforms.Compose([transforms.Resize(pixels), transforms.PILToTensor()]))
    stacked = torch.stack([image for image, _ in files])
    return TensorDataset((stacked - 120.0) / 64, torch.tensor(files.targets))


class _Cifar(LightningDataModule):
    def __init__(self, train: TensorDataset, batch_size: int) -> None:
        super().__init__()
        self._train = train
        self._batch_size = batch_size

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self._train, self._batch_size, shuffle=True, drop_last=True)


def accuracy(network: str, alpha: float | None, config: Any) -> float:
    """The average model's, in percent, on the test set. With no α, it is that of plain Lightning on the pooled data."""
    setting = SETTINGS[network]
    train, test = (images(config.data_dir / part, setting.pixels) for part in ("train", "test"))
    seed_everything(config.seed, verbose=False)
    module = ImageClassifier(network, 10, image_size=setting.pixels, schedule="cosine", warmup=0.05, **setting.options)
    data: LightningDataModule = _Cifar(train, NODE_BATCH * (1 if alpha else NODES))
    strategy: Any = "auto"
    if alpha:
        data = PartitionedDataModule(data, NODES, "dirichlet", {"alpha": alpha}, seed=config.seed)
        strategy = GossipStrategy(NODES, config.graph)
    steps = config.steps or setting.steps
    bare_trainer(strategy=strategy, max_epochs=-1, max_steps=steps).fit(module, datamodule=data)
    return 100 * bare_trainer().test(module, DataLoader(test, 500), verbose=False)[0]["test/acc"]


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark like_pooled.cifar", __doc__)
    parser.add_argument("--data_dir", type=Path, required=True, help="It holds train/CLASS/ and test/CLASS/.")
    parser.add_argument("--networks", nargs="+", choices=list(SETTINGS), default=list(SETTINGS))
    parser.add_argument("--alphas", type=float, nargs="+", default=[0.1, 0.01])
    parser.add_argument("--graph", type=str | None, default=None, help="With one, the pooled runs are left out.")
    parser.add_argument("--seed", type=int, default=11)
    parser.add_argument("--steps", type=int, default=0, help="By default 500, and 400 for MobileNetV2.")
    config = parser.parse_args(argv)
    silence_process()
    for network in config.networks:
        for alpha in config.alphas if config.graph else (None, *config.alphas):
            split = f"α = {alpha:g}" if alpha else "pooled"
            print(f"{network:<14}{split:<10}{accuracy(network, alpha, config):5.1f}%", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
