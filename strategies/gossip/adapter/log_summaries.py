"""From each node's value of a logged key to the numbers that loggers and callbacks get."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping

from litflock.strategies.gossip.site.logbook import Key
from litflock.strategies.gossip.site.store import AVERAGE_NODE


def summary_of(
    key: Key, by_node: Mapping[int, float], data_of: Callable[[int], Hashable], per_node: bool, spread: bool
) -> dict[str, float]:
    """What is logged for one key, by the ending of its name. `data_of` is equal for nodes that read the same data."""
    nodes = sorted(by_node.keys() - {AVERAGE_NODE})
    summary = {}
    if values := [by_node[node] for node in nodes]:
        mean = sum(values) / len(values)
        # Python's min and max would let the nodes' order decide whether a NaN shows.
        least, greatest = (math.nan, math.nan) if any(map(math.isnan, values)) else (min(values), max(values))
        if key.reduction == "sum":
            # Each sample counts once, however many nodes were scored on it.
            by_data = defaultdict(list)
            for node in nodes:
                by_data[data_of(node)].append(by_node[node])
            reduced = sum(sum(each) / len(each) for each in by_data.values())
        else:
            reduced = {"mean": mean, "min": least, "max": greatest}[key.reduction]
        summary = {"": reduced, "_min": least, "_max": greatest}
        if spread:
            summary["_std"] = math.hypot(*(value - mean for value in values)) / math.sqrt(len(values))
    if AVERAGE_NODE in by_node:
        summary["_consensus"] = by_node[AVERAGE_NODE]
    return summary | ({f"_node{node}": by_node[node] for node in nodes} if per_node else {})


def name_at(level: str, key: Key) -> str:
    return f"{key.name}_{level}" if key.on_step and key.on_epoch else key.name


def loader_ending(key: Key) -> str:
    return f"/dataloader_idx_{key.loader}" if key.names_loader and key.loader is not None else ""
