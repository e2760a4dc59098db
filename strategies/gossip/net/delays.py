"""Messages that are late. Those that a simulation holds back lie in a table that checkpoints keep."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_PREFIX = "under_way/"
_CHANGES = f"{_PREFIX}changes"


@dataclass(kw_only=True)
class Delays:
    """A message's key in the table ends in its round. In the methods, `ages` says how late each row is."""

    table: Callable[[], dict[str, Tensor]] = dict
    #: How many rounds old a message may be before a node waits for the next.
    staleness: int = 0
    #: In a simulation: for a round, by how many rounds each node's messages are late, and the most that this can be.
    ages_at: Callable[[int], NDArray[np.int64]] | None = None
    longest: int = 0

    def stop(self) -> None:
        """From now on every exchange waits for its own round's messages."""
        self.staleness = 0
        self.ages_at = None
        self.forget()

    def forget(self, before: float = np.inf) -> None:
        table = self.table()
        for key in [key for key in table if key.startswith(_PREFIX) and int(key.rpartition("/")[2]) < before]:
            del table[key]

    def latest(self, name: str, messages: Tensor, round_index: int, ages: NDArray[np.int64]) -> Tensor:
        """`messages`, with an earlier one of the same name and size in the place of each that is late."""
        recent = self._keep(f"{_PREFIX}message {name} of {messages.shape[1:].numel()}", messages, round_index)
        chosen = [max(each for each in recent if each <= age) for age in ages.tolist()]
        return torch.stack([recent[age][row] for row, age in enumerate(chosen)]) if any(chosen) else messages

    def due(self, changes: Tensor, round_index: int, ages: NDArray[np.int64]) -> list[Tensor]:
        """The changes that arrive in this round, oldest first, with zeros in the rows of those that do not."""
        arrivals = []
        for age, waiting in sorted(self._keep(self._own_changes, changes, round_index).items(), reverse=True):
            is_due = torch.from_numpy(ages <= age).to(changes.device).unsqueeze(1)
            arrivals.append(waiting * is_due)
            waiting.mul_(~is_due)
        return [each for each in arrivals if each.any()]

    def note_changes_between_hosts(self) -> None:
        """No checkpoint holds those, so it has to say that there may have been some."""
        self.table()[f"{_CHANGES} between hosts/0"] = torch.empty(0, device="cpu")

    def drop_earlier_changes(self) -> bool:
        """At a run's start, forget the changes that these delays cannot deliver. Returns whether there were any."""
        if any(key.startswith(_CHANGES) and not key.startswith(f"{self._own_changes}/") for key in self.table()):
            self.forget()
            return True
        return False

    @property
    def _own_changes(self) -> str:
        return f"{_CHANGES} late by {self.longest}"

    def _keep(self, name: str, messages: Tensor, round_index: int) -> dict[int, Tensor]:
        """Returns the recent messages of this name by their age."""
        table = self.table()
        table[f"{name}/{round_index}"] = messages.clone()
        self.forget(before=round_index - self.longest)
        return {age: table[key] for age in range(self.longest + 1) if (key := f"{name}/{round_index - age}") in table}
