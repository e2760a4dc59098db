"""The shared gradient: one sum a step, on which every node's own optimizer steps as it would on pooled data."""

import warnings

import torch
from torch import Tensor

from litflock.common.errors import UsageError
from litflock.strategies.gossip.algorithms.base import Algorithm, Setup, Step, Suits
from litflock.strategies.gossip.algorithms.precision import wide_dtype, widest_dtype
from litflock.strategies.gossip.graphs import Topology

#: The steps between two looks at whether the nodes are still equal.
STEPS_PER_CHECK = 8
#: A difference below this share of the weights' norm is rounding.
_ROUNDING = 1e-4


class GradientAllReduce(Algorithm):
    """`g ← mean(g)` over all nodes, whatever the graph, with BatchNorm's statistics pooled too.

    The result is that of one model on all nodes' batches, with any optimizer. Sites count by their samples, and a
    parameter that no node used is left alone. Bytes are counted as for a ring all-reduce: `2(N−1)/N` models per node.

    >>> rule = GradientAllReduce()
    """

    name = "gradient-all-reduce"
    needs_gradients = False
    pools_gradients = True
    warns_of_skew = False
    suits = Suits(unbalanced=True, local_steps=False, averaging_rate=False, changing_graph=True)

    def setup(self, run: Setup) -> Topology:
        if run.is_private and run.optimizer.is_manual:
            raise UsageError(
                f"The rule {self.name!r} would share the gradients of manual optimization before Opacus has made them "
                "private. Use automatic optimization, or the rule 'auto'."
            )
        self._nodes = run.topology.nodes
        self._site_weights = self._weights_for(run)
        self._own_weights: Tensor | None = None
        self._message: Tensor | None = None
        return super().setup(run)

    def node_weights(self) -> tuple[float, ...] | None:
        return tuple(self._site_weights) if self._site_weights else None

    def pool_gradients(self, step: Step) -> None:
        if self._nodes == 1:
            return
        groups = step.groups
        mean, use = self._mean(step, step.grad, groups.gradient_flags(step.grad))
        step.grad.copy_(mean)
        if not groups.all_have_gradients:
            is_used = (use > 0).tolist()
            for flags in groups.has_grad:
                flags[:] = is_used

    def update(self, step: Step) -> None:
        step.local_step()
        is_due = step.index % STEPS_PER_CHECK == 0 or "apart" in step.shared
        if self._nodes == 1 or not is_due:
            return
        if not self._are_apart(step):
            step.shared.pop("apart", None)
            return
        warnings.warn(
            "Something other than the shared gradient moves each node's weights in its own way, as a hook that reads "
            "the batch may. Whenever that happens, the nodes take the mean of their weights.",
            stacklevel=1,
        )
        step.shared["apart"] = torch.tensor(True)
        step.x.copy_(self._mean(step, step.x)[0])

    def final_round(self, step: Step) -> None:
        """The nodes are equal already."""

    def _weights_for(self, run: Setup) -> list[float] | None:
        return run.site_weights

    def _mean(self, step: Step, *tables: Tensor) -> list[Tensor]:
        """Of each table's rows over all nodes, in one message. The weights go along, since a host may be lost."""
        if self._own_weights is None:
            weights = torch.tensor(self._site_weights or [1.0] * self._nodes, dtype=wide_dtype(step.x))
            self._own_weights = weights.to(step.x.device)[step.links.nodes].unsqueeze(1)
        weights, sizes = self._own_weights, [*(rows.shape[1] for rows in tables), 1]
        if len(tables[0]) == 1:
            # The row may stand for all nodes held.
            weights = weights.sum(0, keepdim=True)
        # It is kept from step to step, since fresh memory of a model's size is slow to get.
        if self._message is None or len(self._message) != sum(sizes):
            self._message = weights.new_empty(sum(sizes))
        *parts, total = self._message.split(sizes)
        for part, rows in zip(parts, tables, strict=True):
            if len(rows) == 1:
                torch.mul(rows[0], weights[0], out=part)
            else:
                torch.sum(rows * weights if self._site_weights else rows, 0, dtype=part.dtype, out=part)
        torch.sum(weights, 0, out=total)
        step.links.add_up(self._message)
        return [part.div_(total) for part in parts]

    def _are_apart(self, step: Step) -> bool:
        """Judged by the variance over the nodes of the sum of their weights."""
        exact = widest_dtype(step.x.device)
        sums = torch.stack([row.sum(dtype=exact) for row in step.x])
        norms = torch.linalg.vector_norm(step.x, dim=1, dtype=wide_dtype(step.x)).to(exact)
        rows = torch.stack([sums, sums**2, norms**2], dim=1).expand(len(step.links.nodes), -1)
        mean, square, scale = step.links.average(rows).tolist()
        return square - mean**2 > max(_ROUNDING, torch.finfo(step.x.dtype).eps) ** 2 * scale
