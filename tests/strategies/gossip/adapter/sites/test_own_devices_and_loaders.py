"""A site may have several devices, and any loader."""

import json
import os
from pathlib import Path

import pytest
import torch
from own_hosts import Stream
from plain_gossip import Classifier, assert_close, images, mlp
from ranks import free_port, run_ranks
from real_sites import NAMES, make_sites, run_sites, site_trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, TensorDataset

from litflock.common.errors import UsageError

pytestmark = pytest.mark.slow


def normalized():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 3))


def pooled(module, batches):
    """Plain torch on the joined batches."""
    optimizer = module.configure_optimizers()
    for parts in batches:
        x, y = map(torch.cat, zip(*parts, strict=True))
        optimizer.zero_grad()
        F.cross_entropy(module(x), y).backward()
        optimizer.step()
    return module.eval()


def two_devices_and_one(root, port):
    process = int(os.environ.pop("RANK"))
    me, devices = process // 2, 2 - process // 2
    for name in "TORCHELASTIC_RUN_ID", "GROUP_RANK", "LOCAL_WORLD_SIZE":
        del os.environ[name]
    os.environ.update(WORLD_SIZE=str(devices), LOCAL_RANK=str(process % 2), MASTER_PORT=str(port))
    os.chdir(root / NAMES[me])
    results = []
    for strategy in {}, {"algorithm": "fedavg"}:
        options = {"enable_checkpointing": True, "default_root_dir": json.dumps(list(strategy))}
        trainer = site_trainer(strategy, devices=devices, **options)
        module = Classifier(mlp if strategy else normalized, lambda each: torch.optim.SGD(each, 0.1), seed=process)
        trainer.fit(module, DataLoader(images(12, me), 4 // devices), DataLoader(images(5, 10 + me), 2))
        scores = {name: float(value) for name, value in trainer.callback_metrics.items()}
        results.append((module.state_dict(), scores, trainer.is_global_zero))
    return results


def test_a_site_with_two_devices_is_one_site_with_their_joined_batch():
    make_sites(2)
    by_process = run_ranks(two_devices_and_one, 3, Path.cwd(), free_port())
    x, y = map(torch.cat, zip(images(5, 10).tensors, images(5, 11).tensors, strict=True))
    for index, network in enumerate((normalized, mlp)):
        batches = zip(*(DataLoader(images(12, me), 4) for me in range(2)), strict=True)
        plain = pooled(Classifier(network, lambda each: torch.optim.SGD(each, 0.1)), batches)
        for state, scores, _ in (results[index] for results in by_process):
            assert_close(state, plain.state_dict())
            assert scores["val_loss"] == pytest.approx(F.cross_entropy(plain(x), y).item())
            assert scores["sites/present"] == 2
        assert [results[index][2] for results in by_process] == [True, False, True]
    assert [len(list(Path(name).rglob("*.ckpt"))) for name in NAMES[:2]] == [2, 2]


class Named(TensorDataset):
    def __init__(self, classes):
        super().__init__(*images(8, 0).tensors)
        self.classes = classes


def with_other_loaders(me):
    data = images(8, me)
    by_sampler = DataLoader(data, batch_sampler=BatchSampler(SequentialSampler(data), 4, False))
    states = []
    for loader, options in [
        (by_sampler if me else DataLoader(data, 4), {}),
        (DataLoader(Stream(data), 4), {"limit_train_batches": 3}),
    ]:
        site_trainer(**options).fit(module := Classifier(mlp, seed=me), loader)
        states.append(module.state_dict())
    with pytest.raises(UsageError, match=r"differs in the class names: it has \['dog', 'cat'\], and site arendal has"):
        site_trainer().fit(Classifier(mlp), DataLoader(Named(["dog", "cat"] if me else ["cat", "dog"]), 4))
    return states


def test_any_loader_is_read_as_it_is_and_other_class_names_are_refused_at_both_sites():
    batches = list(zip(*(DataLoader(images(8, me), 4) for me in range(2)), strict=True))
    for states in run_sites(with_other_loaders, 2):
        assert_close(states[0], pooled(Classifier(mlp), batches).state_dict())
        assert_close(states[1], pooled(Classifier(mlp), [*batches, batches[0]]).state_dict())
