"""Messages along the graph's edges or to a server: in memory within a process, and one per pair of processes."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from litflock.common.events import StrategyEvents
from litflock.strategies.gossip.algorithms.uploads import Uploads
from litflock.strategies.gossip.graphs.topology import Topology
from litflock.strategies.gossip.transport.peers import Peers
from litflock.strategies.gossip.transport.routes import Route
from litflock.strategies.gossip.transport.server_sums import add_up_coded, add_up_in_slices, weighted_sum
from litflock.strategies.gossip.transport.traffic import Traffic


class GraphLinks:
    """The `Links` that update rules talk through. Set `round` before each exchange."""

    def __init__(
        self,
        topology: Topology,
        peers: Peers,
        events: StrategyEvents,
        message_dtype: torch.dtype | None = None,
        participants: int | None = None,
    ) -> None:
        """`participants` is how many nodes of the whole job train in a round, where that is not all of them."""
        self._topology, self._peers, self._events, self._message_dtype = topology, peers, events, message_dtype
        self._clients = participants or topology.nodes
        #: By the round within the period: the route, and the most links that leave or reach one node.
        self._routes: dict[int, tuple[Route, int]] = {}
        #: What `send_along` was given, until it runs, and whether it is running.
        self._along: Callable[[], None] | None = None
        self._shares_hop = False
        self.round = 0
        self.traffic = Traffic()
        self.seat(peers.held, np.zeros(len(peers.held), dtype=np.int64))

    def seat(self, nodes: Sequence[int], bytes_sent: NDArray[np.int64]) -> None:
        """Say which node each row is, and where to count its bytes. Only a server's clients may change seats."""
        self._numbers = np.array(nodes, dtype=np.int64)
        self.nodes = torch.tensor(self._numbers, device=self._peers.device)
        #: Per row: what would leave its node if each node were a machine.
        self.bytes_sent = bytes_sent

    @property
    def owner(self) -> Tensor:
        return self._route().owner

    @property
    def peer(self) -> Tensor:
        return self._route().peer

    def mix(self, values: Tensor) -> Tensor:
        return self._start_mix(values, in_background=False)()

    def start_mix(self, values: Tensor) -> Callable[[], Tensor]:
        return self._start_mix(values, in_background=True)

    def mix_encoded(self, payload: Tensor, decode: Callable[[Tensor], Tensor]) -> Tensor:
        return self._start(payload, decode, in_background=False)()

    def swap(self, messages: Tensor) -> Tensor:
        with self._events.communicating():
            route, sent = self._route(), self._narrow(messages)
            links, replies = route.pairing
            self._count_exchange(sent, in_background=False)
            rows, wait = self._post(sent, links, {rank: len(rows) for rank, rows in links.items()})
        self._run_along()
        with self._events.communicating():
            wait()
            return rows.index_select(0, replies).to(messages.dtype)

    def send_along(self, exchange: Callable[[], None]) -> None:
        self._along = exchange

    def average(self, values: Tensor) -> Tensor:
        nodes = self._topology.nodes
        with self._events.communicating():
            self.bytes_sent += 2 * (nodes - 1) * _row_bytes(values) // nodes
            self.traffic.add_all_reduce(nodes, _row_bytes(values))
            # A sum in 16 bits would drift.
            total = values.sum(0, dtype=torch.promote_types(values.dtype, torch.float32))
            return self._peers.add_up(total).div_(nodes).to(values.dtype)

    def upload(
        self, messages: Tensor, weights: NDArray[np.float64], decode: Callable[[Tensor], Tensor] | None = None
    ) -> Uploads:
        with self._events.communicating():
            sent = messages if decode else self._narrow(messages)
            decode = decode or (lambda rows: rows.to(messages.dtype))
            self.bytes_sent += _row_bytes(sent)
            self.traffic.add_hop(_row_bytes(sent))
            self.traffic.server_bytes_received += self._clients * _row_bytes(sent)
            own = decode(sent)
            sums = weighted_sum(own, weights[self._numbers])
            if self._peers.size > 1:
                with self._events.idle("exchange"):
                    sums = self._add_up_uploads(sums, sent, weights, decode)
            return Uploads(sums[:-1], sums[-1], own)

    def download(self, values: Tensor) -> None:
        self.traffic.add_hop(values.nbytes)
        self.traffic.server_bytes_sent += self._clients * values.nbytes

    def _add_up_uploads(
        self, sums: Tensor, sent: Tensor, weights: NDArray[np.float64], decode: Callable[[Tensor], Tensor]
    ) -> Tensor:
        if self._is_less_than_sums(sent, sums):
            return add_up_coded(self._peers, sent, sums, weights, decode)
        return add_up_in_slices(self._peers, sums)

    def _is_less_than_sums(self, messages: Tensor, sums: Tensor) -> bool:
        """Whether sending the messages themselves to every process takes fewer bytes. Sampled clients never do so."""
        ranks = self._peers.ranks
        most = int(np.bincount(ranks).max()) * _row_bytes(messages)
        return self._clients == len(ranks) and most * self._peers.size <= 2 * sums.nbytes

    def _start_mix(self, values: Tensor, in_background: bool) -> Callable[[], Tensor]:
        message = self._narrow(values)
        if message is values:
            return self._start(values, lambda rows: rows, in_background)
        finish = self._start(message, lambda rows: rows.to(values.dtype), in_background)
        # Each node keeps its own rounding error, so that mixing still preserves the mean.
        return lambda: finish().add_(values - message)

    def _start(self, message: Tensor, decode: Callable[[Tensor], Tensor], in_background: bool) -> Callable[[], Tensor]:
        with self._events.communicating():
            route = self._route()
            self._count_exchange(message, in_background)
            rows, wait = self._post(message, route.send_rows, route.receive_counts)
        self._run_along()

        def finish() -> Tensor:
            with self._events.communicating():
                wait()
                return route.weigh(decode(rows))

        return finish

    def _run_along(self) -> None:
        exchange, self._along = self._along, None
        if exchange is not None:
            self._shares_hop = True
            try:
                exchange()
            finally:
                self._shares_hop = False

    def _post(
        self, own: Tensor, send_rows: dict[int, Tensor], receive_counts: dict[int, int]
    ) -> tuple[Tensor, Callable[[], None]]:
        """Send rows of `own`. Returns own and received rows as one tensor, and the call after which it is whole."""
        if not send_rows and not receive_counts:
            return own, lambda: None
        rows = own.new_empty(len(own) + sum(receive_counts.values()), *own.shape[1:])
        mine, *inboxes = rows.split([len(own), *receive_counts.values()])
        mine.copy_(own)
        sends = {
            rank: mine if len(some) == len(own) else mine.index_select(0, some) for rank, some in send_rows.items()
        }
        delivered = self._peers.post(sends, dict(zip(receive_counts, inboxes, strict=True)))

        def wait() -> None:
            with self._events.idle("exchange"):
                delivered()

        return rows, wait

    def _narrow(self, values: Tensor) -> Tensor:
        return values.to(self._message_dtype) if self._message_dtype and values.is_floating_point() else values

    def _count_exchange(self, message: Tensor, in_background: bool) -> None:
        route, most_links = self._this_round()
        self.bytes_sent += route.out_degree * _row_bytes(message)
        if self._shares_hop:
            self.traffic.link_bytes += most_links * _row_bytes(message)
        else:
            self.traffic.add_hop(most_links * _row_bytes(message), in_background=in_background)

    def _route(self) -> Route:
        return self._this_round()[0]

    def _this_round(self) -> tuple[Route, int]:
        period = self._topology.period
        index = self.round % period if period else self.round
        if index not in self._routes:
            if not period:
                self._routes.clear()
            matrix = self._topology.matrix(index)
            self._routes[index] = Route(matrix, self._peers), _most_links(matrix)
        return self._routes[index]


def _most_links(matrix: csr_array) -> int:
    receivers, senders = matrix.nonzero()
    return max(int(np.bincount(ends[receivers != senders], minlength=1).max()) for ends in (receivers, senders))


def _row_bytes(rows: Tensor) -> int:
    return rows.shape[1:].numel() * rows.element_size()
