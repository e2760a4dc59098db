"""Each family learns Fashion-MNIST in a short run: from its own files, from CIFAR's format, and from JPEGs."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from lightning.pytorch import seed_everything
from PIL import Image

from litflock.config.parser import command_parser
from litflock.datamodules import CIFAR10DataModule, FashionMNISTDataModule, ImageDataModule, ImageNetDataModule
from litflock.datamodules.batches import LabelledImages
from litflock.lit_models import ImageClassifier
from litflock.scripts.benchmarks.timing import bare_trainer, silence_process

BATCH = 32
Split = tuple[np.ndarray, np.ndarray]


def first(count: int, dataset: LabelledImages) -> Split:
    """The first images as grey bytes, and their labels."""
    batch = dataset.__getitems__(range(min(count, len(dataset))))
    return ((batch.images[:, 0] + 1) * 127.5).round().byte().numpy(), batch.labels.numpy()


def as_cifar(folder: Path, train: Split, test: Split) -> ImageDataModule:
    def records(images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        plane = np.pad(images, ((0, 0), (2, 2), (2, 2))).reshape(len(images), -1)
        return np.column_stack([labels.astype(np.uint8), plane, plane, plane])

    folder.mkdir()
    for number, part in enumerate(np.array_split(records(*train), 5), start=1):
        part.tofile(folder / f"data_batch_{number}.bin")
    records(*test).tofile(folder / "test_batch.bin")
    return CIFAR10DataModule(folder, BATCH, download=False)


def as_jpegs(folder: Path, train: Split, test: Split) -> ImageDataModule:
    for split, (images, labels) in (("train", train), ("val", test)):
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            file = folder / split / str(label) / f"{number}.jpg"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(file, quality=90)
    return ImageNetDataModule(folder, BATCH, image_size=28, min_crop_area=0.7)


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark real_data", __doc__)
    parser.add_argument("--data_dir", type=str | None, help="Where Fashion-MNIST is.")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--test_images", type=int, default=2000, help="A multiple of 500.")
    config = parser.parse_args(argv)
    silence_process()
    real = FashionMNISTDataModule(config.data_dir, BATCH)
    splits = first(config.steps * BATCH, real.train_dataset), first(config.test_images, real.test_dataset)
    with tempfile.TemporaryDirectory() as scratch:
        for network, norm, files, data in (
            ("resnet20", "evonorm", "IDX files", real),
            ("vgg11-slim", "group", "CIFAR's format", as_cifar(Path(scratch, "cifar"), *splits)),
            ("mobilenet_v2", "batch", "a folder of JPEGs", as_jpegs(Path(scratch, "jpegs"), *splits)),
        ):
            seed_everything(0, verbose=False)
            module = ImageClassifier(
                network,
                data.num_classes,
                in_channels=data.channels,
                image_size=data.image_size,
                norm=norm,
                optimizer="adamw",
                schedule="cosine",
                warmup=0.1,
            )
            trainer = bare_trainer(limit_train_batches=config.steps, limit_val_batches=config.test_images // 500)
            trainer.fit(module, data)
            print(f"{network} with {norm}, from {files}: {trainer.callback_metrics['val/acc']:.1%}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
