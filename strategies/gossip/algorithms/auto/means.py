"""Means over all nodes of values that change slowly. They travel beside the models, one link a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from litflock.strategies.gossip.algorithms.base import Step
from litflock.strategies.gossip.algorithms.compression import as_bytes, from_bytes
from litflock.strategies.gossip.algorithms.links import UnderWay
from litflock.strategies.gossip.algorithms.tree_sums import sum_by_node

#: Mixing with stale messages does not keep the sum over nodes. The error fades by this share a step.
_LEAK = 0.02
_TAG = "statistics"


@dataclass(frozen=True)
class Statistic:
    """Each node's term of a weighted mean."""

    name: str
    #: [k, M], already multiplied by `weight`.
    own: Tensor
    #: [k, 1]
    weight: Tensor | float = 1.0
    #: The type that it is sent in, where that is not its own.
    wire: torch.dtype | None = None
    #: Whether only the sum over nodes matters, so that mixing may move shares of `own` from node to node.
    is_movable: bool = False


class Means(ABC):
    """A node's estimate is `(own + others) / (weight + others' weight)`, where "others" is all that it has heard."""

    def __init__(self, nodes: int, is_reliable: bool) -> None:
        #: `is_reliable` says that every message arrives, and in its own round.
        self.is_reliable = is_reliable
        self.nodes = nodes

    def mean(self, step: Step, statistic: Statistic, out: Tensor | None = None) -> Tensor:
        others, weight = self._others(step, statistic)
        return torch.add(statistic.own, others, out=out).div_(weight + statistic.weight)

    def filled_mean(self, step: Step, statistic: Statistic, prior: Tensor) -> Tensor:
        """The mean, with `prior` in place of any nodes that are known to be missing from it."""
        return self.mean(step, statistic)

    def renew(self, step: Step, name: str) -> None:
        """The nodes' terms are about to be replaced by unrelated ones."""
        self.forget(step, name)

    def forget_all(self, step: Step) -> None:
        for key in [key for key in step.state if key.endswith("/others")]:
            self.forget(step, key.removesuffix("/others"))

    def forget(self, step: Step, name: str) -> None:
        for table in (step.state, step.link_state):
            for key in (f"{name}/others", f"{name}/weight"):
                table.pop(key, None)

    @abstractmethod
    def send(self, step: Step, statistics: Sequence[Statistic]) -> UnderWay[None]:
        """All in one message. Merging it brings the means up to date."""

    def _others(self, step: Step, statistic: Statistic) -> tuple[Tensor, Tensor]:
        name, own = statistic.name, statistic.own
        if f"{name}/others" not in step.state:
            step.state.update(
                {f"{name}/others": own.new_zeros(own.shape), f"{name}/weight": own.new_zeros(len(own), 1)}
            )
        return step.state[f"{name}/others"], step.state[f"{name}/weight"]

    def _parts(self, step: Step, statistics: Sequence[Statistic]) -> dict[str, tuple[Tensor, torch.dtype]]:
        """By their keys in the state, all that a node knows of the values and of the weights, with its wire type."""
        parts = {}
        for each in statistics:
            others, weight = self._others(step, each)
            parts[f"{each.name}/others"] = each.own + others, each.wire or others.dtype
            parts[f"{each.name}/weight"] = each.weight + weight, weight.dtype
        return parts


class RelayedMeans(Means):
    """Along a tree. Each node gets the exact mean of the others' values, as they were a few steps ago.

    Args:
        links_up: Which links are up in this round, as [E, 1], or None where all are. The others keep their message.
    """

    def __init__(self, nodes: int, is_reliable: bool, links_up: Callable[[Step], Tensor | None]) -> None:
        super().__init__(nodes, is_reliable)
        self._links_up = links_up

    def filled_mean(self, step: Step, statistic: Statistic, prior: Tensor) -> Tensor:
        others, weight = self._others(step, statistic)
        weight = weight + statistic.weight
        missing = (self.nodes - weight).clamp_(min=0)
        return (statistic.own + others + missing * prior) / (weight + missing)

    def renew(self, step: Step, name: str) -> None:
        # Where news may be late, old terms are a better stand-in than none.
        if self.is_reliable:
            self.forget(step, name)

    def send(self, step: Step, statistics: Sequence[Statistic]) -> UnderWay[None]:
        parts = self._parts(step, statistics)
        messages = []
        for key, (total, wire) in parts.items():
            message = total.index_select(0, step.links.owner)
            if key in step.link_state:
                message.sub_(step.link_state[key])
            messages.append(message.to(wire))
        under_way = step.links.send_per_link(_packed(messages), tag=_TAG)

        def merge() -> None:
            is_up = self._links_up(step)
            for key, received in zip(parts, _unpacked(under_way.merge(), messages), strict=True):
                news = received.to(step.state[key].dtype)
                step.link_state[key] = news if is_up is None else torch.where(is_up, news, step.link_state.get(key, 0))
                step.state[key] = sum_by_node(step.link_state[key], step)

        return UnderWay(merge)


class MixedMeans(Means):
    """On any graph, by dynamic average consensus. The weights are mixed too, as in push-sum."""

    def send(self, step: Step, statistics: Sequence[Statistic]) -> UnderWay[None]:
        parts = self._parts(step, statistics)
        messages = [total.to(wire) for total, wire in parts.values()]

        def decode(rows: Tensor) -> Tensor:
            return torch.cat([part.to(statistics[0].own.dtype) for part in _unpacked(rows, messages)], dim=1)

        under_way = step.links.send(_packed(messages), decode, tag=_TAG)

        def merge() -> None:
            mixed = under_way.merge().split([each.shape[1] for each in messages], dim=1)
            for key, sent, after in zip(parts, messages, mixed, strict=True):
                # The change is applied to the unrounded values, which keeps the sum over nodes.
                step.state[key].add_(after.sub_(sent))
            self._settle(step, statistics)

        return UnderWay(merge)

    def _settle(self, step: Step, statistics: Sequence[Statistic]) -> None:
        for each in statistics:
            if each.is_movable:
                # Unlike a fixed term with a correction, a mixed one can never make a variance negative.
                others = step.state[f"{each.name}/others"]
                each.own.add_(others).clamp_(min=0)
                others.zero_()
            elif not self.is_reliable:
                for part in self._others(step, each):
                    part.mul_(1 - _LEAK)


def _packed(messages: Sequence[Tensor]) -> Tensor:
    return torch.cat([as_bytes(each) for each in messages], dim=1)


def _unpacked(payload: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = payload.split([each.shape[1] * each.element_size() for each in like], dim=1)
    return [from_bytes(part, each.dtype) for part, each in zip(parts, like, strict=True)]
