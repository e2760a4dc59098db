from datetime import timedelta

import networkx as nx
import numpy as np
import pytest
import torch
import torch.distributed as dist
from plain_gossip import Classifier, PlainGossip, assert_close, gossip, node_states
from ranks import run_ranks

from litflock.common.events import StrategyEvents
from litflock.strategies.gossip.graphs import build_topology
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.group.end import GroupEnd
from litflock.strategies.gossip.net.links import GraphLinks
from litflock.strategies.gossip.net.placement import place_nodes

CPU = torch.device("cpu")
GRAPHS = ["ring", "directed-ring", "star", "full", "one-peer-exponential", "ring:drop_links=0.5,seed=1"]


def check_against_dense_matrices(processes):
    if processes > 1:
        dist.init_process_group("gloo")
    random = np.random.default_rng(0)
    for graph in GRAPHS:
        nodes = int(random.integers(4, 12))
        topology, ranks = build_topology(graph, nodes), random.permutation(np.arange(nodes) % processes)
        channel = GroupEnd(dist.get_rank(), ranks, CPU) if processes > 1 else Channel(0, ranks, CPU)
        channel.open(timedelta(minutes=5))
        links, values, held = (
            GraphLinks(topology, channel, StrategyEvents()),
            torch.tensor(random.random((nodes, 3))),
            channel.held,
        )
        for links.round in range(3):
            matrix, before = torch.tensor(topology.matrix(links.round).toarray()), links.bytes_sent.copy()
            assert_close(links.mix(values[held]), (matrix @ values)[held])
            degrees = (matrix.fill_diagonal_(0) > 0).sum(0)[held]
            assert (links.bytes_sent - before).tolist() == (degrees * 24).tolist()
            if topology.is_symmetric:
                messages = torch.stack([links.nodes[links.owner], links.peer], dim=1)
                assert torch.equal(links.swap(messages), messages.flip(1))
        assert_close(links.average(values[held]), values.mean(0))
        channel.close()
    return True


def test_mixing_and_swapping_under_any_placement():
    assert check_against_dense_matrices(1)
    assert all(run_ranks(check_against_dense_matrices, 3, 3))


def messages_of_one_step():
    sent, isend = [], dist.isend

    def recording(tensor, rank, *more):
        if tensor.ndim == 2:
            sent.append((rank, len(tensor)))
        return isend(tensor, rank, *more)

    dist.isend = recording
    gossip(Classifier(), devices=2, max_steps=1)
    return sent


def test_a_pair_of_processes_exchanges_one_message_with_only_the_border_nodes():
    assert run_ranks(messages_of_one_step, 2) == [[(1, 2)], [(0, 2)]]


@pytest.mark.parametrize("seed", range(3))
def test_neighbours_share_a_process_whatever_their_numbers(seed):
    ring = nx.cycle_graph(np.random.default_rng(seed).permutation(18).tolist())
    topology = build_topology(list(ring.edges), 18)
    ranks = place_nodes(topology, 4)
    receivers, senders = topology.matrix(0).nonzero()
    assert np.count_nonzero(ranks[receivers] != ranks[senders]) == 2 * 4
    assert sorted(np.bincount(ranks)) == [4, 4, 5, 5]


def train_with_short_messages(devices):
    trainer = gossip(Classifier(), devices=devices, strategy={"message_dtype": "float16"})
    return node_states(trainer), trainer.strategy.bytes_sent[0]


def test_16_bit_messages_keep_the_mean_and_do_not_depend_on_the_processes():
    states, sent = train_with_short_messages(1)
    assert sent == 6 * 2 * 2 * sum(p.numel() for p in Classifier().parameters())
    assert_close(states, PlainGossip(Classifier()).run().states, 0.01)
    assert_close(run_ranks(train_with_short_messages, 2, 2)[0][0], states)
    channel, values = Channel(0, np.zeros(6, dtype=int), torch.device("cpu")), torch.randn(6, 50, dtype=torch.float64)
    mixed = GraphLinks(build_topology("ring", 6), channel, StrategyEvents(), torch.bfloat16).mix(values)
    assert_close(mixed.mean(0), values.mean(0), 1e-14)


def posts_and_waits_of_auto():
    calls, post = [], Channel.post

    def watched(self, *messages):
        calls.append("post")
        wait = post(self, *messages)
        return lambda: (calls.append("wait"), wait())

    Channel.post = watched
    for rule in ("relay", "dsgd", "push-sum"):
        gossip(Classifier(), devices=2, max_steps=2, strategy={"algorithm": f"auto:rule={rule}"})
    return calls


def test_auto_posts_both_of_a_step_s_messages_before_it_waits_for_one():
    assert run_ranks(posts_and_waits_of_auto, 2) == [["post", "post", "wait", "wait"] * 6] * 2
