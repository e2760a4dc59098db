"""What only goes wrong on several processes: the module's own collectives, clocks that differ, and workers' errors."""

import multiprocessing.util
import socket
import time
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace

import lightning as L
import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, model_checkpoint, timer
from lightning.pytorch.loops import evaluation_loop, fit_loop, training_epoch_loop
from plain_gossip import (
    Classifier,
    assert_close,
    default_gossip,
    mlp,
    node_states,
    train_loader,
    trainer_for,
    val_loader,
)
from ranks import run_alone, run_ranks
from torch.distributed import is_initialized

from litflock.strategies.gossip.errors import UnsupportedError


class Contrastive(Classifier):
    def training_step(self, batch, batch_idx):
        rows = [batch[0]]
        if is_initialized():
            rows = [torch.empty_like(batch[0]) for _ in range(dist.get_world_size())]
            dist.all_gather(rows, batch[0])
        return super().training_step(batch, batch_idx) + self(torch.cat(rows)).square().mean()


def test_a_loss_that_gathers_when_it_can_sees_its_own_node_alone():
    def states(devices):
        trainers = [
            default_gossip(Contrastive(mlp), devices=devices, strategy={"fuse": fuse}) for fuse in (False, "auto")
        ]
        assert is_initialized() == (devices > 1)
        return [node_states(trainer) for trainer in trainers]

    for result in run_ranks(states, 2, 2):
        assert_close(result, states(1))


CALLS = {
    "all_reduce": lambda group: dist.all_reduce(torch.ones(1)),
    "broadcast": lambda group: dist.broadcast(torch.ones(1), 0, group=group),
    "barrier": lambda group: dist.barrier(group),
    "all_gather_object": lambda group: dist.all_gather_object([0, 0], 0),
    "get_world_size": lambda group: dist.get_world_size(),
}


def refuse_each(devices):
    class Calling(Classifier):
        def setup(self, stage):
            groups.append(dist.group.WORLD)

        def training_step(self, batch, batch_idx):
            for name, call in CALLS.items():
                with pytest.raises(UnsupportedError, match=f"torch.distributed.{name} was called in a node's"):
                    call(groups[0])
                refused.add(name)
            return super().training_step(batch, batch_idx)

    groups, refused = [], set()
    default_gossip(Calling(mlp), devices=devices, max_steps=1)
    return refused


def test_any_other_call_is_refused_by_name_on_any_number_of_processes():
    assert [refuse_each(1), *run_ranks(refuse_each, 2, 2)] == [set(CALLS)] * 3


class Validations(L.Callback):
    def __init__(self):
        self.steps = []

    def on_validation_end(self, trainer, _):
        self.steps.append(trainer.global_step)


def decide_by_the_clock(nodes, folder):
    """Rank 0's clock gains a second at every step, and rank 1's gains three."""
    validations = Validations()
    every = ModelCheckpoint(folder, "{step}", train_time_interval=timedelta(seconds=3), save_top_k=-1)
    trainer = trainer_for(
        devices=2,
        strategy={"nodes": nodes, "timeout": 60},
        callbacks=[validations, every],
        enable_checkpointing=True,
        val_check_interval=timedelta(seconds=2),
        check_val_every_n_epoch=None,
        max_time=timedelta(seconds=8),
        max_epochs=100,
        num_sanity_val_steps=0,
    )
    clock = SimpleNamespace(monotonic=lambda: trainer.global_step * (1.0 + 2 * trainer.global_rank))
    for module in (model_checkpoint, timer, evaluation_loop, fit_loop, training_epoch_loop):
        module.time = clock
    trainer.fit(Classifier(mlp), train_loader(nodes=nodes), val_loader())
    return validations.steps, trainer.global_step, sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("nodes", [2, 5])
def test_rank_0s_clock_decides_when_to_validate_to_save_and_to_stop(tmp_path, nodes):
    expected = [2, 4, 6, 8], 8, ["step=3.ckpt", "step=6.ckpt"]
    assert run_ranks(decide_by_the_clock, 2, nodes, tmp_path / "saved") == [expected] * 2


class Failing(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        if self.global_rank in self.culprits and batch_idx == 1:
            # As a spawned interpreter does, it closes its connections well before it ends.
            multiprocessing.util.Finalize(None, close_connections_and_linger, exitpriority=0)
            raise ValueError("the real cause")


def close_connections_and_linger():
    for connection in psutil.Process().net_connections("tcp"):
        with socket.fromfd(connection.fd, connection.family, connection.type) as own, suppress(OSError):
            own.shutdown(socket.SHUT_RDWR)
    time.sleep(1.5)


@pytest.mark.parametrize("culprits", [(0,), (1,), (0, 1)])
def test_fit_raises_the_error_of_the_forked_worker_at_fault(culprits):
    def job():
        module = Failing(mlp)
        module.culprits = culprits
        with pytest.raises(torch.multiprocessing.ProcessRaisedException) as caught:
            default_gossip(module, devices=2, strategy={"start_method": "fork"})
        return str(caught.value).strip().splitlines()[-1]

    assert run_alone(job) == "ValueError: the real cause"
