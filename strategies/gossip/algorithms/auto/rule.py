"""The rule that puts a carrier for the models and the corrections together."""

from dataclasses import asdict, dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from litflock.common.errors import UsageError
from litflock.common.options import checked_integer, checked_switch
from litflock.strategies.gossip.algorithms.auto import choice
from litflock.strategies.gossip.algorithms.auto.brake import Brake, brakable
from litflock.strategies.gossip.algorithms.auto.budget.rule import BudgetedGradient
from litflock.strategies.gossip.algorithms.auto.choice import Choice, Options
from litflock.strategies.gossip.algorithms.auto.clipping import PooledClipping
from litflock.strategies.gossip.algorithms.auto.decision import decide
from litflock.strategies.gossip.algorithms.auto.means import Means, MixedMeans, RelayedMeans, Statistic
from litflock.strategies.gossip.algorithms.auto.optimizer import PooledOptimizer, add_product
from litflock.strategies.gossip.algorithms.auto.second_moment import SecondMoment, is_set
from litflock.strategies.gossip.algorithms.auto.sharing import SharedGradient
from litflock.strategies.gossip.algorithms.auto.terms import ADAPTIVE
from litflock.strategies.gossip.algorithms.base import Algorithm, Setup, Step, Suits
from litflock.strategies.gossip.algorithms.dsgd import DSGD
from litflock.strategies.gossip.algorithms.precision import wide_dtype, widened
from litflock.strategies.gossip.algorithms.push_sum import PushSum
from litflock.strategies.gossip.algorithms.relay import Relay
from litflock.strategies.gossip.graphs import Topology

#: Beside 16-bit and compressed models, the second moment goes at only every so many exchanges, once it settles.
_PAUSE_FOR_HALF = 2
_PAUSE_FOR_COMPRESSED = 8
#: Rescaling takes passes over all messages, so smaller changes of the rate add up first.
_NOTABLE_CHANGE = 0.03
#: After a restart, the steps grow back over this many crossings of the tree.
_PERIODS_TO_RECOVER = 3


class _RelayOfEveryone(Relay):
    # With a gain, a mean over some nodes would overshoot, and their skews would not cancel.
    counts_everyone = True


