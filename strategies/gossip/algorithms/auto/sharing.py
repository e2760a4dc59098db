"""`auto` where no graph is named: every link may be used, so nothing needs correcting."""

from dataclasses import asdict
from typing import Any

from litflock.strategies.gossip.algorithms.auto.choice import CORRECTIONS, SHARED, Choice, Options
from litflock.strategies.gossip.algorithms.base import Setup
from litflock.strategies.gossip.algorithms.gradient_all_reduce import GradientAllReduce


def may_share(run: Setup, options: Options) -> bool:
    """Whether the user has asked for nothing that only gossip along a graph has."""
    has_options = options.rule or options.compression or options.group or options.bits
    turns_off = not all(getattr(options, name) for name in CORRECTIONS if name != "site_weights")
    wants_gossip = (
        run.names_graph
        or has_options
        or turns_off
        or run.local_steps > 1
        or run.averaging_rate != 1
        or run.narrows_messages
        or run.max_staleness
    )
    return not (wants_gossip or (run.is_private and run.optimizer.is_manual))


class SharedGradient(GradientAllReduce):
    """The shared gradient, under the name and with the stored settings of `auto`."""

    name = "auto"

    def __init__(self, run: Setup, counts_samples: bool) -> None:
        self._run = run
        self._counts_samples = counts_samples
        self.choice = Choice(
            rule=SHARED,
            gain=1.0,
            damping=0.0,
            period=1,
            second_moment=False,
            batch_norm=bool(run.batch_norms) or run.has_untracked_batch_norm,
            fix_batch_norm_at=None,
            clipping=False,
            site_weights=self._weights_for(run),
        )

    def settings(self) -> dict[str, Any]:
        stored = (self._run.resumed_settings or {}).get("choice")
        return {"site_weights": self._counts_samples, "choice": stored or asdict(self.choice)}

    def announcement(self) -> str | None:
        nodes = self._run.topology.nodes
        if nodes == 1:
            return None
        parts = [
            f"one sum of {self._run.parameters:,} values a step",
            *["two small ones for each BatchNorm layer"] * self.choice.batch_norm,
            *["sites weighted by their samples"] * bool(self.choice.site_weights),
        ]
        return f"auto chose a shared gradient for the {nodes} nodes, since no graph is named, with {', '.join(parts)}."

    def _weights_for(self, run: Setup) -> list[float] | None:
        return run.site_weights if self._counts_samples else None
