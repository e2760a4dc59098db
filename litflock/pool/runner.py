"""The process that runs one job on one device.

A worker forks it ahead of time. It joins its process group, waits for a job, runs it and exits. So it starts warm,
nothing of a job outlives it, and a job that crashes or hangs takes no worker along.
"""

import json
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_only

from litflock.common.errors import UsageError
from litflock.config.secrets import shown
from litflock.launching.signals import GRACE_SECONDS, TERMINATED
from litflock.launching.world import current_world
from litflock.runs.flags import run_config
from litflock.runs.training import run

FOREVER = timedelta(days=3650)
READY = "ready"
_KEPT_RESULTS = ("steps", "consensus_accuracy", "resumed_at_step", "energy_joules")


class Runner:
    """The worker's handle on the process.

    An outcome has `results` or an `error`. An error has the time `at`, and `killed` if it came from outside.
    """

    def __init__(self, store: dist.Store) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_main, args=(store, far_end, os.getpid()))
        self._process.start()
        far_end.close()
        self.ready = False
        self._outcome: dict[str, Any] | None = None
        self._sent: set[int] = set()

    def hand_over(self, order: dict[str, Any]) -> None:
        with suppress(ConnectionError):  # It has just died, which `has_ended` will tell.
            self._pipe.send(order)

    def has_ended(self, seconds: float) -> bool:
        """Wait up to `seconds` for news."""
        wait([self._pipe, self._process.sentinel], seconds)
        alive = self._process.is_alive()
        with suppress(EOFError, ConnectionError):
            while self._pipe.poll():
                message = self._pipe.recv()
                self.ready, self._outcome = True, None if message == READY else message
        return self._outcome is not None or not alive

    def finish(self) -> dict[str, Any]:
        """End the process and all that it started, and return its outcome."""
        if self._outcome is None:
            self._signal(signal.SIGTERM)
        self._process.join(GRACE_SECONDS)
        self._signal(signal.SIGKILL)
        self._process.join()
        self._pipe.close()
        code = self._process.exitcode or 0
        if self._outcome is not None:
            return self._outcome
        if code == 0 or -code in self._sent:
            return {"error": "stopped", "at": time.time(), "killed": True}
        # Its peers' errors are only its death as they saw it, so this comes before them all.
        how = f"by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with status {code}"
        return {"error": f"The process ended {how}.", "at": 0.0, "killed": -code in (signal.SIGKILL, signal.SIGTERM)}

    def _signal(self, number: int) -> None:
        assert self._process.pid is not None
        if self._process.is_alive():
            self._sent.add(number)
            os.kill(self._process.pid, number)
        if number == signal.SIGKILL:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)


class _MarkBeginning(Callback):
    def __init__(self, path: Path) -> None:
        self.path, self.at, self.is_marked = path, 0.0, False

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self.at = self.at or time.time()

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if trainer.is_global_zero and not self.is_marked:
            self.is_marked = True
            self.path.touch()


def _main(store: dist.Store, pipe: Connection, worker: int) -> None:
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_worker, args=(worker,), daemon=True).start()
    outcome: dict[str, Any]
    try:
        store = store.clone()  # The worker keeps using the connection that the fork copied.
        outcome = {"results": _run_job(_await_order(store, pipe), store)}
    except BaseException as error:
        failed_at = time.time()
        if isinstance(error, UsageError):
            message = shown(error)
            print(f"litflock: {message}", file=sys.stderr)
        else:
            message = shown(f"{type(error).__name__}: {error}")
            if not isinstance(error, SystemExit):
                print(shown(traceback.format_exc()), end="", file=sys.stderr)
        killed = isinstance(error, SystemExit) and error.code == TERMINATED
        outcome = {"error": message, "at": failed_at, "killed": killed}
    sys.stdout.flush()
    with suppress(ConnectionError):
        pipe.send(outcome)


def _await_order(store: dist.Store, pipe: Connection) -> dict[str, Any]:
    world = current_world()
    rank_zero_only.rank = world.rank  # type: ignore[attr-defined]
    _join_group(dist.PrefixStore("pool", store), world.size)
    if world.rank == 0:
        pipe.send(READY)
    text = json.dumps(pipe.recv()).encode() if world.rank == 0 else b""
    length = torch.tensor([len(text)])
    dist.broadcast(length, src=0)
    letters = torch.tensor(list(text.ljust(int(length))), dtype=torch.uint8)
    dist.broadcast(letters, src=0)
    return json.loads(bytes(letters.tolist()))


def _join_group(store: dist.Store, size: int) -> None:
    world, local_rank = current_world(), int(os.environ["LOCAL_RANK"])
    on_gpus = torch.cuda.is_available() and torch.cuda.device_count() >= world.local_size
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    dist.init_process_group(backend, store=store, rank=world.rank, world_size=size, timeout=FOREVER)
    if on_gpus:
        torch.cuda.set_device(local_rank)
        dist.all_reduce(torch.zeros(1, device="cuda"))  # CUDA and NCCL start on first use.


def _run_job(order: dict[str, Any], store: dist.Store) -> dict[str, Any]:
    world, size = current_world(), order["size"]
    if size < world.size or size == 1:
        dist.barrier()
        dist.destroy_process_group()
        if world.rank >= size:
            return {}
        local_size = min(size, world.local_size)
        os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(local_size))
        os.environ["GROUP_WORLD_SIZE"] = str(-(-size // local_size))
        if size > 1:
            _join_group(dist.PrefixStore("job", store), size)
        elif order["settings"].get("strategy") in ("ddp", "burst"):
            _join_group(dist.HashStore(), 1)
    _write_to(Path(order["log"]))
    try:
        os.chdir(order["directory"])
    except OSError as error:
        raise UsageError(f"Cannot enter {order['directory']}, where the job was submitted: {error.strerror}.") from None
    sys.path.append(order["directory"])
    config = run_config(order["settings"])
    if dist.group.WORLD is not None:
        dist.group.WORLD.set_timeout(timedelta(seconds=config.job.timeout))
    beginning = _MarkBeginning(Path(order["began"]))
    results = run(config, [beginning])
    harvest = {key: value for key, value in results.get("harvest", {}).items() if key != "ranks"}
    return {**{key: results.get(key) for key in _KEPT_RESULTS}, **harvest, "first_step_at": beginning.at or None}


def _write_to(log: Path) -> None:
    """On a host that does not see the pool's folder, the output stays with the worker's."""
    with suppress(OSError), log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
        sys.stdout = sys.stderr = open(1, "w", buffering=1, encoding="utf-8", closefd=False)  # noqa: SIM115


def _end_with_worker(worker: int) -> None:
    while os.getppid() == worker:
        time.sleep(0.1)
    # Gently first, so that the job can put back what it changed, such as a GPU's power limit.
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)
