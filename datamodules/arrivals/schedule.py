"""When requests arrive."""

import itertools
import math
import os
import random
from collections.abc import Iterator
from pathlib import Path

from litflock.common.errors import UsageError
from litflock.datamodules.arrivals.trace import checked_gaps, read_trace

KINDS = ("closed", "uniform", "poisson")


class Arrivals:
    """The gaps between requests: the same ones each time for the same arguments.

    Args:
        kind: `"poisson"`, `"uniform"`, or `"closed"`, where the next request starts when the last one ends.
        rps: Requests per second. 0 means a closed loop.
        seed: Of the Poisson gaps. No global generator is touched.
        trace: A file of gaps in seconds, or the gaps themselves. It overrides `kind` and `rps`, and repeats if short.

    Example:
        >>> next(Arrivals("uniform", rps=4).gaps())
        0.25
    """

    def __init__(
        self, kind: str = "poisson", rps: float = 0.0, seed: int = 0, trace: list[float] | str | Path | None = None
    ) -> None:
        if kind not in KINDS:
            raise UsageError(f"Unknown arrivals {kind!r}. Choose from: {', '.join(KINDS)}, or give a trace.")
        if not 0 <= rps < math.inf:
            raise UsageError(
                f"The rate rps={rps} is negative or not finite. Give requests per second, or 0 for closed."
            )
        if kind == "closed" and rps and trace is None:
            raise UsageError(f"Closed arrivals have no rate. Leave out rps={rps:g}, or choose uniform or poisson.")
        self.kind, self.rps, self.seed = kind if rps else "closed", float(rps), seed
        self.trace: list[float] | None = None
        if trace is not None:
            self.trace = read_trace(trace) if isinstance(trace, str | os.PathLike) else checked_gaps(trace)
            self.kind, self.rps = "trace", len(self.trace) / math.fsum(self.trace)

    def gaps(self) -> Iterator[float | None]:
        """The seconds before each request, without end. In a closed loop each is None."""
        if self.trace is not None:
            return itertools.cycle(self.trace)
        if self.kind == "poisson":
            generator = random.Random(self.seed)
            return (generator.expovariate(self.rps) for _ in itertools.count())
        return itertools.repeat(1 / self.rps if self.rps else None)

    def at_rate(self, rps: float) -> "Arrivals":
        """The same pattern, faster or slower. A closed loop has none, and becomes Poisson."""
        if self.trace is not None and 0 < rps < math.inf:
            return Arrivals(trace=[gap * self.rps / rps for gap in self.trace])
        return Arrivals("uniform" if self.kind == "uniform" else "poisson", rps, self.seed)

    def repetition_note(self, requests: int | None) -> str | None:
        """What to tell the user if the trace is too short for that many requests (None: without end)."""
        if self.trace is None or requests is None or requests <= len(self.trace):
            return None
        return f"The trace has {len(self.trace):,} gaps for {requests:,} requests, so it repeats."

    def __str__(self) -> str:
        return "closed loop" if self.kind == "closed" else f"{self.kind} arrivals at {self.rps:.4g} a second"
