import os

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from plain_gossip import SEED, Shards, default_gossip
from ranks import run_ranks
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from litflock.common.errors import UsageError


class Recorder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.zeros(1)), []

    def training_step(self, batch, batch_idx):
        self.batches.append(
            batch.tolist() if isinstance(batch, torch.Tensor) else {k: v.tolist() for k, v in batch.items()}
        )
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Stream(IterableDataset):
    def __init__(self, *bounds):
        self.bounds = bounds

    def __iter__(self):
        return iter(range(*self.bounds))


class Streams(Stream):
    def __init__(self, streams):
        self.node_datasets = streams


class Noisy(list):
    def __getitem__(self, index):
        return index + torch.rand(()).item() + np.random.rand()


def batches_of(loader, nodes=3, module=Recorder, **options):
    trainer = default_gossip(module(), loader, strategy={"nodes": nodes, "fuse": False}, **{"max_epochs": 1, **options})
    return trainer.strategy.map_nodes(lambda each: each.batches)


def test_an_ordinary_loader_is_split_as_ddp_would():
    data = list(range(20))
    for node, batches in enumerate(batches_of(DataLoader(data, 3, shuffle=True), max_epochs=2)):
        sampler, expected = DistributedSampler(data, 3, node, seed=SEED), []
        for epoch in range(2):
            sampler.set_epoch(epoch)
            expected += BatchSampler(sampler, 3, drop_last=False)
        assert batches == expected


def test_unequal_shards_take_the_longests_steps():
    shards = Shards([list(range(5)), [10, 11], [20]])
    assert batches_of(DataLoader(shards, 3)) == [[[0, 1, 2], [3, 4]], [[10, 11, 10], [11, 10]], [[20] * 3, [20] * 2]]
    longest, short, _ = batches_of(DataLoader(shards, 5, shuffle=True))
    assert sorted(longest[0]) == [0, 1, 2, 3, 4] and sorted(short[0][:4]) == [10, 10, 11, 11]


def test_custom_samplers_collate_functions_and_dict_batches():
    data = list(range(100, 112))
    weighted = DataLoader(data, 2, sampler=WeightedRandomSampler([0] * 11 + [1], 6))
    assert batches_of(weighted) == [[[111, 111]]] * 3
    own_batches = DataLoader(data, batch_sampler=[[0], [1, 2], [3], [4]], collate_fn=lambda b: {"x": -torch.tensor(b)})
    assert batches_of(own_batches, nodes=2) == [[{"x": [-100]}, {"x": [-103]}], [{"x": [-101, -102]}, {"x": [-104]}]]
    by_process = DataLoader(data, 4, sampler=DistributedSampler(data, 2, 0, shuffle=False))
    assert batches_of(by_process)[1] == [[101, 104, 107, 110]]


def test_a_dict_of_loaders_of_unequal_length():
    loaders = {"long": DataLoader(list(range(6)), 1), "short": DataLoader([10, 11], 1)}
    assert batches_of(loaders, nodes=2)[1] == [{"long": [index], "short": [11]} for index in (1, 3, 5)]


def test_iterable_datasets():
    assert batches_of(DataLoader(Stream(11), 2), nodes=2, max_epochs=2)[1] == [[2, 3], [6, 7], [10]] * 2
    streams = DataLoader(Streams([Stream(2), Stream(10, 20)]), 2)
    assert batches_of(streams, nodes=2, limit_train_batches=2) == [[[0, 1], [0, 1]], [[10, 11], [12, 13]]]


def test_transfer_hooks_run_on_each_nodes_own_batch():
    class Shifting(Recorder):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch + 10

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch * 2

    assert batches_of(DataLoader([0, 1, 2], 1), module=Shifting) == [[[20]], [[22]], [[24]]]


def augmented(devices, **workers):
    return batches_of(DataLoader(Noisy(range(12)), 2, shuffle=True, **workers), devices=devices, max_epochs=2)


def test_augmentation_depends_on_neither_processes_nor_workers():
    alone = augmented(1)
    assert len({value for node in alone for batch in node for value in batch}) == 24
    assert run_ranks(augmented, 2, 2) == [alone, alone]
    assert augmented(1, num_workers=2, persistent_workers=True) == alone


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (DataLoader([1, 2], 1), "2 samples are too few for 3 nodes"),
        (DataLoader(Shards([[1], [2]]), 1), "split among 2 nodes, but the strategy has 3"),
        (DataLoader(Shards([[1], [], [2]]), 1), "Node 1 has no samples"),
        (DataLoader(list(range(6)), 4, drop_last=True), "drop_last"),
        (DataLoader(Shards([[1]] * 3), 1, sampler=[0]), "custom sampler"),
        (DataLoader(Stream(2), 1), "fewer batches"),
        (DataLoader(Streams([Stream(2)] * 3), 1), "limit_train_batches"),
    ],
)
def test_data_that_cannot_be_split_is_refused(loader, message):
    with pytest.raises(UsageError, match=message):
        batches_of(loader)


class EvenOnly(DistributedSampler):
    def __iter__(self):
        return iter(range(0, 24, 2)[self.rank :: self.num_replicas])

    def __len__(self):
        return 12 // self.num_replicas


def own_sampler(devices, replicas, rank=None):
    data = list(range(24))
    rank = int(os.environ.get("LOCAL_RANK", 0)) if rank is None else rank
    return batches_of(DataLoader(data, 2, sampler=EvenOnly(data, replicas, rank)), devices=devices)


