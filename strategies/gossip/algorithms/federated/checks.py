"""Settings that would have no effect under these rules are refused."""

from litflock.common.errors import UsageError
from litflock.strategies.gossip.algorithms.base import Setup


def refuse_drop_out(rule: str, run: Setup) -> None:
    if run.topology.period is None:
        raise UsageError(
            f"The rule {rule!r} does not use the graph, so its drop-out would have no effect. "
            "Leave the graph out. To let clients sit rounds out, use participation with a rule such as 'fedavg'."
        )


def refuse_single_steps(rule: str, run: Setup, reason: str, usual_steps: int) -> None:
    if run.local_steps == 1:
        raise UsageError(
            f"The rule {rule!r} makes no sense with local_steps=1: {reason}. "
            f"Set the length of a round, such as local_steps={usual_steps}."
        )
