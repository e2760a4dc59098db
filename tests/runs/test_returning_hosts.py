"""Hosts that wake from a freeze, start again or come too late never cost a run its files."""

import atexit
import contextlib
import json
import logging
import multiprocessing.util
import os
import signal
import sys
from pathlib import Path

import commands
import lightning as L
import psutil
import pytest
import torch
from commands import Command
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from plain_gossip import Classifier, images, val_loader
from ranks import free_port
from torch.utils.data import DataLoader
from train_jobs import GOSSIP

from litflock.common.atomic import atomic_path, only_writer, write_text
from litflock.runs.history import History
from litflock.strategies import GossipStrategy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks and freezes its hosts")
TIMEOUT = 2


class Job(contextlib.ExitStack):
    """Two hosts that run `litflock train` for 6 steps, or a plain script in its place."""

    def __init__(self, *, own_store, script=False):
        super().__init__()
        self.port, self.script = free_port(), script
        self.address = f"127.0.0.1:{self.port}" if own_store else None
        self.line = f"train {GOSSIP} --epochs 2 --on_failure continue --timeout {TIMEOUT} --out run"
        self.line += " --trainer.log_every_n_steps 1" + (f" --store {self.address}" if own_store else "")
        self.store = self.enter_context(Command(f"store --port {self.port}")) if own_store else None

    def start(self, rank, mishap=None, flags=""):
        def prepare():
            # A forked process would skip what Python does at exit.
            atexit._clear()
            multiprocessing.util.Finalize(None, atexit._run_exitfuncs, exitpriority=0)
            logging.getLogger().handlers.clear()  # pytest's would swallow the warnings.
            os.dup2(sys.stderr.fileno(), 2)
            if self.script:
                commands.main = lambda _: self._plain_script()
            if mishap:
                mishap()

        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self.port), "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"WORLD_SIZE": "2", "NODE_RANK": str(rank)}
        return self.enter_context(Command(f"{self.line} {flags}", prepare, env))

    def _plain_script(self):
        strategy = GossipStrategy(4, on_failure="continue", timeout=TIMEOUT, store=self.address)
        saver = ModelCheckpoint("run", "last", enable_version_counter=False)
        options = {"accelerator": "cpu", "devices": 1, "num_nodes": 2, "max_epochs": 2, "log_every_n_steps": 1}
        options |= {"logger": CSVLogger("run", version=0), "default_root_dir": "run", "enable_progress_bar": False}
        trainer = L.Trainer(strategy=strategy, callbacks=[saver], **options)
        trainer.fit(Classifier(), DataLoader(images(24, 0), 2), val_loader())


def at(owner, name, number, call=1, when=lambda *_: True):
    """A mishap: the process sends itself a signal before that call of `owner.name`."""

    def prepare():
        usual, calls = getattr(owner, name), []

        def struck(*args, **kwargs):
            if when(*args):
                calls.append(None)
                if len(calls) == call:
                    os.kill(os.getpid(), number)
            return usual(*args, **kwargs)

        setattr(owner, name, struck)

    return prepare


def before_rename(file, call=1):
    return at(Path, "replace", signal.SIGSTOP, call, lambda _, target: Path(target).name == file)


def in_step(number, call):
    return at(GossipStrategy, "training_step", number, call)


def files():
    return {file: file.read_bytes() for file in Path("run").rglob("[!.]*") if file.is_file()}


def saved_step():
    return torch.load("run/last.ckpt", weights_only=True)["global_step"]


FREEZES = {
    "a step": (False, in_step(signal.SIGSTOP, 3)),
    "validation": (False, at(History, "on_validation_end", signal.SIGSTOP)),
    "the first save": (False, before_rename("last.ckpt")),
    "the results": (False, before_rename("results.json")),
    "a script's step": (True, in_step(signal.SIGSTOP, 3)),
    "a script's last save": (True, before_rename("last.ckpt", 2)),
}


@pytest.mark.slow
@pytest.mark.parametrize("where", FREEZES)
def test_a_woken_host_changes_no_file(where):
    script, freeze = FREEZES[where]
    with Job(own_store=True, script=script) as job:
        first, second = job.start(0, freeze), job.start(1)
        assert second.status() == 0, second.output
        assert psutil.Process(first.process.pid).status() == psutil.STATUS_STOPPED
        finished = files()
        assert saved_step() == 6 and (script or json.loads(finished[Path("run/results.json")])["steps"] == 6)
        os.kill(first.process.pid, signal.SIGCONT)
        assert first.status() == 1 and "the others lost touch with it" in first.output, first.output
        assert files() == finished
        if "step" in where:
            late = job.start(0)
            assert late.status() == 0 and "finished" in late.output, late.output
            assert files() == finished


def test_a_writer_that_froze_after_its_last_question_has_nothing_to_put_in_place(monkeypatch):
    def replaced_meanwhile(scratch, target):
        monkeypatch.undo()
        with only_writer(lambda: None):
            write_text(target, "new")
        return scratch.replace(target)

    file = Path("file").absolute()
    monkeypatch.setattr(Path, "replace", replaced_meanwhile)
    with pytest.raises(FileNotFoundError), only_writer(lambda: None), atomic_path(file) as scratch:
        scratch.write_text("old")
    assert file.read_text() == "new"


def test_the_same_line_resumes_after_all_have_died_and_a_host_may_die_in_its_set_up():
    with Job(own_store=False) as job:
        hosts = [job.start(rank, in_step(signal.SIGKILL, 5)) for rank in range(2)]
        assert all(host.status() for host in hosts) and saved_step() == 3
        before = files()
        refused = [job.start(rank, flags=flags) for rank, flags in enumerate(["--lr 0.5", "--epochs 3"])]
        assert [host.status() for host in refused] == [2, 2] and files() == before

        first, _ = job.start(0), job.start(1, at(GossipStrategy, "setup", signal.SIGKILL))
        assert first.status() == 0, first.output
        results = json.loads(Path("run/results.json").read_text())
        assert (results["resumed_at_step"], results["steps"]) == (3, 6)
        # The step of the switch to the smaller graph depends on when the loss is noticed.
        assert [(each["nodes"], each["to_step"]) for each in results["absences"]] == [([2, 3], None)]
        late = job.start(1)
        assert late.status() == 0 and "finished already" in late.output


def test_a_script_learns_of_the_end_from_its_folder_once_and_can_then_start_a_new_job():
    with Job(own_store=False, script=True) as job:
        first, _ = job.start(0), job.start(1, at(GossipStrategy, "setup", signal.SIGKILL))
        assert first.status() == 0, first.output
        late = job.start(1)
        assert late.status() == 0 and "finished while it was away" in late.output, late.output
        assert not list(Path("run").glob(".*"))


@pytest.mark.slow
def test_a_store_that_has_served_one_job_serves_the_next_with_the_host_that_missed_the_end():
    with Job(own_store=True, script=True) as job:
        first, _ = job.start(0), job.start(1, in_step(signal.SIGKILL, 2))
        assert first.status() == 0, first.output
        hosts = [job.start(rank) for rank in range(2)]
        assert [host.status() for host in hosts] == [0, 0]
        assert not any("goes on with" in host.output or "was away" in host.output for host in hosts)


def test_hosts_that_have_met_outlive_their_store():
    with Job(own_store=True) as job:
        hosts = [job.start(rank, flags="--quiet") for rank in range(2)]
        hosts[0].reaches(Path("run/config.yaml").exists)
        job.store.process.kill()
        assert [host.status() for host in hosts] == [0, 0] and saved_step() == 6
