import pickle

import pytest
import torch
from image_files import all_batches, write_cifar, write_fashion_mnist, write_tree
from jsonargparse import ArgumentParser
from lightning.pytorch import LightningDataModule, Trainer

from litflock import datamodules
from litflock.common.errors import UsageError
from litflock.datamodules import CIFAR10DataModule, SyntheticDataModule
from litflock.datamodules.registry import DATASETS
from litflock.datamodules.sharding import ExactShard

WRITERS = {
    "fmnist": write_fashion_mnist,
    "cifar10": write_cifar,
    "cifar100": lambda folder: write_cifar(folder, 100),
    "synthetic": lambda folder: None,
}


@pytest.mark.parametrize("name", DATASETS)
def test_every_data_set_builds_from_yaml_pickles_and_knows_its_shape(tmp_path, name):
    WRITERS.get(name, write_tree)(tmp_path / "set")
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(LightningDataModule, "data")
    path = f"litflock.datamodules.{DATASETS[name].__name__}"
    text = f"data: {{class_path: {path}, init_args: {{data_dir: set, batch_size: 2, val_split: 0.5}}}}"
    data = parser.instantiate(parser.parse_string(text)).data
    shape, classes = (2, data.channels, data.image_size, data.image_size), data.num_classes
    batches = all_batches(data)
    assert batches[0][0].shape == shape
    assert all(images.is_contiguous() and int(labels.max()) < classes for images, labels in batches)
    torch.testing.assert_close(all_batches(pickle.loads(pickle.dumps(data))), batches, rtol=0, atol=0)


def test_every_public_name_imports():
    assert [getattr(datamodules, name).__name__ for name in datamodules.__all__] == datamodules.__all__


def test_val_split_holds_back_seeded_unaugmented_training_images(tmp_path):
    write_cifar(tmp_path)

    def rows(dataset):
        return sorted(image.numpy().tobytes() for image, _ in dataset)

    whole = CIFAR10DataModule(tmp_path, augment=False)
    plain = CIFAR10DataModule(tmp_path, augment=False, val_split=0.25)
    assert len(plain.val_dataset) == 5
    assert sorted(rows(plain.train_dataset) + rows(plain.val_dataset)) == rows(whole.train_dataset)
    assert rows(plain.test_dataset) == rows(whole.val_dataset)
    augmented = CIFAR10DataModule(tmp_path, val_split=0.25)
    assert rows(augmented.val_dataset) == rows(plain.val_dataset)
    assert rows(augmented.train_dataset) != rows(plain.train_dataset)
    assert rows(CIFAR10DataModule(tmp_path, val_split=0.25, seed=1).val_dataset) != rows(plain.val_dataset)


@pytest.mark.parametrize(
    "mistake", [{"batch_size": 0}, {"num_workers": -1}, {"val_split": 10}, {"val_split": 1e-6}, {"train_size": 0}]
)
def test_a_wrong_setting_is_named(mistake):
    with pytest.raises(UsageError, match=next(iter(mistake))):
        SyntheticDataModule(**mistake).setup()


@pytest.mark.parametrize(("size", "processes"), [(10, 3), (3, 3), (11, 4), (12, 4)])
def test_shards_hold_each_image_once(size, processes):
    shards = [ExactShard(range(size), processes, rank) for rank in range(processes)]
    assert sorted(index for shard in shards for index in shard) == list(range(size))
    assert sum(map(len, shards)) == size


def test_a_process_with_nothing_to_evaluate_is_refused_rather_than_left_to_hang():
    with pytest.raises(UsageError, match="Use fewer processes"):
        ExactShard(range(2), 3, rank=0)


def test_memory_is_not_pinned_for_the_cpu(monkeypatch):
    data = SyntheticDataModule()
    data.trainer = Trainer(accelerator="cpu", logger=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert not data.train_dataloader().pin_memory


@pytest.mark.gpu
def test_memory_is_pinned_for_a_gpu():
    assert next(iter(SyntheticDataModule().train_dataloader()))[0].is_pinned()
