import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import lightning as L
import psutil
import pytest
import torch
from plain_gossip import Classifier, gossip, images
from ranks import start_ranks, stop_ranks
from torch.utils.data import DataLoader

from litflock.strategies.gossip.net.group import watchdog


class Fault(L.Callback):
    def __init__(self, kind, rank):
        self.kind, self.rank = kind, rank

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_rank != self.rank or trainer.global_step != 3:
            return
        if self.kind == "nan":
            batch[0].fill_(torch.nan)
        elif self.kind == "sleep":
            time.sleep(500)
        else:
            os.kill(os.getpid(), getattr(signal, self.kind))


def train_into(kind, rank):
    watchdog.GRACE_SECONDS = 3
    options = {"devices": 4, "max_epochs": 1000, "strategy": {"nodes": 4, "timeout": 8}}
    gossip(Classifier(), DataLoader(images(400, 0), 4), callbacks=[Fault(kind, rank)], **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "culprit", "verdict"),
    [
        ("SIGKILL", 2, "died or cannot be reached"),
        ("SIGKILL", 0, "died or cannot be reached"),
        ("SIGSTOP", 1, "died or cannot be reached"),
        ("sleep", 3, "stalled for over 8 s"),
        ("nan", 2, "NaN or infinity in the gradient of node 2"),
    ],
)
def test_every_process_ends_and_names_the_one_at_fault(kind, culprit, verdict):
    started = start_ranks(train_into, 4, kind, culprit)
    try:
        for rank, (_, pipe) in enumerate(started):
            if rank != culprit:
                assert pipe.poll(200)
                message = cloudpickle.loads(pipe.recv_bytes())[0].strip().splitlines()[-1]
                assert f"because rank {culprit} (on " in message and verdict in message
        if kind != "SIGSTOP":
            started[culprit][0].join(200)
            assert started[culprit][0].exitcode is not None
    finally:
        stop_ranks(started)


ENDLESS = """
import signal
from pathlib import Path
from plain_gossip import *
signal.signal(signal.SIGINT, signal.default_int_handler)
class Ready(L.Callback):
    def on_train_epoch_end(self, *_):
        Path("ready").touch()
gossip(Classifier(), devices=2, max_epochs=-1, callbacks=[Ready()])
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_ctrl_c_and_sigterm_leave_no_orphans(number, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(sys.modules["plain_gossip"].__file__).parent))
    Path("endless.py").write_text(ENDLESS)
    parent = psutil.Popen([sys.executable, "endless.py"], stderr=subprocess.DEVNULL)
    family = [parent]
    try:
        while not Path("ready").exists():
            assert parent.poll() is None
            time.sleep(0.2)
        family += parent.children(recursive=True)
        assert len(family) == 2
        parent.send_signal(number)
        deadline = time.monotonic() + 120
        while any(map(is_running, family)) and time.monotonic() < deadline:
            time.sleep(0.2)
        assert not any(map(is_running, family))
    finally:
        for process in filter(is_running, family):
            process.kill()


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
