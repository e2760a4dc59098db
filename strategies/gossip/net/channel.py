"""The one way out of a process. Every message has a tag that says what it is for, and its bytes are counted by that."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from litflock.common.messages import decode, encode
from litflock.strategies.gossip.errors import PeerError

#: docs/messages.md lists what each of these may hold.
Tag = Literal["setup", "exchange", "average", "logs", "control", "checkpoint", "outcome", "user", "relayed"]
_NODES_NAMED = 8


class Exchange(NamedTuple):
    """Which of a rule's messages this is, for an end on which they may be late or lost."""

    name: str
    round: int
    #: How many rounds old a message may be that is taken in its place.
    staleness: int
    #: A row to take where a lost process has never sent one.
    stand_in: Tensor


class Channel:
    """The processes of one job, and which nodes each holds.

    This class is also the end in memory, for a job of one process. Another end supplies `_swap` and `_post`, and may
    have quicker ways for the rest. Unless it says otherwise, every process must make each call.
    """

    may_lose_processes = False
    #: How many processes hold the same node, as a site's devices do.
    replicas = 1

    def __init__(self, rank: int, ranks: NDArray[np.int64], device: torch.device) -> None:
        self.rank = rank
        #: The rank that holds each node.
        self.ranks = ranks
        self.size = int(ranks.max()) + 1
        self.device = device
        #: The bytes that this process has handed to others, by tag.
        self.sent: Counter[Tag] = Counter()
        #: How long it has spent in calls of an end that keeps count of that.
        self.seconds_waited = 0.0

    @classmethod
    def alone(cls, nodes: int, device: torch.device) -> "Channel":
        return Channel(0, np.zeros(nodes, dtype=np.int64), device)

    # Who is there

    @property
    def held(self) -> list[int]:
        """The nodes of this process, in the order of their rows."""
        return self.nodes_of([self.rank])

    @property
    def present(self) -> list[int]:
        """The ranks that can be reached. The first of them speaks for the job, and writes its files."""
        return list(range(self.size))

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def is_admitted(self) -> bool:
        """False for a process that has found the job running. Until it is let in, its calls reach nobody."""
        return True

    @property
    def members(self) -> tuple[int, list[int]]:
        """How often the processes have agreed on a change of who takes part, and the ranks that they agreed on last."""
        return 0, self.present

    def nodes_of(self, ranks: Sequence[int]) -> list[int]:
        return np.flatnonzero(np.isin(self.ranks, ranks)).tolist()

    # A run's start and end

    def open(self, timeout: timedelta) -> None:
        """Start enforcing `timeout`. A slow start-up does not count."""

    def report_failure(self, error: BaseException) -> None:
        """Only the process that is about to end calls it."""

    def close(self) -> None:
        pass

    def write_files(self, write: Callable[[], None]) -> None:
        """Call `write`, in which the first process writes, so that the files stand even if that one is lost."""
        write()

    # Tensors and plain values, as `common.messages` takes them

    def all_gather(self, tag: Tag, value: Any) -> list[Any]:
        """The values of those present, in the order of their ranks."""
        if self.size == 1:
            return [value]
        arrived = self._send(tag, dict.fromkeys(self.present, encode(value)))
        return [value if rank == self.rank else decode(arrived[rank], self.device) for rank in sorted(arrived)]

    def by_node(self, tag: Tag, values: list[Any], otherwise: Sequence[Any] = ()) -> list[Any]:
        """From one value per node held to one per node of the job. A node that is away gets `otherwise`'s, or None."""
        merged = dict(enumerate(otherwise))
        for part in self.all_gather(tag, dict(zip(self.held, values, strict=True))):
            merged.update(part)
        return [merged.get(node) for node in range(len(self.ranks))]

    def deliver(self, tag: Tag, values: Mapping[int, Any], as_views: bool = False) -> dict[int, Any]:
        """Send each value to its rank alone. Returns what has come here, by sender."""
        arrived = self.start_swap(tag, {rank: encode(value) for rank, value in values.items() if rank != self.rank})()
        own = {self.rank: values[self.rank]} if self.rank in values else {}
        return own | {sender: decode(message, self.device, as_views) for sender, message in arrived.items()}

    def start_swap(self, tag: Tag, messages: Mapping[int, Tensor]) -> Callable[[], dict[int, Tensor]]:
        """Send bytes on the CPU to some other ranks, and leave them alone until the call that this returns.

        That call gives what has come here, by sender. Several may be under way, if all wait for them in one order.
        """
        arrived = self._send(tag, {rank: message for rank, message in messages.items() if rank != self.rank})
        return lambda: arrived

    def complain(self, rank: int, reason: str) -> None:
        """Only a process that has got a wrong message calls it. An end between sites then names the sender."""

    def gather(self, tag: Tag, value: Any) -> list[Any]:
        """All values on the first process, and an empty list elsewhere."""
        return list(self._with_first(lambda first: self.deliver(tag, {first: value})).values())

    def broadcast(self, tag: Tag, value: Any, source: int | None = None) -> Any:
        """By default from the first process."""
        if self.size == 1:
            return value
        message = self._spread(tag, lambda: encode(value), source)
        return value if message is None else decode(message, self.device)

    def barrier(self) -> None:
        self._send("control", {})

    # Tensors of one shape on all processes

    def stack(self, tag: Tag, tensor: Tensor) -> Tensor:
        """The tensors of those present, along a new first dimension."""
        arrived = self._send(tag, dict.fromkeys(self.present, raw_bytes(tensor)))
        return torch.stack([like(tensor, arrived[rank]) if tensor.numel() else tensor for rank in sorted(arrived)])

    def add_up(self, tag: Tag, tensor: Tensor) -> Tensor:
        """Sum over the processes, in place, so that all round alike."""
        if self.size > 1 and tensor.numel():
            first, *others = self.stack(tag, tensor)
            tensor.copy_(sum(others, first))
        return tensor

    def copy_from_first(self, tag: Tag, tensor: Tensor) -> Tensor:
        if self.size > 1 and tensor.numel() and (message := self._spread(tag, lambda: raw_bytes(tensor))) is not None:
            tensor.copy_(like(tensor, message))
        return tensor

    # A rule's messages, which concern only the processes at their two ends

    def begin_graph(self) -> None:
        """The messages that follow belong to a new graph, between the `members`."""

    def post(
        self, sends: Mapping[int, Tensor], inboxes: Mapping[int, Tensor], exchange: Exchange | None = None
    ) -> Callable[[], None]:
        """Start one message to and from each given rank. Returns the call after which the inboxes are filled."""
        self._count("exchange", sends)
        return self._post(sends, inboxes, exchange)

    def post_in_order(self, sends: Mapping[int, Tensor], staleness: int) -> Callable[[], list[list[Tensor]]]:
        """For messages of which none may be skipped. The call gives each rank's that have not been taken yet."""
        inboxes = {rank: torch.empty_like(message) for rank, message in sends.items()}
        wait = self.post(sends, inboxes)

        def take() -> list[list[Tensor]]:
            wait()
            return [[inbox] for inbox in inboxes.values()]

        return take

    # What an end supplies

    def _swap(self, messages: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Send bytes on the CPU to some other ranks. Returns those that have come here, once all have called it."""
        return {}

    def _post(
        self, sends: Mapping[int, Tensor], inboxes: Mapping[int, Tensor], exchange: Exchange | None
    ) -> Callable[[], None]:
        raise NotImplementedError("One process has nobody to post to.")

    # What all ends share

    def _send(self, tag: Tag, messages: Mapping[int, Tensor]) -> dict[int, Tensor]:
        others = {rank: message for rank, message in messages.items() if rank != self.rank}
        self._count(tag, others)
        return self._swap(others) | ({self.rank: messages[self.rank]} if self.rank in messages else {})

    def _count(self, tag: Tag, messages: Mapping[int, Tensor]) -> None:
        if size := sum(message.nbytes for message in messages.values()):
            self.sent[tag] += size

    def _spread(self, tag: Tag, own: Callable[[], Tensor], source: int | None = None) -> Tensor | None:
        """The source's bytes, and None on the source itself."""

        def from_rank(rank: int) -> tuple[int, dict[int, Tensor]]:
            return rank, self._send(tag, dict.fromkeys(self.present, own()) if rank == self.rank else {})

        source, arrived = self._with_first(from_rank) if source is None else from_rank(source)
        if source not in arrived:
            raise PeerError(f"Rank {source} has nothing to broadcast, because it is not in the job.")
        return None if source == self.rank else arrived[source]

    def _with_first(self, call: Callable[[int], Any]) -> Any:
        """If the first process is lost meanwhile, the next one takes its place."""
        while True:
            first = self.present[0]
            result = call(first)
            if first in self.present:
                return result

    def _describe(self, rank: int, host: str = "") -> str:
        nodes = self.nodes_of([rank])
        listed = ", ".join(map(str, nodes[:_NODES_NAMED])) + (", ..." if len(nodes) > _NODES_NAMED else "")
        return f"rank {rank} ({host}node{'s' if len(nodes) > 1 else ''} {listed})"


def raw_bytes(tensor: Tensor) -> Tensor:
    """A copy on the CPU, which a link's thread may keep for as long as it needs."""
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return pinned.copy_(tensor.detach()).view(-1).view(torch.uint8)


def like(tensor: Tensor, message: Tensor) -> Tensor:
    return message.view(tensor.dtype).view(tensor.shape).to(tensor.device)