def test_a_subclass_of_the_distributed_sampler_keeps_its_draws():
    expected = [[[0, 6], [12, 18]], [[2, 8], [14, 20]], [[4, 10], [16, 22]]]
    assert own_sampler(1, 1) == own_sampler(1, 4) == run_ranks(own_sampler, 2, 2, 2)[1] == expected


def test_a_batch_sampler_around_a_distributed_one_loses_no_share():
    data = list(range(12))
    loader = DataLoader(data, batch_sampler=BatchSampler(DistributedSampler(data, 2, 0, shuffle=False), 2, False))
    assert sorted(index for node in batches_of(loader) for batch in node for index in batch) == data


class ByRank(IterableDataset):
    def __iter__(self):
        return iter(range(8) if torch.distributed.get_rank() == 0 else range(100, 106))


class SizedByRank(ByRank):
    def __len__(self):
        return len(list(iter(self)))


class HiddenShare(torch.utils.data.Sampler):
    def __iter__(self):
        return iter(range(torch.distributed.get_rank(), 40, 2))

    def __len__(self):
        return 20


class Scored(Recorder):
    def validation_step(self, batch, batch_idx):
        self.log("total", batch.sum().float(), reduce_fx="sum")


def written_for_ddp():
    rank, data = int(os.environ["LOCAL_RANK"]), list(range(9))
    results = [batches_of(DataLoader(kind(), 2), devices=2) for kind in (ByRank, SizedByRank)]
    for val in (DataLoader(ByRank(), 2), DataLoader(data, 2, sampler=DistributedSampler(data, 2, rank))):
        trainer = default_gossip(Scored(), DataLoader(data), val, devices=2, max_epochs=1, strategy={"nodes": 3})
        results.append(trainer.strategy.node_metrics["total"])
    with pytest.raises(UsageError, match="HiddenShare draws other samples"):
        batches_of(DataLoader(list(range(40)), sampler=HiddenShare()), devices=2)
    with pytest.raises(UsageError, match="data set of its own"):
        batches_of(DataLoader(data[rank::2][:4]), devices=2, use_distributed_sampler=False)
    return results


def test_loaders_that_shard_themselves_by_rank_lose_nothing():
    dealt = [[[0, 1], [4, 5], [0, 1]], [[2, 3], [6, 7], [2, 3]], [[100, 101], [102, 103], [104, 105]]]
    # No validation record leaves its process, so a stream that differs by rank scores the nodes that are there.
    assert run_ranks(written_for_ddp, 2)[0] == [dealt, dealt, [28, 28, 615], [36] * 3]


class Passes(IterableDataset):
    """Counts its passes, as streaming data sets do to shuffle each one anew."""

    passes = done = 0

    def __iter__(self):
        while self.done < 12:
            self.done += 1
            yield 100 * self.passes + self.done
        self.passes, self.done = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "done": self.done}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("step", [4, 6])
@pytest.mark.parametrize("make", [lambda: {"dataset": list(range(12)), "shuffle": True}, lambda: {"dataset": Passes()}])
def test_a_stateful_loader_resumes_where_it_stood(make, step):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    options = {"nodes": 2, "max_epochs": 3}
    whole = batches_of(
        StatefulDataLoader(batch_size=2, **make()), enable_checkpointing=True, callbacks=[saver], **options
    )
    resumed = batches_of(StatefulDataLoader(batch_size=2, **make()), ckpt_path=f"step={step}.ckpt", **options)
    assert len(whole[0]) == 9 and resumed == [batches[step:] for batches in whole]


def test_a_hook_reads_its_own_nodes_data_from_the_trainers_loader():
    class Bank(Scored):
        def on_validation_epoch_start(self):
            self.log("bank", float(sum(batch.sum() for batch in self.trainer.train_dataloader)))

    for loader in DataLoader(Shards([[0, 2, 4], [1, 3, 5]]), 2), DataLoader(range(6), 2), DataLoader(Stream(6)):
        trainer = default_gossip(Bank(), loader, DataLoader([1]), strategy={"nodes": 2}, val_check_interval=1)
        assert trainer.strategy.node_metrics["bank"] == [6, 9] and trainer.callback_metrics["bank_consensus"] == 15
        assert trainer.strategy.map_nodes(lambda each: each.batches) == batches_of(loader, 2, max_epochs=2)


def per_site(devices, **strategy):
    class Shifted(Scored):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch + 1

    sites = Shards([[0, 1, 2, 3, 4], [9], [19, 29, 39]])
    options = {"devices": devices, "max_epochs": 1, "strategy": {"nodes": 3, **strategy}}
    trainer = default_gossip(Shifted(), DataLoader(sites, 2), DataLoader(sites, 2), **options)
    logged = {ending: trainer.callback_metrics[f"total_{ending}"].item() for ending in ("min", "std", "consensus")}
    return trainer.strategy.node_metrics["total"], logged


@pytest.mark.parametrize("strategy", [{}, {"algorithm": "fedavg", "participation": 0.3, "local_steps": 2}])
def test_each_site_is_scored_on_its_own_validation_set(strategy):
    expected = [15, 10, 90], {"min": 10, "std": pytest.approx(np.std([15, 10, 90])), "consensus": 115}
    assert per_site(1, **strategy) == run_ranks(lambda n: per_site(n, **strategy), 2, 2)[1] == expected
