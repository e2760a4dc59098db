"""Whether `auto` gossips, one hop a step, or shares the gradient. It gossips only where that was measured to do."""

from typing import NamedTuple

import numpy as np

from litflock.common.errors import UsageError
from litflock.strategies.gossip.algorithms.auto import choice
from litflock.strategies.gossip.algorithms.auto.choice import SHARED, SUMMED, Options
from litflock.strategies.gossip.algorithms.base import Setup
from litflock.strategies.gossip.errors import CheckpointMismatchError
from litflock.strategies.gossip.graphs import Topology
from litflock.strategies.gossip.graphs.spanning import SpanningTree
from litflock.strategies.gossip.graphs.topology import without_drop_out

# The bounds of the runs in docs/auto.md that end within two points of pooled training.
_OPTIMIZERS = ("SGD", "Adam", "AdamW")
_MOST_MATRICES = 5
_LONGEST_TREE = 31
_LARGEST_SITE_WEIGHT = 4


class Decision(NamedTuple):
    #: `SHARED`, `SUMMED`, or None for gossip.
    rule: str | None
    #: Worded to follow "since".
    reason: str


def decide(run: Setup, options: Options) -> Decision:
    stored = ((run.resumed_settings or {}).get("choice") or {}).get("rule")
    wish = _wish_for_gossip(run, options)
    if options.budget is not None:
        _refuse_budget_unless_shared(run, wish)
        return Decision(SHARED, "a budget is set")
    if stored:
        if (stored in (SHARED, SUMMED) and wish) or (stored == SHARED and run.names_graph):
            raise CheckpointMismatchError(
                "The checkpoint was written for a shared gradient, but this run names a graph or an option of gossip. "
                "Resume with the same settings, or start from its average with load_from_checkpoint."
            )
        return Decision(stored if stored in (SHARED, SUMMED) else None, "the checkpoint did")
    if wish:
        return Decision(None, wish)
    if not run.names_graph:
        return Decision(SHARED, "no graph is named")
    if doubt := _doubt_of_relaying(run):
        return Decision(SUMMED, doubt)
    return Decision(None, "that is enough for so shallow a network")


def hubs_of(graph: Topology) -> list[int]:
    """The nodes that are always linked to all others, both ways."""
    if graph.period != 1:
        return []
    links = graph.matrix(0) != 0
    return np.flatnonzero(
        (links.sum(axis=0) + links.sum(axis=1) - 2 * links.diagonal()) == 2 * graph.nodes - 2
    ).tolist()


def _refuse_budget_unless_shared(run: Setup, wish: str | None) -> None:
    graph = run.topology
    if run.optimizer.is_manual:
        raise UsageError(
            "A budget sends part of a gradient at later steps, which is wrong where manual optimization throws a "
            "gradient away. Use automatic optimization, or leave the budget out."
        )
    if wish:
        raise UsageError(f"A budget is for a shared gradient, but {wish}, which is for gossip. Leave one of them out.")
    if run.names_graph and not hubs_of(graph):
        raise UsageError(
            f"A budget needs a node that is linked to all others, and the graph {graph.name!r} has none. Name no "
            "graph, or compress what is relayed with 'auto:bits=4'."
        )


def _wish_for_gossip(run: Setup, options: Options) -> str | None:
    """What the user has asked for that only gossip has."""
    if run.is_private and run.optimizer.is_manual:
        return "manual optimization would share the gradient before Opacus has made it private"
    is_set = {
        **{name: getattr(options, name) for name in ("hops", "rule", "compression", "group", "bits")},
        "local_steps": run.local_steps > 1,
        "averaging_rate": run.averaging_rate != 1,
        "message_dtype": run.narrows_messages,
        "max_staleness": run.max_staleness,
    }
    return next((f"{name} is set" for name, value in is_set.items() if value), None)


def _doubt_of_relaying(run: Setup) -> str | None:
    graph, optimizer = without_drop_out(run.topology), run.optimizer
    if optimizer.is_manual or optimizer.has_gradient_hooks:
        return "the module's own code must see the pooled gradient"
    if choice.known_optimizer(run) not in _OPTIMIZERS or any(optimizer.dampening):
        return f"relaying is not known to suit this {optimizer.name}"
    if run.has_buffers or run.has_untracked_batch_norm:
        return "BatchNorm and other buffers must stay in step"
    if len(run.matrices) > _MOST_MATRICES:
        return "late news costs a deep network accuracy"
    if max(run.site_weights or [1]) > _LARGEST_SITE_WEIGHT:
        return "one site outweighs the others"
    if graph.period != 1 or not graph.is_symmetric:
        return "nothing can be relayed on a graph that is directed or changes"
    if graph.matrix(0).nnz == graph.nodes**2:
        return "all nodes are neighbours"
    if SpanningTree(graph).diameter > _LONGEST_TREE:
        return "relayed news would be too late on so long a tree"
    return None
