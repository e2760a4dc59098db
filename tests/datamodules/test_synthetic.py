import torch

from litflock.datamodules import SyntheticDataModule


def test_the_class_shows_in_unseen_images():
    data = SyntheticDataModule(train_size=200, val_size=100, batch_size=200, channels=3, image_size=9)
    ((images, labels),), ((unseen, truth),) = data.train_dataloader(), data.val_dataloader()
    means = torch.stack([images[labels == label].mean(0) for label in range(10)])
    assert torch.equal(torch.cdist(unseen.flatten(1), means.flatten(1)).argmin(1), truth)
    assert len(torch.cat([images, unseen]).unique(dim=0)) == 300


def test_the_seed_alone_decides_the_images():
    def first(seed):
        return SyntheticDataModule(seed=seed).train_dataset[0][0]

    state = torch.get_rng_state()
    assert torch.equal(first(1), first(1))
    assert not torch.equal(first(1), first(2))
    assert torch.equal(state, torch.get_rng_state())


def test_a_constant_set_serves_one_batch_without_copying():
    data = SyntheticDataModule(constant=True, train_size=20, batch_size=8)
    batches = [images for images, _ in data.train_dataloader()]
    assert [len(images) for images in batches] == [8, 8, 4]
    assert len({images.data_ptr() for images in batches}) == 1
