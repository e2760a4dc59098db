"""How a loader that paces requests tells a callback when each one was due."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable


@dataclass(frozen=True, kw_only=True)
class Request:
    """One request's arrival. Times are seconds on the pacing's clock."""

    due: float
    started: float
    #: Since the request before was due. None in a closed loop, where a request is due when it starts.
    gap: float | None = None
    #: How long the server had nothing to do before this request.
    slept: float = 0.0
    #: False in the warm-up, say.
    measured: bool = True


@runtime_checkable
class PacedRequests(Protocol):
    """A data loader whose batches are requests."""

    #: The request of the batch that was handed out last.
    request: Request | None
    clock: Callable[[], float]
