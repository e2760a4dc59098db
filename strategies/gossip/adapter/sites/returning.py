"""A site that the others have gone on without joins them again, within the same call of `fit`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from litflock.strategies.gossip.adapter import internals
from litflock.strategies.gossip.errors import LeftBehindError
from litflock.strategies.gossip.net.living.member import log


class ReturningLauncher:
    """Stands before the launcher of a site's processes, if there is one."""

    def __init__(self, inner: Any, can_return: bool) -> None:
        self._inner, self._can_return = inner, can_return

    @property
    def is_interactive_compatible(self) -> bool:
        return self._inner is None or self._inner.is_interactive_compatible

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        function = partial(_until_done, trainer, function) if self._can_return else function
        if self._inner is None:
            return function(*args, **kwargs)
        return self._inner.launch(function, *args, trainer=trainer, **kwargs)

    def kill(self, signum: Any) -> None:
        if self._inner is not None:
            self._inner.kill(signum)


def _until_done(trainer: Trainer, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call, strategy = inspect.signature(function).bind(*args, **kwargs), trainer.strategy
    while True:
        try:
            return function(*call.args, **call.kwargs)
        except LeftBehindError as error:
            if trainer.state.fn != "fit":
                raise
            has_begun = strategy.leave_run(error)  # type: ignore[attr-defined]
        log.warning("This site has lost touch with the others, who went on without it. It asks to be let in again.")
        internals.abandon_fit(trainer)
        if has_begun:
            # What is personal to the site is newer in memory than in that file.
            call.arguments["ckpt_path"] = None
