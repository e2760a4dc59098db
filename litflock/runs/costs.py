"""What a run's accuracy cost in bytes, and what it would have cost in time on given links."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from litflock.config.fields import Config, flag

TARGET_KEYS = ("bytes_to_target", "modelled_seconds_to_target")


@dataclass(frozen=True, kw_only=True)
class CostConfig(Config):
    """Links to model, and an accuracy to reach. They change nothing in training, and may be chosen afterwards."""

    bandwidth_mbps: float | None = flag(None, "Each node's megabits a second, each way.", low=0, ends="()")
    delay_ms: float | None = flag(None, "One way, between any two machines.", low=0)
    server_bandwidth_mbps: float | None = flag(None, "Of a server's link. By default unlimited.", low=0, ends="()")
    step_seconds: float | None = flag(None, "What a step takes one node. By default as measured.", low=0)
    target_accuracy: float | None = flag(None, "A fraction. Report the cost of reaching it.", low=0, high=1, ends="(]")

    @property
    def models_time(self) -> bool:
        return self.replace(target_accuracy=None) != CostConfig()

    def describe(self) -> str:
        forms = {"bandwidth_mbps": "{:g} Mbit/s", "delay_ms": "{:g} ms delay", "step_seconds": "{:g} s a step"}
        forms["server_bandwidth_mbps"] = "{:g} Mbit/s at the server"
        return ", ".join(form.format(value) for name, form in forms.items() if (value := vars(self)[name]) is not None)


def scored(values: Sequence[float | None] | None) -> list[float]:
    """The nodes' values that are known. A node that sat out the latest round has None."""
    return [value for value in values or () if value is not None]


def accuracy_at(record: Mapping[str, Any]) -> float | None:
    """An epoch's accuracy: the server's model where there is one, and otherwise the mean of the nodes' own."""
    has_server = (record.get("traffic") or {}).get("server_bytes_sent")
    nodes = [] if has_server and record["consensus_accuracy"] is not None else scored(record["node_accuracy"])
    return statistics.fmean(nodes) if nodes else record["consensus_accuracy"]


def bytes_at(record: Mapping[str, Any]) -> float | None:
    """What a node, or a process of DDP, has sent by the end of an epoch."""
    return (record.get("traffic") or {}).get("link_bytes") if record["bytes_sent"] is None else record["bytes_sent"]


def with_costs(results: Mapping[str, Any], config: CostConfig) -> dict[str, Any]:
    """The results with each epoch's `modelled_seconds`, and the cost of the target. What cannot be known is None."""
    history = [{**record, "modelled_seconds": _seconds_at(record, config)} for record in results["history"]]
    costs = dict.fromkeys(TARGET_KEYS)
    if config.target_accuracy is not None:
        from litflock.strategies.gossip.transport.link_model import first_to_reach

        spent = [bytes_at(record) for record in history], [record["modelled_seconds"] for record in history]
        for key, so_far in zip(TARGET_KEYS, spent, strict=True):
            curve: Any = zip(so_far, map(accuracy_at, history), strict=True)
            costs[key] = first_to_reach(config.target_accuracy, curve)
    total = history[-1]["modelled_seconds"] if history else None
    return {**results, "modelled_seconds": total, **costs, "history": history}


def _seconds_at(record: Mapping[str, Any], config: CostConfig) -> float | None:
    if not config.models_time or not record.get("traffic"):
        return None
    from litflock.strategies.gossip.net.traffic import Traffic
    from litflock.strategies.gossip.transport.link_model import LinkModel

    links = LinkModel(
        bandwidth_mbps=config.bandwidth_mbps or math.inf,
        delay_ms=config.delay_ms or 0.0,
        server_bandwidth_mbps=config.server_bandwidth_mbps or math.inf,
    )
    computing = record["compute_seconds"] if config.step_seconds is None else record["step"] * config.step_seconds
    return links.seconds(Traffic(**record["traffic"]), computing)
