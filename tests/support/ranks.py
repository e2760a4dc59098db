"""Real processes for tests, forked from a server that has already imported torch and Lightning."""

import multiprocessing
import os
import socket
import sys
import time
import traceback
from multiprocessing.connection import wait

import cloudpickle

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "cloudpickle", "pytest", "litflock.lit_models", "litflock.strategies"])
TORCHRUN = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_RUN_ID")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_ranks(function, world_size, *args, env=None):
    """Start `function(*args)` on each rank as torchrun would. Returns a (process, pipe) pair per rank."""
    # pytest's importlib mode gives test modules names that another process cannot import.
    cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
    job = cloudpickle.dumps((function, args))
    shared = {**os.environ, **(env or {}), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size), "GROUP_RANK": "0"}
    shared |= {"TORCHELASTIC_RUN_ID": "test", "GLOO_SOCKET_IFNAME": "lo"}
    started = []
    for rank in range(world_size):
        receiver, sender = CONTEXT.Pipe(duplex=False)
        own = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
        process = CONTEXT.Process(target=_rank_main, args=(job, own, sender))
        process.start()
        sender.close()
        started.append((process, receiver))
    return started


def run_ranks(function, world_size, *args, env=None, timeout=300):
    """Run `function(*args)` on each rank and return their results. Inside, use `Trainer(devices=world_size)`."""
    started = start_ranks(function, world_size, *args, env=env)
    waiting = {pipe: rank for rank, (_, pipe) in enumerate(started)}
    results, deadline = {}, time.monotonic() + timeout
    try:
        while waiting:
            ready = wait(list(waiting), max(0, deadline - time.monotonic()))
            assert ready, f"ranks {sorted(waiting.values())} hang"
            for pipe in ready:
                rank = waiting.pop(pipe)
                failure, results[rank] = cloudpickle.loads(pipe.recv_bytes())
                assert failure is None, f"rank {rank} failed:\n{failure}"
    finally:
        stop_ranks(started)
    return [results[rank] for rank in range(world_size)]


def run_alone(function, *args):
    """Run `function(*args)` in a process of its own that is no rank of a job."""

    def without_torchrun():
        for name in TORCHRUN:
            del os.environ[name]
        return function(*args)

    without_torchrun.__module__ = function.__module__
    return run_ranks(without_torchrun, 1, timeout=550)[0]


def stop_ranks(started):
    for process, pipe in started:
        process.kill()
        process.join()
        pipe.close()


def _rank_main(job, env, pipe):
    os.environ.update(env)
    try:
        function, args = cloudpickle.loads(job)
        outcome = None, function(*args)
    except BaseException:
        outcome = traceback.format_exc(), None
    pipe.send_bytes(cloudpickle.dumps(outcome))
