"""A process group that forms after a restart by torchrun too.

torchrun keeps its key-value store through restarts, with the dead workers' addresses in it. A new worker that reads
one before its peer has replaced it fails or hangs. So each attempt works under a prefix of its own. The restart count
cannot be that prefix, because it differs from host to host.
"""

import atexit
import time
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist

_POLL_SECONDS = 0.05


def join_group(gpu: torch.device | None, timeout: timedelta, backend: str | None = None) -> None:
    """Make the default process group that torchrun's variables describe, unless there is one."""
    if dist.is_initialized():
        return
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    if gpu is not None:
        torch.cuda.set_device(gpu)
    own = store_of_this_attempt(store, rank, size, timeout)
    backend = backend or ("gloo" if gpu is None else "nccl")
    dist.init_process_group(backend, store=own, rank=rank, world_size=size, timeout=timeout, device_id=gpu)
    atexit.register(_leave_group)


def store_of_this_attempt(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """A part of `store` that no earlier attempt has written to. Every rank must call it."""
    fresh = uuid.uuid4().hex
    if rank > 0:
        store.set(f"litflock/question/{rank}", fresh)
        prefix = store.get(f"litflock/answer/{fresh}").decode()
        store.set(f"{prefix}/joined/{rank}", "")
        return dist.PrefixStore(prefix, store)
    # A question may be a dead worker's, so rank 0 answers until each rank shows that it has heard.
    deadline, missing = time.monotonic() + timeout.total_seconds(), list(range(1, size))
    while missing := [peer for peer in missing if not store.check([f"{fresh}/joined/{peer}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Rank {missing[0]} did not join within {timeout.total_seconds():g} seconds.")
        for question in (f"litflock/question/{peer}" for peer in missing):
            if store.check([question]):
                store.set(f"litflock/answer/{store.get(question).decode()}", fresh)
        time.sleep(_POLL_SECONDS)
    return dist.PrefixStore(fresh, store)


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
