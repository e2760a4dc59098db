"""One score: `KEY` is over all sites by their samples, and `KEY_local` is this site's own."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from typing_extensions import override

from litflock.strategies.gossip.adapter import internals
from litflock.strategies.gossip.adapter.consensus import Consensus
from litflock.strategies.gossip.adapter.loaders import sample_counts
from litflock.strategies.gossip.adapter.logs import NodeLogs, decides_each_step
from litflock.strategies.gossip.net.channel import Tag
from litflock.strategies.gossip.net.living.sites import SiteEnd
from litflock.strategies.gossip.site.logbook import Key, Values
from litflock.strategies.gossip.site.nodes import Nodes
from litflock.strategies.gossip.site.store import AVERAGE_NODE

_OVER_DEVICES: dict[str, Any] = {"mean": lambda values: sum(values) / len(values), "sum": sum, "max": max, "min": min}


def agree_on_logging(trainer: Trainer, channel: SiteEnd) -> bool:
    """Whether the values of every step are gathered. Each site has callbacks of its own, but all must do the same."""
    return channel.agree("logging", decides_each_step(trainer), any)


class SiteLogs(NodeLogs):
    _channel: SiteEnd

    def __init__(
        self, trainer: Trainer, nodes: Nodes, channel: SiteEnd, node_metrics: dict[str, list[float]], per_node: bool
    ) -> None:
        super().__init__(trainer, nodes, channel, node_metrics, per_node)
        self.consensus = Consensus(trainer, nodes, _EveryDevice(channel))  # type: ignore[arg-type]
        if trainer.state.fn == "fit":
            self._decides_each_step = agree_on_logging(trainer, channel)

    @override
    def end_step(self) -> None:
        # Lightning logs the step at which it is about to stop, but the other sites may not know of that yet.
        with internals.replaced(self._trainer, "should_stop", False):
            self.avoids_waits = False
            super().end_step()

    @override
    def _gather(self, values: Values) -> Values:
        if self._channel.replicas > 1:
            by_device = [
                {Key(*key): row for key, row in each.items()}
                for each in self._channel.inside.all_gather("logs", values)
            ]
            values = {key: {node: _of_site(key, node, by_device) for node in row} for key, row in values.items()}
        return super()._gather(values)

    @override
    def _summary_of(self, key: Key, by_node: Mapping[int, float], all_nodes: bool) -> dict[str, float]:
        summary, own = super()._summary_of(key, by_node, all_nodes), self._channel.rank
        counts = sample_counts(self._trainer) if self._trainer.training and not key.name.startswith("gossip/") else None
        if AVERAGE_NODE in by_node:
            summary[""] = by_node[AVERAGE_NODE]
        elif counts and key.reduction == "mean" and by_node:
            summary[""] = sum(counts[node] * value for node, value in by_node.items()) / sum(counts[n] for n in by_node)
        return summary | ({"_local": by_node[own]} if own in by_node else {})


class _EveryDevice:
    """Gathers from each process of each site."""

    def __init__(self, channel: SiteEnd) -> None:
        self._channel = channel

    def all_gather(self, tag: Tag, value: Any) -> list[Any]:
        by_site = self._channel.all_gather(tag, self._channel.inside.all_gather(tag, value))
        return [each for of_site in by_site for each in of_site]


def _of_site(key: Key, node: int, by_device: list[Values]) -> float:
    values = [each[key][node] for each in by_device if node in each.get(key, {})]
    return values[0] if node == AVERAGE_NODE else _OVER_DEVICES[key.reduction](values)
