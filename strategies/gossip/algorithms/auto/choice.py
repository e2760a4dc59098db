"""What `auto` decides before the first step, and how it tells the user."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from rich.filesize import decimal

from litflock.strategies.gossip.algorithms.auto.brake import brakable, rank_for
from litflock.strategies.gossip.algorithms.auto.terms import ADAPTIVE, KNOWN
from litflock.strategies.gossip.algorithms.base import Setup
from litflock.strategies.gossip.graphs import Topology
from litflock.strategies.gossip.graphs.spanning import SpanningTree
from litflock.strategies.gossip.graphs.topology import without_drop_out

RULES = ("relay", "dsgd", "push-sum")
#: `Choice.rule` where the gradient is shared, and no models travel: by any route, or along the graph's links.
SHARED, SUMMED = "shared", "sum"
CORRECTIONS = ("gain", "damping", "brake", "second_moment", "batch_norm", "clipping", "site_weights")
_LONGEST_PERIOD = 100
#: The spectral gap below which a graph that is only mixed over lets skewed nodes part.
_QUICK_MIXING = 0.3


@dataclass(eq=False)
class Options:
    """The arguments of `Auto`."""

    rule: str | None = None
    gain: bool = True
    damping: bool = True
    second_moment: bool = True
    batch_norm: bool = True
    clipping: bool = True
    site_weights: bool = True
    compression: str | None = None
    group: int | None = None
    bits: int | None = None
    brake: bool = True
    hops: int | None = None
    #: Between models that differ, the statistics of fewer rows differ much more than the data's would.
    reference_rows: int = 24
    budget: float | None = None
    delay: int = 0
    reference_batch: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Choice:
    """Plain values, which a checkpoint keeps."""

    rule: str
    gain: float
    #: The delay in steps that the momentum is damped for.
    damping: float
    #: The exchanges between two looks at how the weight matrices move, or None where none is braked.
    brake_window: int | None = None
    #: The most directions of one matrix that are braked.
    brake_rank: int = 1
    #: The exchanges that news needs to reach every node.
    period: int
    second_moment: bool
    batch_norm: bool
    clipping: bool
    #: With a mean of 1, or None where the nodes count equally.
    site_weights: list[float] | None

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> "Choice":
        # Some stored runs name a step at which BatchNorm's statistics were to be fixed.
        return cls(**{name: value for name, value in stored.items() if name != "fix_batch_norm_at"})


def known_optimizer(run: Setup) -> str | None:
    """The optimizer's name, if `auto` can take its step."""
    optimizer = run.optimizer
    is_known = optimizer.is_stock and optimizer.name in KNOWN and max(optimizer.momentum) < 1
    return optimizer.name if is_known and not optimizer.is_manual and run.topology.nodes > 1 else None


def choose(run: Setup, options: Options, rule: str | None = None) -> Choice:
    graph = run.topology
    kind = known_optimizer(run)
    is_many = run.topology.nodes > 1
    rule = rule or options.rule or _rule_for(run, _compresses(options))
    delay, period = (
        delays(without_drop_out(graph))
        if rule == "relay" and _is_fixed_and_undirected(graph)
        else (0.0, _rounds(graph))
    )
    return Choice(
        rule=rule,
        gain=1 + delay * options.gain,
        damping=delay * run.local_steps if options.damping and kind else 0.0,
        brake_window=_brake_window(run, delay) if options.brake and options.gain and delay else None,
        brake_rank=rank_for(run.matrices, run.parameters),
        period=period,
        second_moment=options.second_moment and kind in ADAPTIVE,
        batch_norm=options.batch_norm and is_many and (bool(run.batch_norms) or run.has_untracked_batch_norm),
        clipping=options.clipping and is_many and not run.optimizer.is_manual,
        site_weights=run.site_weights if options.site_weights else None,
    )


def regrouped(chosen: Choice, run: Setup, options: Options) -> Choice:
    """The same rule and corrections, for another graph and other sites."""
    fresh = choose(run, options, chosen.rule)
    return replace(chosen, gain=fresh.gain, damping=fresh.damping, period=fresh.period, site_weights=fresh.site_weights)


def _brake_window(run: Setup, delay: float) -> int | None:
    """The longest delay and the momentum's memory: noise and swings both turn within that time."""
    if not brakable(run.matrices, run.parameters):
        return None
    memory = 1 / max(1 - run.optimizer.momentum_decay, 1 / _LONGEST_PERIOD)
    return math.ceil(delay + run.max_staleness + memory / run.local_steps)


