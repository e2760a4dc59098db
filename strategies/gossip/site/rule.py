"""An update rule at work: the algorithm, joined to the nodes' rows, to its state and to the links of a graph."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from litflock.common.errors import UsageError
from litflock.common.events import StrategyEvents
from litflock.strategies.gossip.algorithms import Algorithm, Setup, Step
from litflock.strategies.gossip.algorithms.local import LocalOptimizer
from litflock.strategies.gossip.graphs import Topology
from litflock.strategies.gossip.graphs.living import living_topology
from litflock.strategies.gossip.graphs.sum_trees import all_links
from litflock.strategies.gossip.net.links import GraphLinks
from litflock.strategies.gossip.net.presence import Presence
from litflock.strategies.gossip.net.traffic import Traffic
from litflock.strategies.gossip.options import ExchangeOptions
from litflock.strategies.gossip.site.nodes import Nodes
from litflock.strategies.gossip.site.store import RuleState


class Rule:
    """To the algorithm, the living nodes are a job of their own, numbered from 0.

    Args:
        setup: That of the whole job. The fields that follow from the layout are filled in here.
        graph: The user's, before the averaging rate.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        setup: Setup,
        graph: Topology,
        nodes: Nodes,
        presence: Presence,
        options: ExchangeOptions,
        events: StrategyEvents,
    ) -> None:
        self.graph = graph
        self._nodes = nodes
        self._presence = presence
        self._options = options
        self._events = events
        #: The nodes that the algorithm is set up for.
        self.living = list(range(graph.nodes))
        self.setup = replace(setup, **nodes.columns.describe())
        self.algorithm = algorithm = algorithm.for_run(self.setup)
        #: The graph that the algorithm talks over while all nodes are there.
        self.topology = algorithm.setup(self.setup)
        if options.mix_buffers and not self.topology.is_doubly_stochastic:
            raise UsageError(f"mix_buffers needs a doubly stochastic matrix, unlike {graph.name!r}'s. Turn it off.")
        self.links = self._links_on(self.topology)
        #: What a checkpoint must share with this run to be resumed.
        self.identity = self._identify()
        self._mixed_buffers = self._buffers_to_mix()
        nodes.weights = algorithm.node_weights()
        nodes.keeps_optimizer_state = algorithm.keeps_optimizer_state or setup.has_faults
        if not algorithm.pools_gradients or setup.is_private or setup.optimizer.is_manual:
            nodes.separate("each node takes its own steps")
        nodes.are_one_model = algorithm.pools_gradients
        nodes.need_own_gradients = algorithm.needs_own_gradients

    def step(self, local_step: Callable[[], None] | None = None, **more: Any) -> Step:
        """What the algorithm's methods are given."""
        nodes, tensors, groups = self._nodes, self._nodes.tensors, self._nodes.columns.groups()
        statistics = (name for layer in nodes.columns.batch_norms.values() for name in (layer.mean, layer.variance))
        return Step(
            index=nodes.position.steps,
            x=tensors.x,
            grad=tensors.grad,
            # Some optimizers choose their own rate, and say None.
            lr=groups.spread([float(group.get("lr") or 0) for group in groups.settings], like=tensors.x),
            local_step=local_step or _no_local_step,
            links=self.links,
            state=nodes.rule.per_node,
            link_state=nodes.rule.per_link,
            shared=nodes.rule.shared,
            buffers={name: tensors.stacks[name][:-1] for name in statistics},
            parameter_groups=groups,
            **more,
        )

    @torch.no_grad()
    def start(self) -> None:
        """From equal nodes, unless it has started already."""
        if not self._nodes.rule.has_started:
            self.algorithm.start(self.step())
            self._nodes.rule.has_started = True

    def shares(self) -> list[float]:
        """How much each slot counts in the loss of all living nodes."""
        weights = dict(zip(self.living, self.algorithm.node_weights() or [1.0] * len(self.living), strict=True))
        total = sum(weights.values())
        return [weights[node] / total for node in self._nodes.numbers[:-1]]

    def mix_buffers(self) -> None:
        if stacks := [self._nodes.tensors.stacks[name][:-1] for name in self._mixed_buffers]:
            sizes = [stack.shape[1:].numel() for stack in stacks]
            rows = torch.cat([stack.reshape(len(stack), size) for stack, size in zip(stacks, sizes, strict=True)], 1)
            for stack, part in zip(stacks, self.algorithm.mix_buffers(self.step(), rows).split(sizes, 1), strict=True):
                stack.copy_(part.view(stack.shape))

    # Between steps

    def set_up_for(self, living: list[int]) -> None:
        """Take the graph of these nodes, and leave the state as it is."""
        self.living, counts = living, self.setup.sample_counts
        topology = living_topology(self.graph, living).with_averaging_rate(self._options.averaging_rate)
        setup = replace(self.setup, topology=topology, sample_counts=counts and tuple(counts[n] for n in living))
        self.links = self._links_on(self.algorithm.regroup(setup))

    def forget_links(self) -> None:
        self._nodes.rule.per_link = {}
        self.links.delays.forget()

    @torch.no_grad()
    def restart_for(self, living: list[int]) -> None:
        """After `forget_links`, go on with these nodes, which are not equal. Every process must call it."""
        self.set_up_for(living)
        # Nodes that are one model have kept this equal, and one that returns has brought it along.
        for tensor in () if self.algorithm.pools_gradients else self._nodes.rule.shared.values():
            self._nodes.channel.copy_from_first("exchange", tensor)
        self.algorithm.restart(self.step())

    def start_again(self, optimizer: LocalOptimizer) -> None:
        """After a change of the columns, be a new run from the average model. Every process must call it."""
        nodes, total = self._nodes, self.setup.total_steps
        if not self.algorithm.pools_gradients:
            self.setup = replace(self.setup, total_steps=total and max(1, total - nodes.position.steps))
            nodes.invalidate_average()
            nodes.start_from_average()
            nodes.position.steps = 0
        self.setup = replace(self.setup, resumed_settings=None)
        nodes.rule = RuleState()
        self._set_up(optimizer)

    def set_up_again(self, optimizer: LocalOptimizer, settings: dict[str, Any] | None = None) -> None:
        """For other parameter groups or buffers. The state stays, and so do the algorithm's choices or `settings`."""
        self.setup = replace(self.setup, resumed_settings=settings or self.algorithm.settings())
        self._set_up(optimizer)

    def _set_up(self, optimizer: LocalOptimizer) -> None:
        self.setup = replace(self.setup, optimizer=optimizer, **self._nodes.columns.describe())
        self.links = self._links_on(self.algorithm.setup(self.setup))
        self.identity = self._identify()
        self._mixed_buffers = self._buffers_to_mix()
        if len(self.living) < self.graph.nodes:
            self.set_up_for(self.living)

    @torch.no_grad()
    def run_final_rounds(self) -> dict[int, int]:
        """Returns the bytes that each node has sent in them, which are counted apart."""
        nodes, links, state = self._nodes, self.links, self._nodes.rule
        links.delays.stop()
        links.bytes_sent, links.traffic = np.zeros_like(nodes.bytes_sent), Traffic()
        self.start()
        first = -(-nodes.position.steps // self._options.local_steps)
        for links.round in range(first, first + self._options.final_rounds):
            self.algorithm.final_round(self.step())
            self.mix_buffers()
        if state.per_node or state.per_link:
            state.per_node, state.per_link, state.has_started = {}, {}, False
        nodes.invalidate_average()
        return dict(zip(nodes.numbers, links.bytes_sent.tolist(), strict=False))

    def _identify(self) -> dict[str, Any]:
        return {
            "nodes": self.graph.nodes,
            "algorithm": self.algorithm.name,
            "graph": self.graph.name,
            "graph_fingerprint": self.graph.fingerprint,
            "averaging_rate": float(self._options.averaging_rate),
            "local_steps": self._options.local_steps,
            "algorithm_settings": self.algorithm.settings(),
            "trained_parameters": self.setup.parameters,
            "participants": self.setup.participants,
            "has_faults": self.setup.has_faults or None,
        }

    def _links_on(self, topology: Topology) -> GraphLinks:
        nodes, row_of = self._nodes, {node: row for row, node in enumerate(self.living)}
        links = GraphLinks(
            topology,
            nodes.channel,
            self._events,
            self._options.message_dtype,
            participants=self.setup.participants,
            delays=self._presence.delays(lambda: nodes.rule.shared, self.setup.max_staleness, self.living),
            living=self.living,
            sums_along=all_links(self.graph) if self.algorithm.sums_along_graph else None,
        )
        nodes.sums = links.sums
        links.traffic = nodes.traffic
        nodes.rule.link_slots = cache(lambda: links.owner.cpu().numpy())
        nodes.on_seating = lambda: links.seat([row_of[n] for n in nodes.numbers if n in row_of], nodes.bytes_sent)
        nodes.on_seating()
        return links

    def _buffers_to_mix(self) -> list[str]:
        tensors = self._nodes.tensors
        if not (self._options.mix_buffers or self.algorithm.mixes_buffers):
            return []
        at_home = tensors.layout.personal if self._nodes.channel.size > 1 else tensors.layout.personal_model
        stacks = {name: tensors.stacks[name] for name in tensors.layout.buffers if name not in at_home}
        return [name for name, stack in stacks.items() if stack.is_floating_point() and stack.isfinite().all()]


def _no_local_step() -> None:
    raise RuntimeError("An update rule may call step.local_step() only in update().")
