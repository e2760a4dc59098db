"""A real run that spends most of its time on links says once what would help."""

import time

from lightning.pytorch.utilities import rank_zero_info

from litflock.strategies.gossip.algorithms.auto.decision import hubs_of
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.site.rule import Rule

#: The steps that are timed. The first ones set the run up.
_FIRST_STEP, _LAST_STEP = 4, 20
_NOTABLE_SECONDS = 0.05
_BUDGETS = (0.1, 0.05, 0.02)
#: A budget fits if it leaves the links this share of the computing time.
_FITS = 0.2
_COST_OF_BUDGET = "In short runs on 2%, small networks lose under half a point on average, and ResNet-20 about two."
_COST_OF_DELAY = "That has cost a perceptron about two points in a short run."


class LinkAdvice:
    def __init__(self, channel: Channel, rule: Rule) -> None:
        self._channel = channel
        self._rule = rule
        #: The step, the time and the seconds waited at which the timing began.
        self._mark: tuple[int, float, float] | None = None
        self._has_spoken = False

    def begin_step(self, step: int) -> None:
        """Every process must call it."""
        channel = self._channel
        if channel.size == 1 or not self._rule.algorithm.pools_gradients:
            return
        if self._mark is None and _FIRST_STEP <= step < _LAST_STEP:
            self._mark = step, time.perf_counter(), channel.seconds_waited
        if step != _LAST_STEP:
            return
        own = None
        if self._mark is not None:
            (first, began, waited), self._mark = self._mark, None
            own = [each / (step - first) for each in (channel.seconds_waited - waited, time.perf_counter() - began)]
        # All wait for the slowest machine, and that one waits only for the links.
        waited, seconds = min(filter(None, channel.all_gather("control", own)), default=(0.0, 0.0))
        if waited > max(seconds / 2, _NOTABLE_SECONDS) and not self._has_spoken:
            self._has_spoken = True
            remedy = self._remedy((seconds - waited) / waited)
            rank_zero_info(f"The links take {waited / seconds:.0%} of a step's {seconds:.2g} s. {remedy}")

    def _remedy(self, computing_per_waiting: float) -> str:
        setup, settings = self._rule.setup, self._rule.algorithm.settings()
        if setup.optimizer.is_manual or settings.get("delay") or (setup.names_graph and not hubs_of(setup.topology)):
            return "Larger batches would need fewer steps, and so fewer sums."
        if budget := settings.get("budget"):
            return f"With 'auto:budget={budget:g},delay=1' a sum would travel during the next step. {_COST_OF_DELAY}"
        budget = next((each for each in _BUDGETS if each <= _FITS * computing_per_waiting), _BUDGETS[-1])
        return f"algorithm='auto:budget={budget:g}' would send {budget:.0%} of the bytes. {_COST_OF_BUDGET}"
