"""The part of the strategy that serves Lightning's searches for a rate and for a batch size.

They train for a while, and then rewind the model from a checkpoint. So each trial gets a run of its own, and between
trials a search finds a plain module.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder

from litflock.common.lightning import is_instance
from litflock.strategies.gossip.adapter import internals, step_internals
from litflock.strategies.gossip.adapter.saving import SavingStrategy
from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.site.outcome import Outcome

_SEARCHES = {LearningRateFinder: "lr_find", BatchSizeFinder: "scale_batch_size"}


class SearchingStrategy(SavingStrategy):
    #: Our changes to the Trainer and the module: those of the run under way, and those of the Trainer's whole call.
    _patches: ExitStack
    _outer_patches: ExitStack

    def _begin_run(self, section: dict[str, Any] | None) -> None:
        raise NotImplementedError

    def _serve_searches(self, trainer: Trainer) -> None:
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            hooks: dict[str, Any] = {
                name: functools.partial(self._search, getattr(callback, name), type(callback).__name__)
                for kind, name in _SEARCHES.items()
                if is_instance(callback, kind)
            }
            if is_instance(callback, BatchSizeFinder) and trainer.world_size == 1:
                hooks["setup"] = step_internals.as_undistributed(trainer, callback.setup)
            for name, hook in hooks.items():
                self._patches.enter_context(internals.replaced(callback, name, hook))

    def _search(self, search: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
        fit, trainer = self._fit, self._module.trainer
        if fit is None or fit.run is not self._run or fit.has_begun or trainer.ckpt_path:
            raise UnsupportedError(
                f"{name} rewinds the nodes, which works only at the start of a new fit. Search there."
            )
        if fit.run.channel.may_lose_processes or fit.run.options.site or not self._shares_disk:
            raise UnsupportedError(f"{name} needs processes that read one file. Search in a simulation on one machine.")
        if fit.rule.setup.is_private:
            raise UnsupportedError(f"{name} would spend privacy that no account keeps. Search without Opacus.")
        outcome, loop = self.outcome, trainer.fit_loop
        states = [each.state for each in trainer.optimizers]

        def end_run() -> None:
            if self._run is not None:
                self._run.release(interrupted=False)
            self._patches.close()
            self._run = self._fit = None
            for optimizer, state in zip(trainer.optimizers, states, strict=True):
                optimizer.state = state

        def trial(run: Callable[[], None]) -> None:
            position, self.outcome = replace(fit.run.position), Outcome()
            try:
                self._begin_run(None)
                run()
            finally:
                end_run()
                vars(fit.run.position).update(vars(position))

        end_run()
        try:
            with internals.replaced(loop, "run", functools.partial(trial, loop.run)):
                return search(*args, **kwargs)
        finally:
            self.outcome, self._fit = outcome, fit
            self._begin_run(None)
