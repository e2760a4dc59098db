"""Messages along the graph's edges or to a server: in memory within a process, and one per pair of processes."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from litflock.common.events import StrategyEvents
from litflock.strategies.gossip.algorithms.links import Decode, Heard, Links, Party, Result, UnderWay, Uploads
from litflock.strategies.gossip.algorithms.precision import wide_dtype
from litflock.strategies.gossip.graphs.sum_trees import SumTrees, all_links
from litflock.strategies.gossip.graphs.topology import Topology
from litflock.strategies.gossip.net.channel import Channel, Exchange
from litflock.strategies.gossip.net.delays import Delays
from litflock.strategies.gossip.net.routes import Route
from litflock.strategies.gossip.net.server_sums import add_up_coded, add_up_in_slices, weighted_sum
from litflock.strategies.gossip.net.slices import Slices
from litflock.strategies.gossip.net.sums import AnnouncedSums, Sums
from litflock.strategies.gossip.net.traffic import Traffic
from litflock.strategies.gossip.net.tree_sums import TreeSums


class GraphLinks(Links):
    """The `Links` that update rules talk through. Set `round` before each exchange."""

    def __init__(
        self,
        topology: Topology,
        channel: Channel,
        events: StrategyEvents,
        message_dtype: torch.dtype | None = None,
        participants: int | None = None,
        delays: Delays | None = None,
        living: Sequence[int] | None = None,
        sums_along: csr_array | None = None,
    ) -> None:
        """Every process must build them at the same point.

        Args:
            participants: How many nodes of the whole job train in a round, where that is not all of them.
            living: The job's nodes that the graph's stand for, where that is not all of them.
            sums_along: The whole job's links, if sums over all nodes are to keep to them.
        """
        channel.begin_graph()
        self._ranks = channel.ranks if living is None else channel.ranks[list(living)]
        self._topology = topology
        self._channel = channel
        self._events = events
        self._message_dtype = message_dtype
        self._clients = participants or topology.nodes
        self.delays = delays or Delays()
        self._sum_trees = None if sums_along is None else SumTrees(all_links(topology))
        #: For a rule's sums over all processes. An end that may lose some finds its own routes.
        self.sums: Sums = channel
        if channel.size > 1:
            keeps_to_links = sums_along is not None and not channel.may_lose_processes
            self.sums = AnnouncedSums(TreeSums(channel, sums_along) if keeps_to_links else channel, events)
        #: By the round within the period: the route, and the most links that leave or reach one node.
        self._routes: dict[int, tuple[Route, int]] = {}
        #: How many messages have had each tag in the round `_tagged_round`.
        self._tags: Counter[str] = Counter()
        self._tagged_round = -1
        #: The exchanges that the nodes will wait for and have not merged yet.
        self._unmerged = 0
        self._before_merge: list[Callable[[], None]] = []
        self._has_sent_changes = False
        self._summed_bytes = 0
        self.round = 0
        self.traffic = Traffic()
        held = np.flatnonzero(self._ranks == channel.rank)
        self.seat(held.tolist(), np.zeros_like(held))

    def seat(self, nodes: Sequence[int], bytes_sent: NDArray[np.int64]) -> None:
        """Say which node each row is, and where to count its bytes. Only a server's clients may change seats."""
        self._numbers = np.array(nodes, dtype=np.int64)
        self.nodes = torch.tensor(self._numbers, device=self._channel.device)
        #: Per row: what would leave its node if each node were a machine.
        self.bytes_sent = bytes_sent

    @property
    def owner(self) -> Tensor:
        return self._route().owner

    @property
    def peer(self) -> Tensor:
        return self._route().peer

    def send(
        self, values: Tensor, decode: Decode | None = None, *, tag: str = "", in_background: bool = False
    ) -> UnderWay[Tensor]:
        with self._events.communicating():
            route = self._route()
            name = self._name(tag)
            message = values if decode else self._narrow(values)
            read = decode or (lambda rows: rows.to(values.dtype))
            heard = self.delays.latest(name, message, self.round, None)
            receive = self._post(name, heard, route.send_rows, route.receive_counts)
            own_weights = None if heard is message else self._topology.matrix(self.round).diagonal()

        def weigh() -> Tensor:
            mixed = route.weigh(read(receive()))
            if own_weights is not None:
                # A node always has its own latest value.
                news = read(message) - read(heard)
                mixed.add_(news * news.new_tensor(own_weights).view(-1, *[1] * (news.dim() - 1)))
            # Each node keeps its own rounding error, so that mixing still preserves the mean.
            return mixed if message is values else mixed.add_(values - message)

        return self._under_way(message, weigh, in_background)

    def send_per_link(self, messages: Tensor, *, tag: str = "") -> UnderWay[Tensor]:
        with self._events.communicating():
            name, sent = self._name(tag), self._narrow(messages)
            receive = self._post_per_link(name, self.delays.latest(name, sent, self.round, self.owner))
        return self._under_way(sent, lambda: receive().to(messages.dtype))

    def send_changes(self, payload: Tensor) -> UnderWay[list[Tensor]]:
        self._has_sent_changes = True
        with self._events.communicating():
            if self.delays.staleness and self._channel.size > 1:
                self.delays.note_changes_between_hosts()
            receives = [self._post_in_order(each) for each in self.delays.due(payload, self.round, self.owner)]
        return self._under_way(payload, lambda: [rows for receive in receives for rows in receive()])

    def send_along(self, exchange: Callable[[], None]) -> None:
        self._before_merge.append(exchange)

    def may_have_lost_changes(self) -> bool:
        return not self._has_sent_changes and self.delays.drop_earlier_changes()

    def average(self, values: Tensor) -> Tensor:
        nodes = self._topology.nodes
        with self._events.communicating():
            self.count_sum(_row_bytes(values))
            # A sum in 16 bits would drift.
            total = values.sum(0, dtype=wide_dtype(values))
            if not self._channel.may_lose_processes:
                return self.sums.add_up("exchange", total).div_(nodes).to(values.dtype)
            # A process may be lost on the way, so the count travels along.
            total = self.sums.add_up("exchange", torch.cat([total, total.new_full([1], len(values))]))
            return (total[:-1] / total[-1]).to(values.dtype)

    def add_up(self, row: Tensor) -> Tensor:
        with self._events.communicating():
            self.count_sum(row.nbytes)
            return self.sums.add_up("exchange", row)

    def count_sum(self, size: int) -> None:
        """Count a sum of this many bytes over all nodes, along the graph or else as a ring all-reduce would send it."""
        self._summed_bytes += size
        if (trees := self._sum_trees) is not None:
            self.bytes_sent += trees.copies_sent[self._numbers] * size
            self.traffic.hops += trees.hops
            self.traffic.link_bytes += trees.busiest_copies * size
            return
        nodes = self._topology.nodes
        self.bytes_sent += 2 * (nodes - 1) * size // nodes
        self.traffic.add_all_reduce(nodes, size)

    def take_summed_bytes(self) -> int:
        size, self._summed_bytes = self._summed_bytes, 0
        return size

    def send_slices(self, messages: Tensor, party: Party) -> UnderWay[Heard]:
        copies = len(party.servers) - np.isin(self._numbers, party.servers)
        return self._in_slices(Slices(self._channel, self._ranks, party).scatter, messages, party, copies)

    def send_to_all(self, messages: Tensor, party: Party) -> UnderWay[Heard]:
        copies = (len(party.nodes) - 1) * np.isin(self._numbers, party.servers)
        return self._in_slices(Slices(self._channel, self._ranks, party).gather, messages, party, copies)

    def upload(self, messages: Tensor, weights: NDArray[np.float64], decode: Decode | None = None) -> Uploads:
        with self._events.communicating():
            sent = messages if decode else self._narrow(messages)
            decode = decode or (lambda rows: rows.to(messages.dtype))
            self.bytes_sent += _row_bytes(sent)
            self.traffic.add_hop(_row_bytes(sent))
            self.traffic.server_bytes_received += self._clients * _row_bytes(sent)
            own = decode(sent)
            sums = weighted_sum(own, weights[self._numbers])
            if self._channel.size > 1:
                with self._events.idle("exchange"):
                    sums = self._add_up_uploads(sums, sent, weights, decode)
            return Uploads(sums[:-1], sums[-1], own)

    def download(self, values: Tensor) -> None:
        self.traffic.add_hop(values.nbytes)
        self.traffic.server_bytes_sent += self._clients * values.nbytes

    def _add_up_uploads(self, sums: Tensor, sent: Tensor, weights: NDArray[np.float64], decode: Decode) -> Tensor:
        if self._channel.may_lose_processes:
            # No process may serve a slice of the sums, since it may be lost.
            return self._channel.add_up("exchange", sums)
        if self._is_less_than_sums(sent, sums):
            return add_up_coded(self._channel, sent, sums, weights, decode)
        return add_up_in_slices(self._channel, sums)

    def _is_less_than_sums(self, messages: Tensor, sums: Tensor) -> bool:
        """Whether sending the messages themselves to every process takes fewer bytes. Sampled clients never do so."""
        ranks = self._channel.ranks
        most = int(np.bincount(ranks).max()) * _row_bytes(messages)
        return self._clients == len(ranks) and most * self._channel.size <= 2 * sums.nbytes

    def _in_slices(
        self, start: Callable[[Tensor], Callable[[], Heard]], messages: Tensor, party: Party, copies: NDArray[np.int64]
    ) -> UnderWay[Heard]:
        self.bytes_sent += copies * messages.shape[-1]
        self.traffic.add_hop((len(party.nodes) - 1) * messages.shape[-1])
        with self._events.communicating():
            wait = start(messages)

        def merge() -> Heard:
            with self._events.communicating(), self._events.idle("exchange"):
                return wait()

        return UnderWay(merge)

    def _under_way(
        self, message: Tensor, finish: Callable[[], Result], in_background: bool = False
    ) -> UnderWay[Result]:
        """Count the message. It takes no hop of its own if another is under way."""
        route, most_links = self._this_round()
        self.bytes_sent += route.out_degree * _row_bytes(message)
        if self._unmerged and not in_background:
            self.traffic.link_bytes += most_links * _row_bytes(message)
        else:
            self.traffic.add_hop(most_links * _row_bytes(message), in_background=in_background)
        self._unmerged += not in_background

        def merge() -> Result:
            while self._before_merge:
                self._before_merge.pop(0)()
            self._unmerged -= not in_background
            with self._events.communicating():
                return finish()

        return UnderWay(merge)

    def _name(self, tag: str) -> str:
        """What tells a message from the others of its round."""
        if self._tagged_round != self.round:
            self._tagged_round = self.round
            self._tags.clear()
        self._tags[tag] += 1
        return f"{tag}#{self._tags[tag]}"

    def _post(
        self, name: str, own: Tensor, send_rows: dict[int, Tensor], receive_counts: dict[int, int]
    ) -> Callable[[], Tensor]:
        """Send rows of `own`. Returns the call that waits, and gives own and received rows as one tensor."""
        if not send_rows and not receive_counts:
            return lambda: own
        rows = own.new_empty(len(own) + sum(receive_counts.values()), *own.shape[1:])
        mine, *parts = rows.split([len(own), *receive_counts.values()])
        mine.copy_(own)
        sends = {
            rank: mine if len(some) == len(own) else mine.index_select(0, some) for rank, some in send_rows.items()
        }
        inboxes = dict(zip(receive_counts, parts, strict=True))
        wait = self._channel.post(sends, inboxes, Exchange(name, self.round, self.delays.staleness, mine[:1]))

        def receive() -> Tensor:
            with self._events.idle("exchange"):
                wait()
            return rows

        return receive

    def _post_per_link(self, name: str, messages: Tensor) -> Callable[[], Tensor]:
        links, replies = self._route().pairing
        receive = self._post(name, messages, links, {rank: len(rows) for rank, rows in links.items()})
        return lambda: receive().index_select(0, replies)

    def _post_in_order(self, payload: Tensor) -> Callable[[], list[Tensor]]:
        links, replies = self._route().pairing
        if not links:
            return lambda: [payload.index_select(0, replies)]
        sends = {rank: payload.index_select(0, rows) for rank, rows in links.items()}
        wait = self._channel.post_in_order(sends, self.delays.staleness)

        def receive() -> list[Tensor]:
            with self._events.idle("exchange"):
                arrivals = wait()
            batches = []
            for parts in zip_longest([payload], *arrivals):
                pairs = zip(parts, [payload, *sends.values()], strict=True)
                rows = torch.cat([torch.zeros_like(ours) if part is None else part for part, ours in pairs])
                batches.append(rows.index_select(0, replies))
            return batches

        return receive

    def _narrow(self, values: Tensor) -> Tensor:
        return values.to(self._message_dtype) if self._message_dtype and values.is_floating_point() else values

    def _route(self) -> Route:
        return self._this_round()[0]

    def _this_round(self) -> tuple[Route, int]:
        period = self._topology.period
        index = self.round % period if period else self.round
        if index not in self._routes:
            if not period:
                self._routes.clear()
            matrix = self._topology.matrix(index)
            self._routes[index] = (
                Route(matrix, self._ranks, self._channel.rank, self._channel.device),
                _most_links(matrix),
            )
        return self._routes[index]


def _most_links(matrix: csr_array) -> int:
    receivers, senders = matrix.nonzero()
    return max(int(np.bincount(ends[receivers != senders], minlength=1).max()) for ends in (receivers, senders))


def _row_bytes(rows: Tensor) -> int:
    return rows.shape[1:].numel() * rows.element_size()