def announcement(choice: Choice, run: Setup, reason: str) -> str:
    corrections = {
        f"a gain of {choice.gain:.2f} for its delay": choice.gain != 1,
        "damped momentum": choice.damping,
        "a brake on the sharpest directions": choice.brake_window,
        "a shared second moment": choice.second_moment,
        "a reference batch for BatchNorm": choice.batch_norm,
        "sites weighted by their samples": choice.site_weights,
    }
    chosen = ", ".join(words for words, is_on in corrections.items() if is_on) or "no correction"
    graph = run.topology
    return (
        f"auto chose {choice.rule} for {run.optimizer.name} on the {graph.name} of {graph.nodes}, since {reason}, with "
        f"{chosen}. An exchange takes one hop, and a model has {decimal(run.parameters * run.value_bytes)}."
    )


def obstacle(run: Setup, options: Options) -> str | None:
    """What one hop a step cannot correct in this run, and what to change."""
    graph, optimizer = run.topology, run.optimizer
    if graph.nodes == 1:
        return None
    if optimizer.is_manual:
        return "the module steps its optimizers itself. Use automatic optimization"
    if known_optimizer(run) is None:
        if optimizer.name in KNOWN:
            return (
                f"this {optimizer.name} has hooks on its step or is not torch's, so each node would step by its own "
                "skewed gradient. Use torch's plain one. A hook that comes after configure_optimizers is too late for "
                "auto to choose sums"
            )
        return (
            f"it does not know {optimizer.name}, so each node would step by its own skewed gradient. Use one of "
            f"{', '.join(KNOWN)}"
        )
    # Elsewhere the user has asked for these by name, and for no promise.
    if options.hops and run.local_steps > 1:
        return f"skewed nodes drift apart during {run.local_steps} local steps. Set local_steps=1"
    rule = options.rule or _rule_for(run, _compresses(options))
    if rule == "relay" or graph.spectral_gap >= _QUICK_MIXING:
        return None
    if not _is_fixed_and_undirected(graph):
        return (
            f"the graph {graph.name!r} is directed or changes, so nothing can be relayed, and it mixes too slowly to "
            "keep skewed nodes together. Use a fixed, undirected graph, or a quick one such as 'base-k'"
        )
    if options.hops:
        remedy = "Leave out rule=" if options.rule else "Leave averaging_rate at 1"
        return f"averaging with the neighbours mixes too slowly here to keep skewed nodes together. {remedy}"
    return None


def _compresses(options: Options) -> bool:
    return bool(options.compression or options.group or options.bits)


def _is_fixed_and_undirected(graph: Topology) -> bool:
    return without_drop_out(graph).period == 1 and graph.is_symmetric


def _rule_for(run: Setup, compresses: bool) -> str:
    graph = run.topology
    # An averaging rate asks for mixing with the neighbours, which relaying does not do.
    if not _is_fixed_and_undirected(graph) or (run.averaging_rate != 1 and not compresses):
        return "dsgd" if graph.is_doubly_stochastic else "push-sum"
    weights = graph.matrix(0)
    is_exact = graph.period == 1 and weights.nnz == graph.nodes**2 and np.allclose(weights.data, 1 / graph.nodes)
    return "dsgd" if is_exact and not compresses else "relay"


def delays(graph: Topology) -> tuple[float, int]:
    """How old the relayed models are on average, and the tree's diameter. One that is d links away is d − 1 old."""
    tree = SpanningTree(graph)
    nodes = graph.nodes
    # A link lies on the path from each node on one of its sides to each on the other.
    senders, receivers = tree.topology.matrix(0).nonzero()
    behind = tree.behind(senders[senders != receivers], receivers[senders != receivers])
    distances = int((behind * (nodes - behind)).sum())
    return (distances - nodes * (nodes - 1)) / nodes**2, max(tree.diameter, 1)


def _rounds(graph: Topology) -> int:
    """The rounds of mixing that leave 1% of a difference between nodes, in whole periods of the graph."""
    gap = graph.spectral_gap
    period = graph.period or 1
    rounds = 1 if gap >= 1 else min(np.log(0.01) / np.log1p(-max(gap, 1e-9)), _LONGEST_PERIOD)
    return int(np.ceil(rounds / period)) * period
