"""Hosts that each have a folder and records of their own, as hospitals do."""

import os
import sys
from pathlib import Path

import cloudpickle
import lightning as L
import torch
from plain_gossip import QUIET
from ranks import run_ranks
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from litflock.strategies import GossipStrategy


class Elsewhere(Dataset):
    """Another host's records, of which only the number is known."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        raise PermissionError("This record is at another host.")


class Stream(IterableDataset):
    def __init__(self, records):
        self.records = records

    def __iter__(self):
        return (self.records[index] for index in range(len(self.records)))


def records(site, size):
    """Most of a site's labels are its number."""
    generator = torch.Generator().manual_seed(100 * site + size)
    x = torch.randn(size, 1, 6, 6, generator=generator, dtype=torch.float64)
    return TensorDataset(x, torch.where(torch.arange(size) % 4 > 0, site, 2))


def sites(me, sizes):
    """With None for `me`, all of them."""
    return [records(site, size) if me in (site, None) else Elsewhere(size) for site, size in enumerate(sizes)]


def trainer_at(me, strategy=None, **options):
    """With None for `me`, one process holds both nodes."""
    strategy = GossipStrategy(**{"nodes": 2, "seed": 0, "timeout": 120, **(strategy or {})})
    options = {**QUIET, "max_epochs": 1, "num_nodes": 1 if me is None else 2, **options}
    return L.Trainer(strategy=strategy, accelerator="cpu", devices=1, **options)


def become_host(me, folder):
    for name in ("RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
        os.environ.pop(name, None)
    os.environ.update(NODE_RANK=str(me), WORLD_SIZE="2")
    Path(folder).mkdir(exist_ok=True)
    os.chdir(folder)


def run_hosts(work, *args, share_a_folder=False):
    """`work(me, *args)` on two hosts, in the folders host0 and host1 under the working one."""
    cloudpickle.register_pickle_by_value(sys.modules[work.__module__])
    return run_ranks(_as_host, 2, work, Path.cwd(), share_a_folder, args)


def _as_host(work, root, share_a_folder, args):
    me = int(os.environ["RANK"])
    become_host(me, root / f"host{0 if share_a_folder else me}")
    return work(me, *args)
