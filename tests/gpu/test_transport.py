"""Gossip's messages on cards: exact sums, barriers that hold the host, objects off the card, and lost peers."""

import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import cloudpickle
import numpy as np
import pytest
import torch
import torch.distributed as dist
from cuda_devices import assert_same
from cuda_stand_in import cuda_stand_in
from ranks import run_ranks, start_ranks, stop_ranks

from litflock.common.events import StrategyEvents
from litflock.strategies.gossip.errors import PeerError
from litflock.strategies.gossip.graphs import build_topology
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.group import watchdog
from litflock.strategies.gossip.net.group.end import GroupEnd
from litflock.strategies.gossip.net.links import GraphLinks

MINUTE = timedelta(minutes=1)


def links_of(graph, channel):
    return GraphLinks(build_topology(graph, len(channel.ranks)), channel, StrategyEvents())


def alone(device, nodes=8):
    return Channel(0, np.zeros(nodes, dtype=int), torch.device(device))


def exactly_mixed(graph, values):
    return torch.tensor(build_topology(graph, len(values)).matrix(0).toarray()) @ values.cpu().double()


def joined(backend="nccl", nodes=4):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    dist.init_process_group(backend)
    return GroupEnd(rank, np.arange(nodes) * size // nodes, device)


@pytest.mark.parametrize("graph", ["full", "ring"])
@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
@pytest.mark.parametrize("setting", ["tf32", "autocast"])
def test_mixing_stays_exact(cuda, request, graph, device, setting):
    if setting == "tf32":
        request.getfixturevalue("tf32")
    values = 1 + 1e-4 * torch.rand(8, 256, device=device)
    with torch.autocast(values.device.type, enabled=setting == "autocast"):
        mixed = links_of(graph, alone(device)).mix(values)
    assert mixed.dtype == torch.float32
    assert_same(mixed.double(), exactly_mixed(graph, values), 5e-7)


@pytest.mark.parametrize("nodes", [3, 12])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_equal_16_bit_models_stay_as_they_are(cuda, nodes, dtype):
    values = torch.randn(256, device="cuda").to(dtype).repeat(nodes, 1)
    assert torch.equal(links_of("ring", alone("cuda:0", nodes)).mix(values), values)


def test_a_graph_that_changes_does_not_make_the_host_wait(cuda):
    links, values = links_of("ring:drop_links=0.5,seed=1", alone("cuda:0")), torch.ones(8, 3, device="cuda")
    with cuda.counting_syncs() as syncs:
        for links.round in range(3):
            links.mix(values)
    assert not syncs


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_messages_and_objects_between_two_cards(cards, backend):
    values = torch.rand(4, 5, dtype=torch.float64)

    def job():
        with cards.plugged_in(2):
            channel = joined(backend)
            channel.open(MINUTE)
            links, own = links_of("ring", channel), values[channel.held].cuda()
            with cards.counting_syncs() as syncs:
                mixed, mean = links.mix(own), links.average(own)
            assert backend == "gloo" or not syncs
            assert_same([mixed, mean], [exactly_mixed("ring", values)[channel.held], values.mean(0)])
            assert {tensor.device for tensor in channel.all_gather("user", own)} == {channel.device}
            channel.close()
            assert channel.add_up("user", torch.ones(1)).item() == 2
            assert_same(channel.broadcast("user", {"own": own}, 1), {"own": values[2:]})

    cards.require(2)
    run_ranks(job, 2)


def test_barriers_and_objects_never_touch_the_card_before_during_or_after_a_run(cards):
    def talk(channel, name):
        if channel.rank == 0:
            time.sleep(0.2)
            Path(name).touch()
        channel.barrier()
        assert Path(name).exists()
        assert len(channel.gather("user", torch.ones(2**18))) == (2 if channel.rank == 0 else 0)

    def job(folder):
        os.chdir(folder)
        with cards.plugged_in(2):
            channel = joined()
            for name, then in ("before", lambda: channel.open(MINUTE)), ("during", channel.close), ("after", lambda: 0):
                with cards.leaving_the_card_alone():
                    talk(channel, name)
                then()

    cards.require(2)
    run_ranks(job, 2, Path.cwd())


def test_running_out_of_memory_is_not_blamed_on_a_peer():
    def run_out(tensor, group):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def job():
        with cuda_stand_in(2):
            channel = joined()
            channel.open(MINUTE)
            with pytest.raises(torch.OutOfMemoryError), mock.patch.object(dist, "all_reduce", run_out):
                channel.add_up("user", torch.ones(1, device="cuda"))
            channel.close()

    run_ranks(job, 2)


def hanging_nccl():
    """As NCCL with a lost peer: calls return at once, and the card then waits until the group is aborted."""
    aborted = threading.Event()
    work = mock.Mock(is_completed=aborted.is_set)
    mock.patch.object(dist, "batch_isend_irecv", lambda batch: [work]).start()
    mock.patch.object(dist.ProcessGroup, "abort", lambda group: aborted.set()).start()
    mock.patch.object(torch.cuda, "synchronize", aborted.wait).start()


def lose_a_peer(cards, culprit, fault, notice):
    watchdog.ROLL_CALL_SECONDS, watchdog.PROBE_SECONDS = 2.5, 0.1
    with cards.plugged_in(2):
        channel = joined()
        channel.open(timedelta(seconds=3) if fault == "stalls" else 10 * MINUTE)
        links, values = links_of("ring", channel), torch.ones(2, 3, device="cuda")
        links.mix(values).cpu()
        channel.barrier()
        if channel.rank == culprit:
            time.sleep(500) if fault == "stalls" else os.kill(os.getpid(), signal.SIGKILL)
        if not cards.is_real:
            hanging_nccl()
        with pytest.raises(PeerError) as caught:
            links.mix(values)
            if notice == "at the end":
                channel.close()
            torch.cuda.synchronize()
            links.mix(values)
        channel.close()
        return str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("culprit", "fault", "notice", "verdict"),
    [
        (1, "dies", "in a read", "died or cannot be reached"),
        (0, "dies", "in a read", "died or cannot be reached"),
        (1, "dies", "at the end", "died or cannot be reached"),
        (1, "stalls", "in a read", "stalled for over 3 s"),
    ],
)
def test_a_card_that_waits_for_a_lost_peer_is_freed_and_the_peer_is_named(cards, culprit, fault, notice, verdict):
    cards.require(2)
    started = start_ranks(lose_a_peer, 2, cards, culprit, fault, notice)
    try:
        _, pipe = started[1 - culprit]
        assert pipe.poll(120)
        failure, message = cloudpickle.loads(pipe.recv_bytes())
    finally:
        stop_ranks(started)
    assert failure is None, failure
    assert f"because rank {culprit} (on " in message and verdict in message
