"""A site with several devices. Its first process has the links, and tells the others what each call has given."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from litflock.common.errors import UsageError
from litflock.strategies.gossip.errors import LeftBehindError, PeerError
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.living.line import Line

_ERRORS = {kind.__name__: kind for kind in (LeftBehindError, PeerError, UsageError)}
#: These give nothing, and some are called where the other processes may be gone.
_UNSHARED = {
    *("send", "welcome", "complain", "forget_graphs_before", "begin_run", "record", "allow", "object_to"),
    *("waive_quorum", "end_waits_if", "settle", "close"),
}


def speaking_for(inside: Channel, open_line: Callable[[], Line]) -> Line:
    """A line for every process of the site, of which only the first opens one."""
    return open_line() if inside.size == 1 else cast(Line, _SharedLine(inside, open_line))


class _SharedLine:
    def __init__(self, inside: Channel, open_line: Callable[[], Line]) -> None:
        self._inside, self._line = inside, None
        self._shared(lambda: setattr(self, "_line", open_line()))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            return getattr(self._line, name)(*args) if self._inside.is_first else None

        return call if name in _UNSHARED else partial(self._shared, call)

    def _shared(self, call: Callable[..., Any], *args: Any) -> Any:
        outcome: Any = None
        if self._inside.is_first:
            try:
                outcome = None, call(*args)
            except (PeerError, UsageError) as error:
                outcome = next(name for name, kind in _ERRORS.items() if isinstance(error, kind)), str(error)
        kind, result = self._inside.broadcast("control", outcome)
        if kind is not None:
            raise _ERRORS[kind](result)
        return result
