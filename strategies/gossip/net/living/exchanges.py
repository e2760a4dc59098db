"""The exchanges of a rule between hosts that may lag or fail."""

import zlib
from collections import Counter
from collections.abc import Callable, Mapping

from torch import Tensor

from litflock.strategies.gossip.net.channel import Exchange, like, raw_bytes
from litflock.strategies.gossip.net.living.hosts import Hosts

#: The number of the stream of changes. A name's number is never negative.
_CHANGES = -1


class Exchanges:
    """On one graph, between the processes that were its members when it was built."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._tokens = dict(hosts.switched_to)
        self._channel = hosts.open_channel()
        self._changes_sent = 0
        self._changes_taken: Counter[int] = Counter()

    def post_latest(
        self, sends: Mapping[int, Tensor], inboxes: Mapping[int, Tensor], exchange: Exchange
    ) -> Callable[[], None]:
        """Returns the call that fills each inbox with the latest message of this name."""
        name, round_index, staleness, stand_in = exchange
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
