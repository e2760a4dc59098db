import numpy as np
import pytest
import torch

from litflock.common.errors import UsageError
from litflock.common.events import StrategyEvents
from litflock.strategies.gossip.graphs import build_topology
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.links import GraphLinks
from litflock.strategies.gossip.transport.link_model import LinkModel, first_to_reach

#: A node's row is a megabit.
ROWS = torch.zeros(5, 125_000 // 4)
SLOW = LinkModel(bandwidth_mbps=10, delay_ms=30)


def links_on(graph):
    peers = Channel(0, np.zeros(len(ROWS), dtype=np.int64), torch.device("cpu"))
    return GraphLinks(build_topology(graph, len(ROWS)), peers, StrategyEvents())


@pytest.mark.parametrize(("graph", "most_links"), [("ring", 2), ("directed-ring", 1), ("star", 4)])
def test_an_exchange_takes_a_round_trip_and_the_busiest_node_s_bytes(graph, most_links):
    links = links_on(graph)
    links.mix(ROWS)
    assert SLOW.seconds(links.traffic, 1) == pytest.approx(1 + 0.06 + most_links * 0.1)


def test_an_exchange_in_the_background_hides_behind_computing():
    links = links_on("ring")
    links.start_mix(ROWS)()
    assert [SLOW.seconds(links.traffic, compute) for compute in (1, 0.1)] == pytest.approx([1, 0.26])


@pytest.mark.parametrize("exchange", ["mix", "swap"])
def test_a_message_that_is_sent_along_adds_its_bytes_and_no_round_trip(exchange):
    links = links_on("ring")
    rows = ROWS if exchange == "mix" else ROWS[links.owner]
    links.send_along(lambda: links.mix(ROWS))
    getattr(links, exchange)(rows)
    assert SLOW.seconds(links.traffic, 0) == pytest.approx(0.06 + 0.4)
    getattr(links, exchange)(rows)
    assert SLOW.seconds(links.traffic, 0) == pytest.approx(2 * 0.06 + 0.6)


def test_messages_that_are_under_way_together_take_one_round_trip():
    links = links_on("ring")
    for under_way in [links.send(ROWS), links.send_per_link(ROWS[links.owner])]:
        under_way.merge()
    assert SLOW.seconds(links.traffic, 0) == pytest.approx(0.06 + 0.4)


def test_an_all_reduce_goes_twice_round_the_ring():
    links = links_on("ring")
    links.average(ROWS)
    assert SLOW.seconds(links.traffic, 0) == pytest.approx(8 * (0.06 + 0.1 / 5))


@pytest.mark.parametrize(("server_mbps", "transfer"), [(float("inf"), 0.2), (50, 0.2), (10, 1)])
def test_a_server_s_clients_share_its_link(server_mbps, transfer):
    links = links_on("ring")
    links.download(links.upload(ROWS, np.ones(len(ROWS))).mean)
    model = LinkModel(bandwidth_mbps=10, delay_ms=30, server_bandwidth_mbps=server_mbps)
    assert model.seconds(links.traffic, 0) == pytest.approx(2 * 0.06 + transfer)


def test_a_target_that_is_never_reached_has_no_time():
    assert first_to_reach(0.9, [(1, 0.5), (2, None), (3, float("nan"))]) is None


@pytest.mark.parametrize("options", [{"bandwidth_mbps": 0}, {"delay_ms": -1}, {"server_bandwidth_mbps": "fast"}])
def test_impossible_links_are_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        LinkModel(**options)
