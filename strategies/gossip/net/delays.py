"""Messages that may be late. What a checkpoint must know of them lies in the rule's table, so it is stored with it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

PREFIX = "under_way/"
CHANGES = f"{PREFIX}changes"


class Delays:
    """Between real hosts, the channel holds what is late. A simulation holds it back itself, in the table.

    A message's key there ends in its round. In the methods, `senders` has each row's node where the rows are links.
    """

    def __init__(self, table: Callable[[], dict[str, Tensor]] = dict, staleness: int = 0, longest: int = 0) -> None:
        self._table = table
        #: How many rounds old a message may be before a node waits for the next.
        self.staleness = staleness
        #: For how many rounds messages are held back here, and the name of the changes among them.
        self._longest = longest
        self._own_changes = f"{CHANGES} late by {longest}"

    def latest(self, name: str, messages: Tensor, round_index: int, senders: Tensor | None) -> Tensor:
        """`messages`, with an earlier one of the same name and size in the place of each that is held back."""
        return messages

    def due(self, changes: Tensor, round_index: int, senders: Tensor) -> list[Tensor]:
        """The changes that go out in this round, oldest first, with zeros in the rows of those that are held back."""
        return [changes]

    def stop(self) -> None:
        """From now on every exchange waits for its own round's messages."""
        self.staleness = 0
        self.forget()

    def forget(self, before: float = np.inf) -> None:
        table = self._table()
        for key in [key for key in table if key.startswith(PREFIX) and int(key.rpartition("/")[2]) < before]:
            del table[key]

    def note_changes_between_hosts(self) -> None:
        """No checkpoint holds those, so it has to say that there may have been some."""
        self._table()[f"{CHANGES} between hosts/0"] = torch.empty(0, device="cpu")

    def drop_earlier_changes(self) -> bool:
        """At a run's start, forget the changes that these delays cannot deliver. Returns whether there were any."""
        if any(key.startswith(CHANGES) and not key.startswith(f"{self._own_changes}/") for key in self._table()):
            self.forget()
            return True
        return False
