"""Epsilon where processes end and begin: in the parent of forked ones, and on a host that is killed and comes back."""

import json
import sys
import time
from contextlib import closing

import pytest
import torch
from opacus import PrivacyEngine
from plain_gossip import BATCH, gossip
from private_modules import Private, histories, quiet_opacus, sites
from ranks import run_alone
from torch.utils.data import Subset

from litflock.datamodules import NodeDataModule
from litflock.scripts.benchmarks import failing_hosts
from litflock.scripts.benchmarks.failing_hosts import HOSTS, Blobs, Job, Mishap, blobs

pytestmark = [quiet_opacus, pytest.mark.skipif(sys.platform != "linux", reason="forks its processes")]


def in_the_parent():
    module = Private(noise_multiplier=1.0)
    for _ in range(2):
        gossip(module, sites([16, 16, 8]), strategy={"nodes": 3, "start_method": "fork"}, devices=2, max_epochs=1)
    return module.engine.accountant.history


def test_the_parent_of_forked_processes_learns_what_they_have_spent():
    assert run_alone(in_the_parent) == [(1.0, BATCH / 8, 8)]


def killed_and_back(folder, sizes, victim):
    class PrivateBlobs(Blobs):
        def configure_optimizers(self):
            self.trainer.fit_loop.setup_data()
            self.engine, optimizer = PrivacyEngine(accountant="rdp"), torch.optim.SGD(self.parameters(), 0.1)
            parts = {"module": self.network, "optimizer": optimizer, "data_loader": self.trainer.train_dataloader}
            return self.engine.make_private(**parts, noise_multiplier=1.0, max_grad_norm=1.0)[1]

        def on_train_end(self):
            (folder / f"spent{self.global_rank}").write_text(json.dumps(histories(self.trainer)))

    def unequal():
        data = blobs()
        shards = zip(data.train_dataloader().dataset.node_datasets, sizes, strict=True)
        return NodeDataModule(
            [Subset(shard, range(size)) for shard, size in shards], data.val_dataloader().dataset, batch_size=8
        )

    failing_hosts.Blobs, failing_hosts.blobs = PrivateBlobs, unequal
    with closing(Job(folder, {"algorithm": "auto"}, epochs=10)) as job:
        for rank in range(HOSTS):
            job.start(rank, Mishap("kill", step=10) if rank == victim else None)
        job.processes[victim].join(120)
        job.start(victim)
        deadline = time.monotonic() + 120
        for rank in range(HOSTS):
            job.processes[rank].join(max(0, deadline - time.monotonic()))
            assert job.processes[rank].exitcode == 0, job.log_of(rank)
    return json.loads((folder / f"spent{victim}").read_text())


@pytest.mark.slow
def test_a_small_host_that_comes_back_does_not_get_its_large_neighbours_epsilon(tmp_path):
    sizes = [160, 160, 32, 160]
    assert run_alone(killed_and_back, tmp_path, sizes, 2) == [[[1.0, 8 / size, 200]] for size in sizes]
