"""What `litflock train` does for `--strategy gossip` alone."""

from datetime import timedelta
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from litflock.common.errors import UsageError
from litflock.common.options import split_options
from litflock.datamodules.base import ImageDataModule
from litflock.datamodules.partitioned import PartitionedDataModule
from litflock.outputs.terminal import warn
from litflock.runs.config import RunConfig
from litflock.runs.data import class_names, own_node_count, partitioned, saved_node_count
from litflock.runs.history import ACCURACY_KEYS, History, first_of
from litflock.strategies.gossip.algorithms import algorithm_entry, build_algorithm
from litflock.strategies.gossip.algorithms.federated.topologies import RandomPairs, Unlinked
from litflock.strategies.gossip.graphs import GRAPHS, Topology
from litflock.strategies.gossip.net.roster.cards import read_key
from litflock.strategies.gossip.net.roster.folder import Roster

#: A denser graph is recorded without its links.
MAX_RECORDED_LINKS = 10_000


def split_among_nodes(config: RunConfig, data: LightningDataModule, processes: int) -> tuple[Any, RunConfig]:
    """Give each node its shard. Also returns the settings with the number of nodes and the partition settled."""
    split = config.split
    if config.is_site and config.site.key is None:
        raise UsageError("A site of a roster needs its key. Pass --key, the NAME.key that `litflock keygen` wrote.")
    if config.is_site and not (split.partition or split.alpha or split.nodes):
        return data, config
    if config.is_site:
        # A drill on one machine, in which each site takes one part of the same data.
        config = config.with_defaults(nodes=len(Roster(str(config.site.roster), str(config.site.key)).cards))
    wants_partition = split.partition or split.alpha or isinstance(data, ImageDataModule)
    own_nodes = None if wants_partition else own_node_count(data)
    if config.gossip.split_evaluation and own_nodes:
        warn(
            "This command ignores --split_evaluation: the data is split by node already. Give it a `val` for each site."
        )
    wants_partition = wants_partition or (config.gossip.split_evaluation and not own_nodes)
    graph = split_options(config.gossip.graph or "")[0]
    implied = own_nodes or saved_node_count(split.partition) or (GRAPHS[graph].nodes if graph in GRAPHS else None)
    config = config.with_defaults(nodes=implied or processes)
    if own_nodes not in (None, nodes := config.split.nodes):
        raise UsageError(f"The data is split among {own_nodes} nodes, not {nodes}. Pass --nodes {own_nodes}.")
    if split.nodes is None and nodes == 1:
        warn("Gossip with one node trains one plain model, and has nothing to split or to mix. Pass --nodes.")
    config.check_processes(processes)
    if not wants_partition:
        return data, config
    shards, split = partitioned(data, config.split, config.job.seed, split_evaluation=config.gossip.split_evaluation)
    shards.train_dataloader()
    return shards, config.replace(**split.settings())


def build_strategy(config: RunConfig) -> Any:
    from litflock.strategies import GossipStrategy

    arguments, nodes = config.gossip.settings() | config.resilience.settings(), config.split.nodes or 1
    del arguments["split_evaluation"]
    name, options = split_options(arguments.pop("algorithm"))
    momentum_option = algorithm_entry(name).momentum_option
    if momentum_option and config.optimization.momentum is not None:
        options[momentum_option] = config.optimization.momentum
    if (scaling := arguments.pop("scaling")) is not None:
        options["scaling"] = scaling
    graph, rule = arguments.pop("graph"), build_algorithm(name, **options)
    arguments |= config.site.settings() | {"timeout": timedelta(seconds=config.job.timeout)}
    return GossipStrategy(None if config.is_site else nodes, graph, rule, **arguments)


def nodes_at_a_time(config: RunConfig, processes: int) -> float:
    """How many nodes a process computes in one step, on average."""
    if config.job.strategy != "gossip" or config.is_site:
        return 1.0
    return max(1.0, round((config.split.nodes or 1) * config.gossip.participation) / processes)


def site_name(config: RunConfig) -> str:
    return read_key(str(config.site.key)).card.name


def uses_graph(strategy: Any) -> bool:
    """Whether the rule talks over the graph that it was given. It is known once `fit` has begun."""
    has_own_links = isinstance(strategy.topology, Unlinked | RandomPairs) or "all-reduce" in strategy.algorithm.name
    return not (has_own_links or strategy.shares_gradient)


def results(
    config: RunConfig, trainer: Trainer, module: LightningModule, data: LightningDataModule, history: History
) -> dict[str, Any]:
    """Called on every rank after `fit`."""
    strategy: Any = trainer.strategy
    before = history.latest.get("node_accuracy")
    site = config.is_site and {
        "name": site_name(config),
        "bytes_by_tag": strategy.bytes_by_tag,
        "link_seconds": strategy.link_seconds,
    }
    return {
        **({"site": site} if site else {}),
        "node_accuracy": before,
        "node_accuracy_final": _evaluate(trainer, module, data) if before and config.gossip.final_rounds else before,
        "bytes_sent": list(strategy.bytes_sent),
        "bytes_sent_final": list(strategy.bytes_sent_final),
        "bytes_sent_by_server": strategy.bytes_sent_by_server or None,
        "node_names": strategy.site_names or _names(data, strategy.nodes),
        "absences": strategy.absences,
        "fused": strategy.fused,
        "algorithm_settings": strategy.algorithm.settings(),
        "graph": _no_graph(strategy.nodes) if strategy.shares_gradient else _describe(strategy.topology),
        "partition": _class_counts(data),
    }


def _evaluate(trainer: Trainer, module: LightningModule, data: LightningDataModule) -> list[float] | None:
    """Each node's accuracy as it stands."""
    trainer.validate(module, datamodule=data, verbose=False)
    return first_of(trainer.strategy.node_metrics, ACCURACY_KEYS)  # type: ignore[attr-defined]


def _names(data: LightningDataModule, nodes: int) -> list[str] | None:
    """The sites' names, where the data has any but their numbers."""
    names = [str(name) for name in getattr(data, "node_names", None) or ()]
    return names if len(names) == nodes and names != [str(node) for node in range(nodes)] else None


def _describe(topology: Topology) -> dict[str, Any]:
    """Every link that one period uses, as [sender, receiver]."""
    weights: Any = sum(abs(topology.matrix(index)) for index in range(topology.period or 16))
    receivers, senders = weights.nonzero()
    links = np.stack([senders, receivers], axis=1)[senders != receivers]
    return {
        "name": topology.name,
        "nodes": topology.nodes,
        "period": topology.period,
        "spectral_gap": float(topology.spectral_gap),
        "links": sorted(links.tolist()) if len(links) <= MAX_RECORDED_LINKS else None,
    }


def _no_graph(nodes: int) -> dict[str, Any]:
    return {"name": "none", "nodes": nodes, "period": 1, "spectral_gap": 1.0, "links": None}


def _class_counts(data: LightningDataModule) -> dict[str, Any] | None:
    if not isinstance(data, PartitionedDataModule):
        return None
    counts = data.class_counts()
    return {"classes": class_names(data, counts.shape[1]), "class_counts": counts.tolist()}
