"""How a rule talks to other nodes. A process holds k of the N nodes, and E links leave them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Result = TypeVar("Result")
#: Turns coded rows into values, row by row.
Decode = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class UnderWay(Generic[Result]):
    """Messages that have been sent. Leave them alone until `merge`, and call that once, within the same step."""

    #: Waits for the neighbours' messages, and gives what they come to.
    merge: Callable[[], Result]


@dataclass(frozen=True)
class Uploads:
    """The result of `Links.upload`. The sums are the same on every process."""

    #: [M] The weighted sum over all participants, in float32 or wider, and the sum of their weights.
    total: Tensor
    weight: Tensor
    #: [k, M] This process's messages, as the server reads them.
    own: Tensor

    @property
    def mean(self) -> Tensor:
        return self.total / self.weight


class Party(NamedTuple):
    """The nodes that make a sum in slices, and those of them that each add up one slice."""

    nodes: Sequence[int]
    servers: Sequence[int]


class Heard(NamedTuple):
    #: By sender, with zeros for a message that is missing.
    rows: Tensor
    #: The party's nodes that have not been lost. All processes that go on agree on them.
    living: list[int]
    #: Whether that is all of them, and no message is missing here.
    is_whole: bool


class Links(Protocol):
    """This round's graph, as the nodes of one process see it. Every process must make the same calls.

    Each call counts its bytes, and each result is a new tensor that the rule may keep or change. Sending returns at
    once, and messages that are under way together cost one delay. Under `max_staleness`, an earlier round's message
    may stand in for a late one. It has the same `tag`, so give one to any message that is not sent in every round.
    """

    #: [k] The global number of each row's node.
    nodes: Tensor
    #: The exchanges finished so far.
    round: int

    @property
    def owner(self) -> Tensor:
        """[E] For each link that leaves a node held here, that node's row. Sorted by row, then by peer."""

    @property
    def peer(self) -> Tensor:
        """[E] The global number of the node at the link's other end."""

    def send(
        self, values: Tensor, decode: Decode | None = None, *, tag: str = "", in_background: bool = False
    ) -> UnderWay[Tensor]:
        """Each node sends its row of [k, M] along each of its links. Merging gives `W @ decode(values)`."""

    def send_per_link(self, messages: Tensor, *, tag: str = "") -> UnderWay[Tensor]:
        """On an undirected graph, send row e of [E, M] to `peer[e]`. Merging gives that peer's message as row e."""

    def send_changes(self, payload: Tensor) -> UnderWay[list[Tensor]]:
        """The same, once a round, for bytes that must be neither skipped nor repeated.

        Merging gives all that has newly arrived, oldest first, with zeros in the row of a link that has nothing.
        """

    def may_have_lost_changes(self) -> bool:
        """Whether this run goes on from one whose last changes may never have arrived."""

    def mix(self, values: Tensor) -> Tensor:
        """`W @ values`: `send`, and merge at once."""
        return self.send(values).merge()

    def start_mix(self, values: Tensor) -> Callable[[], Tensor]:
        """`send` in the background, and return its `merge`."""
        return self.send(values, in_background=True).merge

    def mix_encoded(self, payload: Tensor, decode: Decode) -> Tensor:
        """`W @ decode(payload)`, where only payload [k, B] is sent."""
        return self.send(payload, decode).merge()

    def swap(self, messages: Tensor) -> Tensor:
        """`send_per_link`, and merge at once."""
        return self.send_per_link(messages).merge()

    def send_along(self, exchange: Callable[[], None]) -> None:
        """Call `exchange` just before the next merge, so that its message costs no second delay."""

    def average(self, values: Tensor) -> Tensor:
        """The exact mean over all N nodes, as [M], at the cost of a ring all-reduce."""

    def add_up(self, row: Tensor) -> Tensor:
        """For a process that holds one node: the sum of [M] over the nodes that are there, in place."""

    def send_slices(self, messages: Tensor, party: Party) -> UnderWay[Heard]:
        """Send each server its column of the bytes [k, servers, B]. Merging gives [servers held, nodes, B]."""

    def send_to_all(self, messages: Tensor, party: Party) -> UnderWay[Heard]:
        """Send the bytes [servers held, B] to all nodes. Merging gives [servers, B]."""

    def take_summed_bytes(self) -> int:
        """The size of all that has been summed over the nodes since the last call, by the rule or for BatchNorm."""

    def upload(self, messages: Tensor, weights: NDArray[np.float64], decode: Decode | None = None) -> Uploads:
        """Each participant sends its row of [k, B] to a server, which weighs `decode(row)` by its entry of [N]."""

    def download(self, values: Tensor) -> None:
        """Count `values`, which every process holds, as sent by the server to each participant."""
