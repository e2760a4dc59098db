"""The option that asks for simulated absences and delays. `simulation/faults.py` carries them out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from litflock.common.errors import UsageError
from litflock.common.options import checked_integer, checked_number, option_names, refuse_unknown_options, split_options


@dataclass(frozen=True, kw_only=True)
class FaultSchedule:
    """Takes simulated nodes away and delays their messages, through the code that handles real faults.

    >>> faults = FaultSchedule(nodes=[4, 5, 6, 7], start=0.3, end=0.6)

    Args:
        nodes: These are away from `start` until `end`.
        start: An optimizer step or, as a float, a share of the run.
        end: The same. By default they do not come back.
        away: The probability that a node leaves at any one step.
        away_steps: How long it then stays away.
        late: The probability that a node's messages are late in any one round.
        late_steps: By how many rounds. The strategy's `max_staleness` must allow as many.
        seed: For the random absences and delays.
    """

    nodes: Sequence[int] = ()
    start: int | float = 0
    end: int | float | None = None
    away: float = 0.0
    away_steps: int = 50
    late: float = 0.0
    late_steps: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        nodes = [self.nodes] if isinstance(self.nodes, int) else self.nodes
        object.__setattr__(self, "nodes", tuple(checked_integer("Each of nodes", node, 0) for node in nodes))
        for name, moment in ("start", self.start), ("end", self.end or 0):
            checked_number(name, moment, 0, 1, ends="[]") if isinstance(moment, float) else checked_integer(
                name, moment, 0
            )
        checked_number("away", self.away, 0, 1)
        checked_number("late", self.late, 0, 1, ends="[]")
        checked_integer("away_steps", self.away_steps, 1)
        checked_integer("late_steps", self.late_steps, 1)
        checked_integer("seed", self.seed, 0)

    @classmethod
    def of(cls, faults: Any) -> "FaultSchedule | None":
        """From an instance, or from its options in one string, such as `"away=0.01,away_steps=20"`."""
        if faults is None or isinstance(faults, cls):
            return faults
        _, options = split_options(f"faults:{faults}")
        if not options:
            raise UsageError(f"faults must be a FaultSchedule, or options such as 'away=0.01', not {faults!r}.")
        refuse_unknown_options(options, option_names(cls), "The fault schedule")
        return cls(**options)
