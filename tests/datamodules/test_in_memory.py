from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision.transforms.v2 import functional as F

from litflock.datamodules.batches import MAX_PIPED_BYTES, collate
from litflock.datamodules.in_memory import InMemoryImages, Normalizer

UNCHANGED = Normalizer([0.0], [1 / 255])


def images(count, augment=False):
    pixels = torch.randint(1, 256, (count, 3, 10, 12), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return InMemoryImages(pixels, torch.arange(count), UNCHANGED, augment)


def test_each_image_draws_evenly_from_torchvisions_crops_and_flips():
    dataset = images(1, augment=True)
    padded = F.pad(dataset.images[0], [4])
    crops = [F.crop(padded, top, left, 10, 12) for top in range(9) for left in range(9)]
    possible = {image.numpy().tobytes() for crop in crops for image in (crop, F.horizontal_flip(crop))}
    torch.manual_seed(0)
    drawn = Counter(image.tobytes() for image in dataset.__getitems__([0] * 8000).images.round().byte().numpy())
    assert set(drawn) == possible
    assert len(possible) == 162
    assert chisquare(list(drawn.values())).pvalue > 0.001


def test_augmentation_follows_torchs_seed_and_leaves_the_data_alone():
    dataset = images(8, augment=True)
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(dataset.__getitems__(range(8)).images)
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])
    assert torch.equal(dataset.images, images(8).images)


@pytest.mark.parametrize(
    "options",
    [{}, {"collate_fn": collate}, {"num_workers": 1}, {"num_workers": 1, "collate_fn": collate}],
    ids="+".join,
)
@pytest.mark.parametrize("wrap", [Subset, lambda data, order: ConcatDataset([Subset(data, [i]) for i in order])])
def test_a_strangers_loader_and_wrappers_get_ordinary_batches(wrap, options):
    dataset, order = images(8), [5, 2, 7]
    (batch,) = DataLoader(wrap(dataset, order), batch_size=3, **options)
    assert type(batch) is list
    torch.testing.assert_close(batch, [dataset.images[order].float(), torch.tensor(order)])


def changed_after_collating(samples):
    batch = collate(samples)
    batch[0].neg_()
    batch[1] = batch[1] + 1
    return batch


def test_what_a_worker_does_to_a_collated_batch_arrives():
    (batch,) = DataLoader(images(3), batch_size=3, num_workers=1, collate_fn=changed_after_collating)
    torch.testing.assert_close(batch, [-images(3).images.float(), torch.tensor([1, 2, 3])])


def test_a_batch_too_large_for_the_pipe_arrives_the_same():
    dataset = images(MAX_PIPED_BYTES // 300)
    (batch,) = DataLoader(dataset, batch_size=len(dataset), num_workers=1, collate_fn=collate)
    assert batch[0].is_shared()
    torch.testing.assert_close(batch, [dataset.images.float(), dataset.targets])


def test_a_strangers_collate_function_sees_samples():
    (labels,) = DataLoader(images(3), batch_size=3, collate_fn=lambda samples: [label for _, label in samples])
    assert labels == [0, 1, 2]
    assert images(3)[-1][1] == 2
    with pytest.raises(IndexError):
        images(3)[3]
