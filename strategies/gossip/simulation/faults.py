"""A `FaultSchedule` carried out in one process, so that faults can be studied on a laptop and tested exactly."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import override

from litflock.common.errors import UsageError
from litflock.strategies.gossip.fault_schedule import FaultSchedule
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.delays import PREFIX, Delays
from litflock.strategies.gossip.net.presence import Presence

_ABSENCES, _DELAYS = range(2)


class ScheduledPresence(Presence):
    leaves_out_nodes = True

    def __init__(self, channel: Channel, schedule: FaultSchedule, total_steps: Callable[[], int | None]) -> None:
        super().__init__(channel)
        self._schedule = schedule
        self._nodes = len(channel.ranks)
        self._total_steps = total_steps

    @override
    def at(self, step: int) -> list[int]:
        schedule, is_away = self._schedule, np.zeros(self._nodes, dtype=bool)
        has_begun = schedule.nodes and self._step(schedule.start) <= step
        if has_begun and (schedule.end is None or step < self._step(schedule.end)):
            is_away[list(schedule.nodes)] = True
        for left in range(max(0, step - schedule.away_steps + 1), step + 1) if schedule.away else ():
            is_away |= _draws(schedule.seed, _ABSENCES, left, self._nodes) < schedule.away
        return np.flatnonzero(~is_away).tolist()

    @override
    def delays(self, table: Callable[[], dict[str, Tensor]], staleness: int, living: Sequence[int]) -> Delays:
        schedule = self._schedule

        def ages_at(round_index: int) -> NDArray[np.int64]:
            is_late = _draws(schedule.seed, _DELAYS, round_index, self._nodes) < schedule.late
            return (is_late * schedule.late_steps)[list(living)]

        if not schedule.late:
            return super().delays(table, staleness, living)
        return LateMessages(table, staleness, schedule.late_steps, ages_at)

    def _step(self, moment: int | float) -> int:
        if isinstance(moment, int):
            return moment
        if (total := self._total_steps()) is None:
            raise UsageError("The run's length is not known, so give the faults' start and end as whole steps.")
        return round(moment * total)


class LateMessages(Delays):
    """`ages_at` a round gives by how many rounds each node's messages are late, which is at most `longest`."""

    def __init__(
        self,
        table: Callable[[], dict[str, Tensor]],
        staleness: int,
        longest: int,
        ages_at: Callable[[int], NDArray[np.int64]],
    ) -> None:
        super().__init__(table, staleness, longest)
        self._ages_at = ages_at

    @override
    def latest(self, name: str, messages: Tensor, round_index: int, senders: Tensor | None) -> Tensor:
        if not self.staleness:
            return messages
        recent = self._keep(f"{PREFIX}message {name} of {messages.shape[1:].numel()}", messages, round_index)
        chosen = [max(each for each in recent if each <= age) for age in self._ages(round_index, senders).tolist()]
        return torch.stack([recent[age][row] for row, age in enumerate(chosen)]) if any(chosen) else messages

    @override
    def due(self, changes: Tensor, round_index: int, senders: Tensor) -> list[Tensor]:
        if not self.staleness:
            return [changes]
        ages, arrivals = self._ages(round_index, senders), []
        for age, waiting in sorted(self._keep(self._own_changes, changes, round_index).items(), reverse=True):
            is_due = torch.from_numpy(ages <= age).to(changes.device).unsqueeze(1)
            arrivals.append(waiting * is_due)
            waiting.mul_(~is_due)
        return [each for each in arrivals if each.any()]

    def _ages(self, round_index: int, senders: Tensor | None) -> NDArray[np.int64]:
        ages = self._ages_at(round_index)
        return ages if senders is None else ages[senders.cpu().numpy()]

    def _keep(self, name: str, messages: Tensor, round_index: int) -> dict[int, Tensor]:
        """Returns the recent messages of this name by their age."""
        table = self._table()
        table[f"{name}/{round_index}"] = messages.clone()
        self.forget(before=round_index - self._longest)
        return {age: table[key] for age in range(self._longest + 1) if (key := f"{name}/{round_index - age}") in table}


@lru_cache(maxsize=4096)
def _draws(seed: int, purpose: int, moment: int, nodes: int) -> NDArray[np.float64]:
    # RandomState's stream is frozen, so a schedule stays the same with every NumPy.
    return np.random.RandomState([seed, purpose, moment]).random_sample(nodes)
