"""The exchanges of a rule between hosts that may lag or fail."""

import zlib
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np
from torch import Tensor

from litflock.strategies.gossip.net.group.end import Peers
from litflock.strategies.gossip.net.living.end import LivingPeers, like, raw_bytes

#: The number of the stream of changes. A name's number is never negative.
_CHANGES = -1


class GraphPeers(Peers):
    """The processes that were present when a graph was built, with them and their nodes numbered from 0."""

    may_lose_processes = True

    def __init__(self, peers: LivingPeers) -> None:
        present = sorted(peers.hosts.present)
        super().__init__(present.index(peers.rank), np.searchsorted(present, peers.ranks[peers.living]), peers.device)
        self._job = peers
        self._hosts = peers.hosts
        self._tokens = [peers.hosts.present[rank] for rank in present]
        self._channel = peers.hosts.open_channel()
        self._changes_sent = 0
        self._changes_taken: Counter[int] = Counter()

    def post_latest(
        self,
        sends: Mapping[int, Tensor],
        inboxes: Mapping[int, Tensor],
        name: str,
        round_index: int,
        staleness: int,
        stand_in: Tensor,
    ) -> Callable[[], None]:
        """Returns the call that fills each inbox with the latest message of this name."""
        number = zlib.crc32(name.encode())
        for rank, tensor in sends.items():
            self._hosts.send_round(self._tokens[rank], self._channel, round_index, number, raw_bytes(tensor))

        def wait() -> None:
            for rank, inbox in inboxes.items():
                token = self._tokens[rank]
                payload = self._hosts.receive_round(token, self._channel, round_index, number, inbox.nbytes, staleness)
                if payload is not None:
                    inbox.copy_(like(inbox, payload))
                else:
                    # It was lost before its first message. For the few steps until the switch, ours stand in.
                    inbox.copy_(sends[rank] if rank in sends and sends[rank].shape == inbox.shape else stand_in)

        return wait

    def post_in_order(self, sends: Mapping[int, Tensor], staleness: int) -> Callable[[], list[list[Tensor]]]:
        """Returns the call that gives, for each of these ranks, its messages that have not been taken yet."""
        for rank, tensor in sends.items():
            self._hosts.send_round(self._tokens[rank], self._channel, self._changes_sent, _CHANGES, raw_bytes(tensor))
        self._changes_sent += 1

        def take(rank: int, ours: Tensor) -> list[Tensor]:
            token, owed = self._tokens[rank], range(self._changes_taken[rank], self._changes_sent)
            payloads = self._hosts.receive_in_order(token, self._channel, owed, _CHANGES, ours.nbytes, staleness)
            self._changes_taken[rank] += len(payloads)
            return [like(ours, each) for each in payloads]

        return lambda: [take(rank, ours) for rank, ours in sends.items()]

    def add_up(self, tensor: Tensor) -> Tensor:
        return self._job.add_up(tensor)
