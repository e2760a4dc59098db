"""Messages along the graph's edges: in memory within a process, and one message per pair of processes."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import embedding_bag

from litflock.common.events import StrategyEvents
from litflock.strategies.gossip.graphs.topology import Topology
from litflock.strategies.gossip.peers import Peers

# Above this share of non-zero weights, a dense product is the faster one.
_DENSE_SHARE = 0.4


class Route:
    """One mixing matrix as one process sees it. The rows that it mixes are its own, then those received."""

    def __init__(self, matrix: csr_array, peers: Peers) -> None:
        self._peers = peers
        ranks, held = peers.ranks, np.array(peers.held)
        incoming = csr_array(matrix[held]).sorted_indices()
        outgoing = csr_array(matrix.T.tocsr()[held]).sorted_indices()
        owner = np.repeat(np.arange(len(held)), np.diff(outgoing.indptr))
        leaves = outgoing.indices != held[owner]
        self._held, self._owner, self._peer = held, owner[leaves], outgoing.indices[leaves]
        self.owner, self.peer = self._tensor(self._owner), self._tensor(self._peer)
        self.out_degree = np.bincount(self._owner, minlength=len(held))

        #: The rows that each other rank needs, and how many come from each.
        self.send_rows = {rank: self._tensor(np.unique(self._owner[links])) for rank, links in self._by_rank().items()}
        remote = np.setdiff1d(incoming.indices, held)
        remote = remote[np.argsort(ranks[remote], kind="stable")]
        senders, counts = np.unique(ranks[remote], return_counts=True)
        self.receive_counts = dict(zip(senders.tolist(), counts.tolist(), strict=True))
        self.rows = len(held) + len(remote)

        row_of = np.zeros(len(ranks), dtype=np.int64)
        row_of[np.concatenate([held, remote])] = np.arange(self.rows)
        self._weights = csr_array((incoming.data, row_of[incoming.indices], incoming.indptr), (len(held), self.rows))
        self._columns, self._starts = self._tensor(self._weights.indices), self._tensor(incoming.indptr[:-1])
        self._dense = incoming.nnz > _DENSE_SHARE * len(held) * self.rows
        self._cast: dict[torch.dtype, Tensor] = {}

    def weigh(self, rows: Tensor) -> Tensor:
        """The weighted sums of `rows`, for the nodes held."""
        if rows.dtype not in self._cast:
            weights = self._weights.toarray() if self._dense else self._weights.data
            self._cast[rows.dtype] = torch.tensor(weights, dtype=rows.dtype, device=rows.device)
        table, cast = rows.reshape(self.rows, -1), self._cast[rows.dtype]
        if self._dense:
            mixed = cast @ table
        else:
            mixed = embedding_bag(self._columns, table, self._starts, mode="sum", per_sample_weights=cast)
        return mixed.view(-1, *rows.shape[1:])

    @cached_property
    def pairing(self) -> tuple[dict[int, Tensor], Tensor]:
        """For `swap`: the links to each other rank, and where each link's reply lies among own and received rows."""
        nodes, own, count = len(self._peers.ranks), self._held[self._owner], len(self._owner)
        replies = np.searchsorted(own * nodes + self._peer, self._peer.astype(np.int64) * nodes + own)
        by_rank = self._by_rank()
        for links in by_rank.values():
            # The other side sends in its own order: by its node, then by ours.
            replies[links[np.lexsort((own[links], self._peer[links]))]] = np.arange(count, count + len(links))
            count += len(links)
        return {rank: self._tensor(links) for rank, links in by_rank.items()}, self._tensor(replies)

    def _by_rank(self) -> dict[int, np.ndarray]:
        ranks = self._peers.ranks[self._peer]
        return {rank: np.flatnonzero(ranks == rank) for rank in np.unique(ranks).tolist() if rank != self._peers.rank}

    def _tensor(self, indices: np.ndarray) -> Tensor:
        return torch.tensor(indices, dtype=torch.int64, device=self._peers.device)


class GraphLinks:
    """The `Links` that update rules talk through. Set `round` before each exchange."""

    def __init__(
        self, topology: Topology, peers: Peers, events: StrategyEvents, message_dtype: torch.dtype | None = None
    ) -> None:
        self._topology, self._peers, self._events, self._message_dtype = topology, peers, events, message_dtype
        self._routes: dict[int, Route] = {}
        self.round = 0
        self.nodes = torch.tensor(peers.held, device=peers.device)
        #: Per node held: what would cross the graph's edges if each node were a machine.
        self.bytes_sent = np.zeros(len(peers.held), dtype=np.int64)

    @property
    def owner(self) -> Tensor:
        return self._route().owner

    @property
    def peer(self) -> Tensor:
        return self._route().peer

    def mix(self, values: Tensor) -> Tensor:
        return self.start_mix(values)()

    def start_mix(self, values: Tensor) -> Callable[[], Tensor]:
        message = self._narrow(values)
        if message is values:
            return self._start(values, lambda rows: rows)
        finish = self._start(message, lambda rows: rows.to(values.dtype))
        # Each node keeps its own rounding error, so that mixing still preserves the mean.
        return lambda: finish().add_(values - message)

    def mix_encoded(self, payload: Tensor, decode: Callable[[Tensor], Tensor]) -> Tensor:
        return self._start(payload, decode)()

    def swap(self, messages: Tensor) -> Tensor:
        with self._events.communicating():
            route, sent = self._route(), self._narrow(messages)
            links, replies = route.pairing
            self.bytes_sent += route.out_degree * _row_bytes(sent)
            rows, wait = self._post(sent, links, {rank: len(rows) for rank, rows in links.items()})
            wait()
            return rows.index_select(0, replies).to(messages.dtype)

    def average(self, values: Tensor) -> Tensor:
        nodes = self._topology.nodes
        with self._events.communicating():
            self.bytes_sent += 2 * (nodes - 1) * _row_bytes(values) // nodes
            return self._peers.add_up(values.sum(0)).div_(nodes)

    def _start(self, message: Tensor, decode: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
        with self._events.communicating():
            route = self._route()
            self.bytes_sent += route.out_degree * _row_bytes(message)
            rows, wait = self._post(message, route.send_rows, route.receive_counts)

        def finish() -> Tensor:
            with self._events.communicating():
                wait()
                return route.weigh(decode(rows))

        return finish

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

    def _route(self) -> Route:
        period = self._topology.period
        index = self.round % period if period else self.round
        if index not in self._routes:
            if not period:
                self._routes.clear()
            self._routes[index] = Route(self._topology.matrix(index), self._peers)
        return self._routes[index]


def _row_bytes(rows: Tensor) -> int:
    return rows.shape[1:].numel() * rows.element_size()
