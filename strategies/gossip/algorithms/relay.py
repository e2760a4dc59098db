"""RelaySGD (Vogels, He, Koloskova, Karimireddy, Lin, Stich and Jaggi, NeurIPS 2021)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from litflock.strategies.gossip.algorithms.base import Algorithm, Setup, Step, Suits
from litflock.strategies.gossip.algorithms.compression import Rounded, WithExactTail, as_bytes, build_codec, from_bytes
from litflock.strategies.gossip.algorithms.precision import wide_dtype, widened
from litflock.strategies.gossip.algorithms.tree_sums import onward_messages, sum_by_node
from litflock.strategies.gossip.graphs import Topology
from litflock.strategies.gossip.graphs.spanning import SpanningTree
from litflock.strategies.gossip.graphs.topology import without_drop_out

#: The values that follow a model where it may be late or lost: its count of 1, its round, and its node's recent delay.
_TALLIES = 3
#: The exchanges over which a node averages its delay.
_DELAY_MEMORY = 32


class Relay(Algorithm):
    """Passes sums of models along a spanning tree, so that every node gets the exact average of delayed models.

    Skew between nodes does not pull them apart, which makes this the rule for skewed data. With local update u:

        h = x + u
        M_ij = h_i + Σ_{k≠j} M_ki     node i sends this to j, from the last step's messages
        x_i = (h_i + Σ_j M_ji) / n_i  n_i being the number of models in that sum

    The delay damps every step, so the learning rate must be several times all-reduce's on a long tree. The rule
    `auto` works that factor out.

    Where links drop out or hosts may fail or lag, each sum carries its count, and a node's previous model stands in
    for those that it has not heard of. Departures from the paper: elsewhere the counts follow from the tree and are
    not sent, and messages can be compressed.

    >>> rule = Relay(compression="sparse", group=16)

    Args:
        compression: Send each message as its coded difference from the one that the receiver holds:
            "sparse" (the largest value of each `group`) or "quantized" (`bits` bits a value).
    """

    name = "relay"
    needs_gradients = False
    suits = Suits(
        directed=False,
        time_varying=False,
        averaging_rate=False,
        drop_out=True,
        changing_graph=True,
        stale_messages=True,
    )
    #: Whether no node is ever left out of a sum: one not yet heard of counts as still at the start, and a link's
    #: last message stands in for one that is lost. That is always so where messages are coded.
    counts_everyone = False

    def __init__(self, compression: str | None = None, group: int | None = None, bits: int | None = None) -> None:
        self.codec = build_codec(compression, among=("sparse", "quantized"), group=group, bits=bits)

    def setup(self, run: Setup) -> Topology:
        self._graph = super().setup(run)
        self._tree = SpanningTree(without_drop_out(self._graph))
        self._is_reliable = run.is_reliable
        # A sum that is rounded to 16 bits at every link drifts. Its changes can be rounded safely.
        code = self.codec or (Rounded(run.half_dtype) if run.half_dtype else None)
        self._wire = code if code is None or run.is_reliable else WithExactTail(code, _TALLIES)
        #: Made from the links on first use.
        self._ends: tuple[np.ndarray, np.ndarray] | None = None
        self._behind: Tensor | None = None
        return self._tree.topology

    def settings(self) -> dict[str, Any]:
        return self.codec.settings() if self.codec else {"compression": None}

    def start(self, step: Step) -> None:
        self._start_sums(step, nodes_are_equal=True)

    def update(self, step: Step, rescale: float = 1.0) -> None:
        """`rescale` stretches the sums that are under way, as if their nodes had used so many times the rate."""
        self._mend_sums(step)
        sums = step.link_state["received"] if rescale == 1 else self._stretch_sums(step, rescale)
        previous = None if self._is_reliable else step.x.clone()
        step.local_step()
        own = self._with_tallies(step, step.x)
        messages = onward_messages(step.state["total"].add_(own), sums, step)
        if self._wire is None:
            self._send_whole(step, messages, stand_in=sums if self.counts_everyone else 0)
        else:
            self._send_changes(step, messages)
        self._average(step, own, previous)

    def final_round(self, step: Step) -> None:
        """Relay the final models, uncompressed. All hold the exact average once they have crossed the tree."""
        state = step.state
        if "final" not in state:
            self._mend_sums(step)
            state["final"] = self._with_tallies(step, step.x).clone()
            # Counted sums need no fresh start, since the final models push those of training out, link by link.
            if self._is_reliable:
                for each in (step.link_state["received"], state["total"], state["exchanges"]):
                    each.zero_()
        if not self._is_reliable or int(state["exchanges"][0]) < self._tree.diameter:
            sums = step.link_state["received"]
            self._send_whole(step, onward_messages(state["total"].add_(state["final"]), sums, step), stand_in=sums)
            self._average(step, state["final"].clone(), previous=None)

    def links_up(self, step: Step) -> Tensor | None:
        """Which links are up in this round, as [E, 1]. None where all always are."""
        if self._graph.period is not None or not len(step.links.owner):
            return None
        is_up = np.asarray(self._graph.matrix(step.links.round)[self._link_ends(step)]).reshape(-1, 1) != 0
        return torch.from_numpy(is_up).to(step.x.device, non_blocking=True)

    def mean_delay(self, step: Step) -> Tensor | None:
        """How many exchanges old the models have lately been, as [k, 1], where that can vary. The nodes about agree."""
        return step.state.get("mean_delay")

    def _start_sums(self, step: Step, nodes_are_equal: bool) -> None:
        own = self._with_tallies(step, step.x)[step.links.owner]
        starts_full = self._wire is not None or (self.counts_everyone and self._is_reliable)
        if starts_full:
            # Each node stands in for all that lie behind it, so that only small changes ever need coding.
            peers = own if nodes_are_equal else _swap_exactly(step, own)
            step.link_state["received"] = peers * (self._graph.nodes - self._senders(step))
            if self._wire is not None:
                step.link_state["sent"] = own * self._senders(step)
        else:
            step.link_state["received"] = own.zero_()
        step.state["total"] = sum_by_node(step.link_state["received"], step)
        if self._is_reliable:
            step.state["exchanges"] = torch.full([len(step.x)], self._tree.diameter if starts_full else 0)

    def _mend_sums(self, step: Step) -> None:
        """After a change of the graph or a resume, make both ends of each link agree again."""
        link_state = step.link_state
        if "counted" in link_state:
            # Some stored runs have this name for sums with tallies.
            link_state["received"] = link_state.pop("counted")
            step.state["total"] = sum_by_node(link_state["received"], step)
        if "received" not in link_state:
            self._start_sums(step, nodes_are_equal=False)
        elif self._wire is not None:
            # Some stored runs have 16-bit sums, or no copy of what was sent.
            is_whole = "sent" in link_state and link_state["received"].element_size() > 2
            if not is_whole or step.links.may_have_lost_changes():
                link_state["received"] = widened(link_state["received"])
                link_state["sent"] = _swap_exactly(step, link_state["received"])
                step.state["total"] = sum_by_node(link_state["received"], step)

    def _stretch_sums(self, step: Step, factor: float) -> Tensor:
        """The sums received, with each model in them `factor` times as far from the receiver's own."""
        received = step.link_state["received"]
        size = step.x.shape[1]
        counts = self._graph.nodes - self._senders(step) if self._is_reliable else received[:, size : size + 1]
        own = self._with_tallies(step, step.x).index_select(0, step.links.owner).mul_(counts)
        own[:, size:] = received[:, size:]
        sums = torch.lerp(received, own, 1 - factor, out=own)
        step.state["total"] = sum_by_node(sums, step)
        return sums

    def _with_tallies(self, step: Step, models: Tensor) -> Tensor:
        models = widened(models)
        if self._is_reliable:
            return models
        ones = models.new_ones(len(models), 1)
        delay = step.state.setdefault("delay", torch.zeros_like(ones))
        return torch.cat([models, ones, ones * step.links.round, delay], dim=1)

    def _send_whole(self, step: Step, messages: Tensor, stand_in: Tensor | float) -> None:
        received = step.links.swap(messages)
        is_up = self.links_up(step)
        step.link_state["received"] = received if is_up is None else torch.where(is_up, received, stand_in)

    def _send_changes(self, step: Step, messages: Tensor) -> None:
        assert self._wire is not None
        payload = self._wire.encode(messages.sub_(step.link_state["sent"]))
        if (is_up := self.links_up(step)) is not None:
            # Zeros are no change in every code, so this one waits until its link is up again.
            payload.mul_(is_up)
        under_way = step.links.send_changes(payload)
        self._wire.add_decoded(step.link_state["sent"], payload)
        for arrived in under_way.merge():
            self._wire.add_decoded(step.link_state["received"], arrived)

    def _average(self, step: Step, own: Tensor, previous: Tensor | None) -> None:
        """Make each model the mean of `own`, which is used up, and all that was received."""
        state = step.state
        state["total"] = sum_by_node(step.link_state["received"], step)
        sums = own.add_(state["total"])
        if self._is_reliable:
            torch.mul(sums, self._next_shares(step), out=step.x)
            return
        models, count, rounds, delays = sums.split([step.x.shape[1], *[1] * _TALLIES], dim=1)
        state["delay"].lerp_(step.links.round - rounds / count, 1 / _DELAY_MEMORY)
        state["mean_delay"] = delays / count
        if previous is not None:
            missing = (self._graph.nodes - count).clamp_(min=0)
            models.addcmul_(previous, missing)
            count.add_(missing)
        torch.div(models, count, out=step.x)

    def _next_shares(self, step: Step) -> Tensor | float:
        """Count an exchange, and return 1/n for each node held, as [k, 1] until all are equal."""
        # The count stays on the host, so that reading it never waits for a GPU.
        exchanges = step.state["exchanges"] = step.state["exchanges"].cpu() + 1
        if int(exchanges[0]) >= self._tree.diameter:
            return 1 / self._graph.nodes
        shares = torch.tensor(1 / self._tree.reach(int(exchanges[0])), dtype=wide_dtype(step.x))
        return shares.to(step.x.device, non_blocking=True)[step.links.nodes].unsqueeze(1)

    def _link_ends(self, step: Step) -> tuple[np.ndarray, np.ndarray]:
        if self._ends is None:
            senders, receivers = step.links.nodes[step.links.owner], step.links.peer
            self._ends = senders.cpu().numpy().copy(), receivers.cpu().numpy().copy()
        return self._ends

    def _senders(self, step: Step) -> Tensor:
        """[E, 1] For each link, the number of nodes on its owner's side."""
        if self._behind is None:
            behind = self._tree.behind(*self._link_ends(step))
            self._behind = torch.tensor(behind, dtype=wide_dtype(step.x), device=step.x.device).unsqueeze(1)
        return self._behind


def _swap_exactly(step: Step, rows: Tensor) -> Tensor:
    """As bytes, which `message_dtype` does not round."""
    return from_bytes(step.links.send_per_link(as_bytes(rows), tag="start").merge(), rows.dtype)
