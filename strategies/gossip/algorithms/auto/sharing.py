"""`auto` where it shares the gradient, so that nothing needs correcting."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np
from rich.filesize import decimal

from litflock.strategies.gossip.algorithms.auto.choice import SUMMED, Choice, Options
from litflock.strategies.gossip.algorithms.auto.decision import Decision
from litflock.strategies.gossip.algorithms.base import Setup
from litflock.strategies.gossip.algorithms.gradient_all_reduce import GradientAllReduce
from litflock.strategies.gossip.graphs.sum_trees import SumTrees, all_links
from litflock.strategies.gossip.graphs.topology import ROSTER

#: By how much a batch of the usual size may outweigh the mean site's.
_HEAVIEST_BATCH = 4


class SharedGradient(GradientAllReduce):
    """The shared gradient, under the name and with the stored settings of `auto`."""

    name = "auto"

    def __init__(self, run: Setup, options: Options, decision: Decision) -> None:
        assert decision.rule is not None
        self._run = run
        self._counts_samples = options.site_weights
        wish = options.reference_batch
        self.uses_reference_batch = options.budget is not None if wish is None else wish
        self._reason = decision.reason
        # Where all are neighbours, any route keeps to the links, and no node has to carry the others' messages.
        self.sums_along_graph = decision.rule == SUMMED and all_links(run.topology).nnz < run.topology.nodes**2
        self.choice = Choice(
            rule=decision.rule,
            gain=1.0,
            damping=0.0,
            period=1,
            second_moment=False,
            batch_norm=bool(run.batch_norms) or run.has_untracked_batch_norm,
            clipping=False,
            site_weights=self._weights_for(run),
        )

    def settings(self) -> dict[str, Any]:
        stored = (self._run.resumed_settings or {}).get("choice")
        reference = {"reference_batch": True} if self.uses_reference_batch and self.choice.batch_norm else {}
        return {"site_weights": self._counts_samples, "choice": stored or asdict(self.choice), **reference}

    def batch_multiple(self, node: int) -> int:
        """One batch that outweighs all others would make the gradient about as noisy as it is by itself."""
        weights = self.choice.site_weights
        return math.ceil(weights[node] / _HEAVIEST_BATCH) if weights and not self._run.is_private else 1

    def announcement(self) -> str | None:
        graph, size = self._run.topology, self._run.parameters * self._run.value_bytes
        if (nodes := graph.nodes) == 1:
            return None
        where, hops, most = f"for the {nodes} nodes", 2 * (nodes - 1), 2 * (nodes - 1) * size // nodes
        if self.sums_along_graph:
            trees = SumTrees(all_links(graph))
            where, hops, most = f"along the {graph.name} of {nodes}", trees.hops, int(trees.copies_sent.max()) * size
        elif graph.name == ROSTER:
            # Those that listen have a link to every other. Each adds up a part, and sends its other parts away.
            hubs = max(1, int((np.diff(graph.matrix(0).indptr) == nodes).sum())) if nodes > 2 else 1
            where, hops, most = f"for the {nodes} sites", 2, (nodes + hubs - 2) * size // hubs
        return f"auto chose a shared gradient {where}, since {self._reason}. {self._costs(hops, most)}"

    def _costs(self, hops: int, most_bytes: int) -> str:
        batch_norm = "Each BatchNorm layer adds two small sums."
        if self.uses_reference_batch:
            batch_norm = "BatchNorm takes its statistics from a reference batch, which needs no sums."
        most = max(map(self.batch_multiple, range(len(self.choice.site_weights or [1]))))
        larger = f"The largest needs {most} times the batch size, and draws that if the data is split by node."
        parts = [
            f"A step's sum takes {hops} hops, in which a node sends up to {decimal(most_bytes)}.",
            *[batch_norm] * self.choice.batch_norm,
            *["Sites count by their samples."] * bool(self.choice.site_weights),
            *[larger] * (most > 1),
        ]
        return " ".join(parts)

    def _weights_for(self, run: Setup) -> list[float] | None:
        return run.site_weights if self._counts_samples else None
