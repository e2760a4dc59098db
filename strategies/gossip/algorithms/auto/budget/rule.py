"""One step under a budget: add the gradient to the residual, sum the tiles that are due, and decode them."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litflock.common.errors import UsageError
from litflock.strategies.gossip.algorithms.auto.budget.account import Account
from litflock.strategies.gossip.algorithms.auto.budget.code import Code
from litflock.strategies.gossip.algorithms.auto.budget.coded_sum import CodedSum, Notes, Result, header_bytes
from litflock.strategies.gossip.algorithms.auto.budget.schedule import Plan
from litflock.strategies.gossip.algorithms.auto.budget.tiles import FEWEST_BITS, bytes_of
from litflock.strategies.gossip.algorithms.auto.choice import Options
from litflock.strategies.gossip.algorithms.auto.decision import Decision, hubs_of
from litflock.strategies.gossip.algorithms.auto.sharing import SharedGradient
from litflock.strategies.gossip.algorithms.base import Setup, Step
from litflock.strategies.gossip.algorithms.gradient_all_reduce import STEPS_PER_CHECK
from litflock.strategies.gossip.algorithms.links import Party
from litflock.strategies.gossip.graphs import Topology

#: Each of a BatchNorm layer's two sums has two numbers for each channel, and two more.
_BYTES_OF_A_STATISTIC = 8


@dataclass
class _Exchange:
    """The sums of one step, of which each part of the model has its own."""

    plans: list[Plan]
    check: int
    sums: list[CodedSum] = field(default_factory=list)


class BudgetedGradient(SharedGradient):
    """The shared gradient on `budget` of its bytes. With a `delay`, a gradient travels during the next step."""

    needs_own_gradients = True

    def __init__(self, run: Setup, options: Options, decision: Decision) -> None:
        super().__init__(run, options, decision)
        assert options.budget is not None
        self._budget = float(options.budget)
        self._delay = int(options.delay)
        self._is_stepping = False
        # Where only some sites listen, the others reach each other through those.
        self._has_hubs = 0 < len(hubs_of(run.topology)) < run.topology.nodes

    def setup(self, run: Setup) -> Topology:
        topology = self.regroup(run)
        if self._nodes > 1:
            self._account.refuse_unless_met(self._statistics_bytes(run))
        return topology

    def regroup(self, run: Setup) -> Topology:
        topology = super().setup(run)
        self._plain = run.parameters * max(4, run.value_bytes)
        self._sizes = [math.prod(shape) for shape in run.shapes]
        self._code = Code(
            run.shapes,
            int(self._budget * self._plain) - self._statistics_bytes(run),
            is_adaptive=not run.optimizer.is_sgd,
        )
        #: The nodes that were heard last. Some may be lost before the run regroups.
        self._among = list(range(self._nodes))
        self._hubs = hubs_of(run.topology) if self._has_hubs else []
        least = len(self._servers()) * (self._header_bytes() + int(bytes_of(np.array(FEWEST_BITS))))
        self._account = Account(self._budget, self._plain, least, self._statistics_bytes(run), self._delay)
        self._exchange: _Exchange | None = None
        return topology

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "budget": self._budget, "delay": self._delay}

    def announcement(self) -> str | None:
        if (nodes := self._nodes) == 1:
            return None
        servers = len(self._servers())
        costs = self._costs(2, (servers + nodes - 2) * self._account.income // servers)
        how = f"on {100 * self._budget:g}% of its bytes" + ", one step late" * self._delay
        return f"auto chose a shared gradient for the {nodes} nodes, {how}. {costs}"

    def start(self, step: Step) -> None:
        self._code.start(step)
        self._account.start(step)
        if self._delay:
            step.state["was_used"] = step.x.new_zeros(len(step.links.nodes), len(self._sizes), dtype=torch.bool)
            step.state["was_finite"] = step.x.new_ones(len(step.links.nodes), dtype=torch.bool)

    def restart(self, step: Step) -> None:
        self._clear(step)

    # Before and during the backward pass

    def gradient_point(self, step: Step) -> Tensor | None:
        """A late gradient is taken where the weights will be, if they move as they did last."""
        return None if (move := step.shared.get("last_move")) is None else step.x + move

    @contextmanager
    def training_pass(self, step: Step) -> Iterator[bool]:
        yield False
        self._account.note_other_sums(step)

    def early_parts(self) -> Sequence[range]:
        parts = self._code.parts
        return parts if len(self._among) > 1 and (self._delay or len(parts) > 1) else ()

    def before_last_pass(self, step: Step) -> None:
        if self._delay and len(self._among) > 1:
            self._send_last_gradient(step)

    def pool_early(self, step: Step, gradients: Sequence[Tensor]) -> None:
        if self._delay:
            self._serve()
            return
        rows = [each.reshape(1, -1) for each in gradients]
        if is_finite := self._add(step, self._unsent_parts()[0], rows):
            torch._foreach_zero_(list(gradients))
        self._serve()
        self._send(step, np.ones((1, len(rows)), dtype=np.bool_), is_finite)

    # After it

    def pool_gradients(self, step: Step) -> None:
        if len(self._among) == 1:
            return
        if self._is_stepping:
            raise UsageError(
                "The optimizer asks for a second gradient within its step, as LBFGS does. A budget sends part of a "
                "gradient later, and would mix the two up. Use another optimizer, or leave the budget out."
            )
        is_used = np.array(step.groups.has_grad)
        gradients = (step.grad.clone() if self._delay else step.grad).split(self._sizes, dim=1)
        if self._delay:
            self._send_last_gradient(step)
            self._receive(step)
            step.state["was_used"].copy_(torch.from_numpy(is_used))
            step.state["was_finite"].fill_(self._add(step, range(len(gradients)), gradients))
            return
        unsent = self._unsent_parts()
        for part in self._code.parts:
            # A part that has gone early holds only what the backward pass has added since.
            is_finite = self._add(step, part, gradients[part.start : part.stop])
            if part in unsent:
                self._serve()
                self._send(step, is_used[:, part.start : part.stop], is_finite)
        self._receive(step)

    def update(self, step: Step) -> None:
        before = step.x[0].clone() if self._delay and len(self._among) > 1 else None
        self._is_stepping = True
        step.local_step()
        self._is_stepping = False
        if before is None:
            step.shared.pop("last_move", None)
        else:
            step.shared["last_move"] = before.neg_().add_(step.x[0])
        if len(self._among) > 1:
            self._keep_together(step)
        self._account.note_other_sums(step)

    # The exchange

    def _add(self, step: Step, part: range, gradients: Sequence[Tensor]) -> bool:
        """Returns whether they are finite. Otherwise they are left out."""
        largest = float(torch.stack([end for each in gradients if each.numel() for end in each.aminmax()]).abs().max())
        if 0 < largest < math.inf:
            self._code.add(step, part, gradients, self._shares(step))
        return math.isfinite(largest)

    def _unsent_parts(self) -> list[range]:
        return self._code.parts[len(self._exchange.sums) if self._exchange else 0 :]

    def _send_last_gradient(self, step: Step) -> None:
        if self._exchange is None:
            was_used, was_finite = step.state["was_used"].cpu().numpy(), bool(step.state["was_finite"].all())
            for part in self._code.parts:
                self._send(step, was_used[:, part.start : part.stop], was_finite)

    def _send(self, step: Step, is_used: np.ndarray, is_finite: bool) -> None:
        """Start the sum of the next part."""
        party = Party(self._among, self._servers())
        if self._exchange is None:
            available = self._account.available(step)
            if "apart" in step.shared:
                available = min(available, self._account.income // 2)
            size = max(0, available // len(party.servers) - self._header_bytes())
            self._exchange = _Exchange(*self._code.plans(step, len(party.servers), size))
        exchange = self._exchange
        plan = exchange.plans[len(exchange.sums)]
        notes = Notes(is_used=is_used, is_finite=is_finite, other_bytes=self._account.report(step))
        values = self._code.due(step, self._unsent_parts()[0], plan)
        exchange.sums.append(CodedSum(step.links, party, values, plan.bits, exchange.check, notes))

    def _serve(self) -> None:
        """Nodes must start and await their messages in one order, whether they are early or not."""
        for each in self._exchange.sums if self._exchange else ():
            each.serve()

    def _receive(self, step: Step) -> None:
        """Leave the sum in `step.grad`. The earlier parts are decoded while the last is under way."""
        exchange, results, is_used = self._exchange, [], np.zeros(len(self._sizes), dtype=np.bool_)
        assert exchange is not None
        self._serve()
        for part, plan, under_way in zip(self._code.parts, exchange.plans, exchange.sums, strict=True):
            results.append(result := under_way.finish())
            self._code.settle(step, part, plan, result, self._shares(step))
            is_used[part.start : part.stop] = result.notes.is_used
        coded = self._header_bytes() + sum(int(bytes_of(plan.bits).sum()) for plan in exchange.plans)
        self._exchange = None
        self._account.end_step(step, len(self._servers()) * coded, sum(each.notes.other_bytes for each in results))
        if not all(each.is_whole for each in results):
            self._drop_step(step, results)
            is_used[:] = False
        elif not all(each.notes.is_finite for each in results):
            # As in a plain sum, all nodes see it, and then stop or lower their loss scale.
            self._clear(step)
            step.grad.fill_(math.nan)
        else:
            self._code.end_step(step)
        for flags in step.groups.has_grad:
            flags[:] = is_used.tolist()

    def _drop_step(self, step: Step, results: list[Result]) -> None:
        """All nodes that go on do so alike, and their optimizers skip the step."""
        step.grad.zero_()
        if (living := results[-1].living) == self._among:
            warnings.warn(
                "The nodes did not agree on a coded gradient, so they skip the step and learn the code anew.",
                stacklevel=1,
            )
            self._code.start(step)
        self._among = living
        self._clear(step)

    def _clear(self, step: Step) -> None:
        self._code.clear(step)
        if self._delay:
            step.state["was_used"].fill_(False)
            step.state["was_finite"].fill_(True)

    def _keep_together(self, step: Step) -> None:
        """The mean of the weights is sent whole, so the nodes first save up for it."""
        if "apart" not in step.shared and step.index % STEPS_PER_CHECK == 0 and self._are_apart(step):
            warnings.warn(
                "Something other than the shared gradient moves each node's weights in its own way, as a hook that "
                "reads the batch may. The nodes now save half of the budget until they can take the mean of those.",
                stacklevel=1,
            )
            step.shared["apart"] = torch.tensor(True)
        if "apart" in step.shared and self._account.available(step) >= self._plain + 2 * self._account.income:
            self._account.note_other_sums(step)
            step.x.copy_(self._mean(step, step.x)[0])
            self._account.pay(step, step.links.take_summed_bytes())
            del step.shared["apart"]

    def _shares(self, step: Step) -> Tensor:
        weights = np.array(self._site_weights or [1.0] * self._nodes)
        return torch.from_numpy(weights / weights[self._among].sum()).to(step.state["residual"])[step.links.nodes]

    def _servers(self) -> list[int]:
        return [node for node in self._hubs if node in self._among] or self._among

    def _header_bytes(self) -> int:
        return sum(header_bytes(len(part), len(self._servers())) for part in self._code.parts)

    def _statistics_bytes(self, run: Setup) -> int:
        layers = () if self.uses_reference_batch else run.batch_norms
        return sum(2 * (2 * layer.channels + 2) * _BYTES_OF_A_STATISTIC for layer in layers)
