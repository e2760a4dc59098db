"""RelaySGD (Vogels, He, Koloskova, Karimireddy, Lin, Stich and Jaggi, NeurIPS 2021)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from litflock.strategies.gossip.algorithms.base import Algorithm, Setup, Step, Suits
from litflock.strategies.gossip.algorithms.compression import build_codec
from litflock.strategies.gossip.graphs import Topology
from litflock.strategies.gossip.graphs.spanning import SpanningTree

# From this length on, a call per link costs a CPU less than a second pass over all links.
_LONG_ROW = 2**15


class Relay(Algorithm):
    """Passes sums of models along a spanning tree, so that every node gets the exact average of delayed models.

    Skew between nodes does not pull them apart, which makes this the rule for skewed data. With local update u:

        h = x + u
        M_ij = h_i + Σ_{k≠j} M_ki     node i sends this to j, from the last step's messages
        x_i = (h_i + Σ_j M_ji) / n_i  n_i being the number of models in that sum

    The delay damps every step, so the learning rate must be several times all-reduce's on a long tree.

    Departures from the paper: the counts n follow from the tree and are not sent, and messages can be compressed.

    >>> rule = Relay(compression="sparse", group=16)

    Args:
        compression: Send each message as its coded difference from the one that the receiver holds:
            "sparse" (the largest value of each `group`) or "quantized" (`bits` bits a value).
    """

    name = "relay"
    needs_gradients = False
    suits = Suits(directed=False, time_varying=False, averaging_rate=False)

    def __init__(self, compression: str | None = None, group: int | None = None, bits: int | None = None) -> None:
        self.codec = build_codec(compression, among=("sparse", "quantized"), group=group, bits=bits)

    def setup(self, run: Setup) -> Topology:
        self._tree = SpanningTree(super().setup(run))
        return self._tree.topology

    def settings(self) -> dict[str, Any]:
        return self.codec.settings() if self.codec else {"compression": None}

    def start(self, step: Step) -> None:
        links = step.links
        own = step.x[links.owner]
        step.state["exchanges"] = torch.zeros(len(step.x), dtype=torch.int64)
        if self.codec is None:
            step.link_state["received"] = own.zero_()
        else:
            # All nodes are equal, so both ends know the sums in advance, and only changes ever need coding.
            behind = self._tree.behind(links.nodes[links.owner].cpu().numpy(), links.peer.cpu().numpy())
            senders = own.new_tensor(behind).unsqueeze(1)
            step.link_state.update(sent=own * senders, received=own * (self._tree.topology.nodes - senders))
            step.state["exchanges"] += self._tree.diameter
        step.state["total"] = _sum_by_node(step.link_state["received"], step)

    def update(self, step: Step) -> None:
        step.local_step()
        state, link_state = step.state, step.link_state
        messages = _messages(state["total"].add_(step.x), link_state["received"], step)
        if self.codec is None:
            link_state["received"] = step.links.swap(messages)
        else:
            payload = self.codec.encode(messages.sub_(link_state["sent"]))
            self.codec.add_decoded(link_state["sent"], payload)
            self.codec.add_decoded(link_state["received"], step.links.swap(payload))
        state["total"] = _sum_by_node(link_state["received"], step)
        step.x.add_(state["total"]).mul_(self._shares(state["exchanges"].add_(1), step))

    def final_round(self, step: Step) -> None:
        """Relay the final models, uncompressed. All hold the exact average once they have crossed the tree."""
        state = step.state
        if "final" not in state:
            state.update(
                final=step.x.clone(), final_total=step.x.clone(), final_received=step.x[step.links.owner].zero_()
            )
            state["exchanges"] = torch.zeros_like(state["exchanges"])
        if int(state["exchanges"][0]) < self._tree.diameter:
            state["final_received"] = step.links.swap(_messages(state["final_total"], state["final_received"], step))
            state["final_total"] = _sum_by_node(state["final_received"], step).add_(state["final"])
            torch.mul(state["final_total"], self._shares(state["exchanges"].add_(1), step), out=step.x)

    def _shares(self, exchanges: Tensor, step: Step) -> Tensor:
        """1/n for each node held, as [k, 1]."""
        return step.x.new_tensor(1 / self._tree.reach(int(exchanges[0])))[step.links.nodes].unsqueeze(1)


def _messages(total: Tensor, received: Tensor, step: Step) -> Tensor:
    """For each link, its node's total less what came in over that link."""
    if not total.is_cpu or total.shape[1] < _LONG_ROW:
        return total.index_select(0, step.links.owner).sub_(received)
    messages = torch.empty_like(received)
    for owner, came_in, message in zip(step.links.owner.tolist(), received, messages, strict=True):
        torch.sub(total[owner], came_in, out=message)
    return messages


def _sum_by_node(per_link: Tensor, step: Step) -> Tensor:
    # One pass, and unlike `index_add_` in a fixed order on a GPU.
    owner = step.links.owner
    starts = torch.searchsorted(owner, torch.arange(len(step.x), device=owner.device))
    return embedding_bag(torch.arange(len(owner), device=owner.device), per_link, starts, mode="sum")
