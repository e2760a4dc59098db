"""Loading speed, as ratios to torchvision's pipelines on the same generated files in the same run."""

import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from litflock.config.parser import command_parser
from litflock.datamodules import CIFAR10DataModule, DirichletDataModule, ImageNetDataModule
from litflock.datamodules.folders import index
from litflock.datamodules.folders.dataset import MEAN, STD

NODES = 16


class _UncheckedCIFAR10(datasets.CIFAR10):
    """torchvision's reader, without the checksums that only the real files have."""

    def _check_integrity(self) -> bool:
        return True

    def _load_meta(self) -> None:
        pass


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def one_epoch(loader: Iterable[Any]) -> None:
    for _ in loader:
        pass


def compare(title: str, ours: Iterable[Any], theirs: Iterable[Any], repeats: int) -> None:
    """Alternate between the two, and report each one's best epoch."""
    rounds = [[seconds(partial(one_epoch, loader)) for loader in (ours, theirs)] for _ in range(repeats)]
    own, baseline = np.min(rounds, axis=0)
    print(f"{title:<48} litflock {own:6.3f} s   torchvision {baseline:6.3f} s   {baseline / own:5.1f}x as fast")


def cifar(folder: Path, images: int, workers: list[int], repeats: int) -> None:
    layout, random = CIFAR10DataModule.layout, np.random.default_rng(0)
    (folder / datasets.CIFAR10.base_folder).mkdir(parents=True)
    for name in (*layout.train_files, layout.test_file):
        pixels = random.integers(256, size=(images // 5, 3072), dtype=np.uint8)
        content = pickle.dumps({"data": pixels, "labels": random.integers(10, size=len(pixels)).tolist()})
        (folder / datasets.CIFAR10.base_folder / name).write_bytes(content)
    steps = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    reference = _UncheckedCIFAR10(
        folder, transform=transforms.Compose([*steps, transforms.Normalize(layout.mean, layout.std)])
    )
    for count in workers:
        for batch in (32, 128):
            ours = CIFAR10DataModule(folder, batch, count, download=False).train_dataloader()
            theirs: DataLoader[Any] = DataLoader(reference, batch, shuffle=True, num_workers=count)
            compare(f"CIFAR, {images} images, batch {batch}, {count} workers", ours, theirs, repeats)


def jpegs(folder: Path, images: int, workers: list[int], repeats: int) -> None:
    random = np.random.default_rng(0)
    for number in range(images):
        # ImageNet's commonest size, with enough detail for its usual 100 kB or so.
        detail = Image.fromarray(random.integers(256, size=(94, 125, 3), dtype=np.uint8))
        file = folder / "train" / str(number % 4) / f"{number}.JPEG"
        file.parent.mkdir(parents=True, exist_ok=True)
        detail.resize((500, 375)).save(file, quality=90)
    (folder / "val").symlink_to(folder / "train")
    pipelines = {
        "training": [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()],
        "evaluation": [transforms.Resize(256), transforms.CenterCrop(224)],
    }
    for count in workers:
        data = ImageNetDataModule(folder, 32, count)
        for (stage, steps), ours in zip(
            pipelines.items(), (data.train_dataloader(), data.val_dataloader()), strict=True
        ):
            transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
            theirs = DataLoader(datasets.ImageFolder(folder / "train", transform), 32, num_workers=count)
            compare(f"JPEG {stage}, {images} images, {count} workers", ours, theirs, repeats)


def indexing(folder: Path, files: int) -> None:
    for split, count in (("train", files), ("val", 100)):
        for label in range(100):
            (folder / split / str(label)).mkdir(parents=True)
        for number in range(count):
            (folder / split / str(number % 100) / f"{number}.JPEG").touch()
    time.sleep(index.SETTLED_NS / 1e9)

    def split_among_nodes() -> None:
        data = DirichletDataModule(ImageNetDataModule(folder), nodes=NODES, alpha=0.1)
        data.prepare_data()
        data.setup("fit")
        data.train_dataloader()

    print(f"ImageFolder's index of {files} files: {seconds(partial(datasets.ImageFolder, folder / 'train')):.3f} s")
    for process in ("first", "each later"):
        with mock.patch.object(index, "entries", wraps=index.entries) as listed:
            taken = seconds(split_among_nodes)
        walks = listed.call_args_list.count(mock.call(folder / "train" / "0"))
        print(f"Index and split among {NODES} nodes, {process} process: {taken:.3f} s, {walks} walks of the tree")


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark data_loading", __doc__)
    parser.add_argument("--cifar_images", type=int, default=50_000, help="0 leaves this part out.")
    parser.add_argument("--jpegs", type=int, default=512, help="0 leaves this part out.")
    parser.add_argument("--files", type=int, default=100_000, help="In the tree to index. 0 leaves this part out.")
    parser.add_argument("--workers", type=list[int], default=[0, 2], help="The worker counts to compare at.")
    parser.add_argument("--repeats", type=int, default=2)
    config = parser.parse_args(argv)
    # As in a loader's workers, and so that both sides have the same cores.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, XDG_CACHE_HOME=scratch):
        if config.cifar_images:
            cifar(Path(scratch, "cifar"), config.cifar_images, config.workers, config.repeats)
        if config.jpegs:
            jpegs(Path(scratch, "jpegs"), config.jpegs, config.workers, config.repeats)
        if config.files:
            indexing(Path(scratch, "tree"), config.files)


if __name__ == "__main__":
    main(sys.argv[1:])
