"""Keeps a run's bytes within its budget. Every size here is that of a message which is summed over the nodes."""

import math

import torch

from litflock.common.errors import UsageError
from litflock.strategies.gossip.algorithms.auto.budget.coded_sum import noted_size
from litflock.strategies.gossip.algorithms.base import Step

#: The sum by which the nodes see whether they are still equal.
_CHECK_BYTES = 24


class Account:
    """Each step earns `share` of `plain` bytes. The other sums are paid for first, and what is not spent is saved.

    Args:
        least: The smallest coded message that carries any values.
        other: What the step's other sums are expected to take. They are counted as they are made.
        delay: By how many steps the message leaves before those are made.
    """

    def __init__(self, share: float, plain: int, least: int, other: int, delay: int) -> None:
        self._delay = delay
        self._share = share
        self._plain = plain
        self._least = least
        self._other = other
        self.income = int(share * plain)

    def refuse_unless_met(self, other: int) -> None:
        if (needed := self._least + noted_size(other + _CHECK_BYTES)) <= self.income:
            return
        least = _rounded_up((needed + 1) / self._plain)
        cause = f", of which {other:,} are for pooling BatchNorm and other buffers" if other else ""
        remedy = f"The least that can is budget={least:g}" if least <= 1 else "The model is too small for any budget"
        raise UsageError(
            f"A budget of {self._share:g} cannot be met, since it allows {self.income:,} bytes a step and {needed:,} "
            f"are needed{cause}. {remedy}."
        )

    def start(self, step: Step) -> None:
        step.shared["account/savings"] = torch.tensor(0, device="cpu")
        step.shared["account/other"] = torch.tensor(self._other, device="cpu")
        step.state["unreported"] = torch.zeros(len(step.links.nodes), dtype=torch.int64, device=step.x.device)

    def note_other_sums(self, step: Step) -> None:
        if size := step.links.take_summed_bytes():
            step.state["unreported"] += size

    def report(self, step: Step) -> int:
        """The other sums since the last report. A node that skips a layer counts fewer, so all must hear of them."""
        size = int(step.state["unreported"].max()) + step.links.take_summed_bytes()
        step.state["unreported"].zero_()
        return size

    def available(self, step: Step) -> int:
        """For this step's message. What the other sums may take before they are reported is held back."""
        unexpected = max(0, int(step.shared["account/other"]) - self._other)
        held_back = noted_size(self._other) * (1 + self._delay) + 2 * unexpected + _CHECK_BYTES
        return int(step.shared["account/savings"]) + self.income - held_back

    def pay(self, step: Step, size: int) -> None:
        step.shared["account/savings"] = step.shared["account/savings"].cpu() - size

    def end_step(self, step: Step, coded: int, other: int) -> None:
        self.pay(step, coded + other - self.income)
        # A single large sum, such as a buffer's first value, is paid off over the next steps.
        if (lasting := min(other, int(step.shared["account/other"]))) + self._least > self.income:
            self.refuse_unless_met(lasting)
        step.shared["account/other"] = torch.tensor(other, device="cpu")


def _rounded_up(share: float) -> float:
    """To two digits."""
    unit = 10.0 ** (math.floor(math.log10(share)) - 1)
    return float(f"{math.ceil(share / unit) * unit:.2g}")
