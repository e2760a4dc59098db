"""The signal to run the nodes one by one instead, and how it is told apart from a bug of ours."""

from collections.abc import Callable
from traceback import walk_tb
from typing import Any, TypeVar

Result = TypeVar("Result")
_OUR_PACKAGES = "litflock.strategies.gossip.execution.", "litflock.strategies.gossip.simulation.fusion."
#: These run as a part of the user's network.
_PASSED_THROUGH = "reference.layers", "lockstep.intercepting"


class NotFusable(Exception):
    """The network's copies cannot run as one with the same result. The message says why."""


class ChangesState(NotFusable):
    """The step or the network has changed a variable. Many do so only in their first call, to fill a cache."""


def attempt(problem: str, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Call code of the user's or of torch's that may not bear fusing, and turn its failure into `NotFusable`.

    An error that has passed through the fused path on its way here is our own, and stays what it is.
    """
    try:
        return function(*args, **kwargs)
    except NotFusable:
        raise
    except Exception as error:
        _, *deeper = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
        if any(name.startswith(_OUR_PACKAGES) and not name.endswith(_PASSED_THROUGH) for name in deeper):
            raise
        first_line = str(error).strip().partition("\n")[0]
        raise NotFusable(f"{problem} ({type(error).__name__}: {first_line})") from error