@dataclass(eq=False)
class Auto(Options, Algorithm):
    """Takes the optimizer, rate and schedule that suit pooled data at the same global batch, and trains like it.

    With no graph named, the nodes share one gradient, and the result is pooled training's to rounding. On a graph it
    relays the models along a tree where that is known to be enough, and otherwise sums the gradient along the links.
    Each correction of relaying applies only where the run needs it, and can be turned off.

    >>> rule = Auto(site_weights=False)

    Args:
        rule: What carries the models: "relay", "dsgd" or "push-sum". By default it follows from the graph.
        gain: Lengthen each step by as much as relaying's delay shortens it.
        damping: Adapt the momentum to that delay.
        brake: Shorten the steps along the directions of each weight matrix in which that delay makes the model swing.
        second_moment: Have Adam and its kin divide by the size of the nodes' mean gradient.
        batch_norm: Normalize by the statistics of a reference batch that all nodes hold.
        clipping: Clip by the size of the nodes' mean gradient.
        site_weights: Count each node by its number of samples.
        compression: As for `Relay`, with its options `group` and `bits`.
        hops: With 1, news always travels one link a step, and a run that this cannot correct is refused.
        reference_rows: The fewest rows of the reference batch under gossip. Fewer are faster, and stand less skew.
        budget: Share the gradient on at most this share of its bytes, such as 0.02.
        delay: With 1, a budget's sum travels during the next step, and is applied then.
        reference_batch: Under a shared gradient, give BatchNorm a reference batch in place of exact statistics, which
            saves two round trips for each layer. By default only a budget does so.
    """

    name = "auto"
    needs_gradients = False
    warns_of_skew = False
    suits = Suits(unbalanced=True, changing_graph=True, stale_messages=True)

    def __post_init__(self) -> None:
        for name in choice.CORRECTIONS:
            checked_switch(name, getattr(self, name))
        checked_integer("reference_rows", self.reference_rows, 2, 4096)
        if self.hops is not None and (self.hops != 1 or isinstance(self.hops, bool)):
            raise UsageError(f"hops must be 1, not {self.hops!r}. Leave it out for as many a step as a sum needs.")
        _check_budget(self)
        if self.rule not in (None, *choice.RULES):
            raise UsageError(f"The rule 'auto' cannot build on {self.rule!r}. Choose from: {', '.join(choice.RULES)}.")
        self._relay = _RelayOfEveryone(self.compression, self.group, self.bits)
        self._shared: SharedGradient | None = None
        self._reason = ""

    def for_run(self, run: Setup) -> Algorithm:
        decision, self._shared = decide(run, self), None
        self._reason = decision.reason
        if decision.rule is None:
            return self
        self._shared = (BudgetedGradient if self.budget else SharedGradient)(run, self, decision)
        #: What was chosen for the latest run.
        self.choice = self._shared.choice
        return self._shared

    def setup(self, run: Setup) -> Topology:
        super().setup(run)
        resumed = run.resumed_settings or {}
        stored = self._stored_choice = resumed.get("choice")
        # A rule that is named is the user's own choice, and Opacus leaves manual optimization no other.
        is_asked_for = not self.hops and (self.rule or (run.is_private and run.optimizer.is_manual))
        # A run goes on as it began, unless its optimizer has changed, as by a hook that is put on its step later.
        goes_on = stored and (resumed["optimizer"] is None or choice.known_optimizer(run))
        if not (is_asked_for or goes_on) and (obstacle := choice.obstacle(run, self)):
            raise UsageError(
                f"auto takes one hop a step here, since {self._reason}, and cannot give pooled training's result, "
                f"because {obstacle}. Or leave out hops=1 and the options of gossip, and it sums the gradients "
                "exactly. With algorithm='auto:rule=relay' or 'auto:rule=dsgd' it gossips all the same."
            )
        self.choice = Choice.read(stored) if stored else choice.choose(run, self)
        # A run that began without taking the optimizer's step goes on so.
        self._kind = None if resumed and resumed["optimizer"] is None else choice.known_optimizer(run)
        self._announcement = choice.announcement(self.choice, run, self._reason)
        return self._join(run)

    def regroup(self, run: Setup) -> Topology:
        self.choice = choice.regrouped(self.choice, run, self)
        return self._join(run)

    def restart(self, step: Step) -> None:
        if self._second_moment:
            self._second_moment.restart(step)
        self._means.forget_all(step)
        self._clipping.restart(step)
        step.shared["restarted_at"] = torch.tensor(step.index)

    def _join(self, run: Setup) -> Topology:
        self._build(run)
        if objection := self._carrier.suits.objection(run):
            raise UsageError(f"The rule 'auto' builds on {self.choice.rule!r} here, which {objection}")
        if self._relay.codec and self._carrier is not self._relay:
            raise UsageError("The rule 'auto' compresses only what it relays, on a fixed, undirected graph.")
        topology = self._carrier.setup(run)
        self._tree_delay = choice.delays(topology)[0] if self._carrier is self._relay and not run.is_reliable else 0.0
        return topology

    def _build(self, run: Setup) -> None:
        chosen = self.choice
        nodes = run.topology.nodes
        kind = self._kind
        self._carrier: Algorithm = {"relay": self._relay, "dsgd": DSGD(), "push-sum": PushSum()}[chosen.rule]
        means: Means = MixedMeans(nodes, is_reliable=not run.has_faults)
        if chosen.rule == "relay":
            means = RelayedMeans(nodes, run.is_reliable, self._relay.links_up)
        self._means = means
        self._second_moment = SecondMoment(means if chosen.second_moment else None, nodes) if kind in ADAPTIVE else None
        self._optimizer = PooledOptimizer(kind, self._second_moment, means) if kind else None
        self._clipping = PooledClipping(means, chosen.period)
        self._brake = None
        if chosen.brake_window:
            # One lagging host makes the model swing, though it adds little to the mean delay that the gain follows.
            worst_gain = chosen.gain + run.max_staleness
            matrices = brakable(run.matrices, run.parameters)
            self._brake = Brake(matrices, means, chosen.brake_window, worst_gain, chosen.brake_rank)
        self.uses_reference_batch = chosen.batch_norm
        self.clips_gradients = chosen.clipping
        self._local_steps = run.local_steps
        self._decays = run.optimizer.has_weight_decay
        self._pause = _PAUSE_FOR_COMPRESSED if self._relay.codec else _PAUSE_FOR_HALF if run.half_dtype else 1
        self._own_weights: Tensor | None = None

    def settings(self) -> dict[str, Any]:
        if self._shared:
            return self._shared.settings()
        return {
            **{name: getattr(self, name) for name in ("rule", *choice.CORRECTIONS)},
            **self._relay.settings(),
            "optimizer": self._kind,
            "choice": self._stored_choice or asdict(self.choice),
        }

    def announcement(self) -> str:
        return self._announcement

    def node_weights(self) -> tuple[float, ...] | None:
        return tuple(self.choice.site_weights) if self.choice.site_weights else None

    def batch_multiple(self, node: int) -> int:
        return self._shared.batch_multiple(node) if self._shared else 1

    def start(self, step: Step) -> None:
        step.shared.clear()
        for part in (self._carrier, self._optimizer, self._brake):
            if part is not None:
                part.start(step)

    def start_round(self, step: Step) -> None:
        if "own_statistics" in step.state:
            # Some stored runs renormalized their batches. The pooled statistics are in the layers.
            del step.state["own_statistics"]
            step.state.pop("renormalization", None)
            self._means.forget(step, "moments")
        if self._local_steps > 1 and self._carrier is self._relay:
            step.state["round_start"] = step.x.clone()

    def local_update(self, step: Step) -> None:
        self._local_step(step, gain=None)

    def update(self, step: Step) -> None:
        sent = []

        def step_and_send() -> None:
            self._last_step_of_round(step)
            # They leave just before the models, so that a step waits for one round trip.
            if statistics := self._statistics(step):
                sent.append(self._means.send(step, statistics))

        carried = replace(step, local_step=step_and_send)
        if self._carrier is self._relay and self.gain:
            warming = self._warmth(step) / self._warmth(step, ago=1)
            self._relay.update(carried, rescale=_fall_of_rate(step) * warming)
        else:
            self._carrier.update(carried)
        for under_way in sent:
            under_way.merge()

    def final_round(self, step: Step) -> None:
        self._carrier.final_round(step)

    def _last_step_of_round(self, step: Step) -> None:
        gain = self.choice.gain + self._added_delay(step) if self.gain else 1
        if "round_start" not in step.state:
            self._local_step(step, gain)
        else:
            # The gain waits for the exchange, as it would multiply the drift of the local steps.
            self._local_step(step, gain=None)
            self._take(step, _undone(step, step.state["round_start"]), 1.0, gain)

    def _take(self, step: Step, move: Tensor, factor: float | Tensor, gain: float | Tensor | None) -> None:
        """Add `factor * move` to the models. Only a step that an exchange follows has a `gain`."""
        if gain is not None:
            if self._brake:
                self._brake.shorten(step, move, step.index // self._local_steps)
            factor = factor * gain * self._warmth(step)
        add_product(step.x, move, factor)

    def _warmth(self, step: Step, ago: int = 0) -> float:
        """After a restart the sums are empty, so the nodes' skews do not cancel yet. The steps grow back slowly."""
        if "restarted_at" not in step.shared:
            return 1.0
        restarted_at = step.shared["restarted_at"] = step.shared["restarted_at"].cpu()
        exchanges = max(0, (step.index - int(restarted_at)) // self._local_steps - ago)
        return min(1.0, (exchanges + 1) / (_PERIODS_TO_RECOVER * self.choice.period))

    def _added_delay(self, step: Step) -> float | Tensor:
        """By how many exchanges late and lost messages have aged the models, as [k, 1]."""
        delay = self._relay.mean_delay(step)
        return 0.0 if delay is None else (delay - self._tree_delay).clamp_(min=0)

    def _local_step(self, step: Step, gain: float | Tensor | None) -> None:
        weights = self._weights(step)
        gradient = widened(step.grad)
        if isinstance(weights, Tensor) and (self._optimizer or step.clipping):
            gradient.mul_(weights)
        if step.clipping:
            self._clipping.clip(step, gradient, step.clipping)
        if self._optimizer:
            added = self._added_delay(step) * self._local_steps if self.damping else 0
            self._take(step, *self._optimizer.move(step, gradient, self.choice.damping + added), gain)
            step.finish_own_step()
            return
        # An unknown optimizer may ignore the gradient's scale, so the weights apply to its step.
        if step.clipping:
            torch.div(gradient, weights, out=step.grad)
        is_scaled = isinstance(weights, Tensor) or (gain is not None and is_set(gain * self._warmth(step) - 1))
        before = step.x.clone() if is_scaled or (gain is not None and self._brake) else None
        step.local_step()
        if before is not None:
            self._take(step, _undone(step, before), weights, gain)

    def _statistics(self, step: Step) -> list[Statistic]:
        """What travels beside the models at this exchange."""
        statistics = self._clipping.statistics(step)
        if self._optimizer and self._decays:
            statistics.append(self._optimizer.use(step))
        exchange = step.index // self._local_steps
        if self._brake:
            statistics.append(self._brake.statistic(step))
        if self._second_moment and self.choice.second_moment:
            # Early on it remembers a third of the run, and both halves must cross the tree within that time.
            pause = min(max(exchange // (6 * self.choice.period), 1), self._pause)
            if exchange % pause == 0:
                statistics += self._second_moment.statistics(step, exchange // pause)
        return statistics

    def _weights(self, step: Step) -> Tensor | float:
        """The site weights of the nodes held, as [k, 1]."""
        if self.choice.site_weights is None:
            return 1.0
        if self._own_weights is None:
            weights = torch.tensor(self.choice.site_weights, dtype=wide_dtype(step.x), device=step.x.device)
            self._own_weights = weights[step.links.nodes].unsqueeze(1)
        return self._own_weights


def _check_budget(options: Options) -> None:
    budget, delay = options.budget, options.delay
    if budget is not None and (isinstance(budget, bool) or not isinstance(budget, Real) or not 0 < budget <= 1):
        raise UsageError(f"budget must be a share above 0 and at most 1, such as 0.02 for 2%, not {budget!r}.")
    if isinstance(delay, bool) or delay not in (0, 1):
        raise UsageError(f"delay must be 0 or 1 step, not {delay!r}.")
    if delay and budget is None:
        raise UsageError("delay needs a budget, as in 'auto:budget=0.02,delay=1'.")
    if options.reference_batch is not None:
        checked_switch("reference_batch", options.reference_batch)


def _undone(step: Step, before: Tensor) -> Tensor:
    """Put the models back, and return how they had moved."""
    move = widened(step.x) - before
    step.x.copy_(before)
    return move


def _fall_of_rate(step: Step) -> float:
    """The factor by which the learning rate has fallen since it was last reported, or 1 while that is little.

    Skewed steps cancel only if they share a rate. Without rescaling, a falling rate pushes the nodes apart. A rising
    one moves each node down its own gradient, which does no harm.
    """
    rate = sum(float(group.get("lr") or 0) for group in step.groups.settings)
    # On the host, so that reading it never waits for a GPU.
    before = step.shared["rate"] = step.shared.get("rate", torch.zeros((), dtype=torch.float64)).cpu()
    if abs(rate - float(before)) <= _NOTABLE_CHANGE * float(before):
        return 1.0
    step.shared["rate"] = torch.tensor(rate, dtype=torch.float64)
    return min(rate / float(before), 1.0) if before else 1.0
