from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from ranks import run_ranks

from litflock.common.events import StrategyEvents
from litflock.strategies.gossip.algorithms.compression import CODECS
from litflock.strategies.gossip.graphs import build_topology
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.group.end import GroupEnd
from litflock.strategies.gossip.net.links import GraphLinks
from litflock.strategies.gossip.net.traffic import Traffic

NODES, SIZE = 7, 1001


def check_uploads(processes):
    """Returns the bytes that this process handed to the transport for each code, with all clients taking part."""
    if processes > 1:
        dist.init_process_group("gloo")
    random, posted, result = np.random.default_rng(0), [], {}
    ranks, device = np.arange(NODES) % processes, torch.device("cpu")
    channel = GroupEnd(dist.get_rank(), ranks, device) if processes > 1 else Channel(0, ranks, device)
    channel.open(timedelta(minutes=5))
    post = channel.post
    channel.post = lambda sends, receives: (
        posted.extend(each.nbytes for each in sends.values()),
        post(sends, receives),
    )[1]
    values, weights = torch.tensor(random.normal(size=(NODES, SIZE))), random.uniform(1, 9, NODES)
    # Some samples leave a process with no row.
    for clients in ([3], [0, 3, 6], [1, 2, 5, 6], range(NODES)):
        for name, codec in {"none": None, **{name: kind() for name, kind in CODECS.items()}}.items():
            links = GraphLinks(build_topology("ring", NODES), channel, StrategyEvents(), participants=len(clients))
            rows = [node for node in channel.held if node in clients]
            links.seat(rows, counted := np.zeros(len(rows), dtype=np.int64))
            encode, decode = (
                (codec.encode, lambda b, c=codec: c.decode(b, like=values)) if codec else (torch.clone,) * 2
            )
            posted.clear()
            uploads = links.upload(encode(values[rows]), weights, codec and decode)
            links.download(uploads.mean)
            read, size = decode(encode(values)), encode(values)[0].nbytes
            np.testing.assert_allclose(uploads.mean, np.average(read[clients], 0, weights[clients]), atol=1e-12)
            assert torch.equal(uploads.own, read[rows]) and counted.tolist() == [size] * len(rows)
            server = {"server_bytes_sent": len(clients) * SIZE * 8, "server_bytes_received": len(clients) * size}
            assert links.traffic == Traffic(hops=2, link_bytes=size + SIZE * 8, **server)
            result[name] = sum(posted), size
    channel.close()
    return result


def test_the_server_s_mean_for_any_sample_code_and_placement():
    assert all(posted == 0 for posted, _ in check_uploads(1).values())
    first = run_ranks(check_uploads, 3, 3)[0]
    # Whole models cross as sums in slices, and coded ones as they are: three nodes' to two other processes.
    assert first.pop("none")[0] == 4 * (SIZE + 1) // 3 * 8
    assert all(posted == 3 * 2 * size for posted, size in first.values())
