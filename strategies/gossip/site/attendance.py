"""Who trains: the graph and the rule follow the living nodes, whether hosts fail or a schedule takes nodes away."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from litflock.common.events import StrategyEvents
from litflock.strategies.gossip.adapter import internals
from litflock.strategies.gossip.adapter.run import EvaluationRun
from litflock.strategies.gossip.algorithms import Algorithm, Setup
from litflock.strategies.gossip.errors import PeerError
from litflock.strategies.gossip.graphs import Topology
from litflock.strategies.gossip.graphs.living import living_topology, nearest_living
from litflock.strategies.gossip.net.delays import Delays
from litflock.strategies.gossip.net.group.end import Peers
from litflock.strategies.gossip.net.links import GraphLinks
from litflock.strategies.gossip.net.living.end import LivingPeers
from litflock.strategies.gossip.net.living.exchanges import GraphPeers
from litflock.strategies.gossip.site.round import Updater

LIVE_NODES = "gossip/live_nodes"


class Attendance:
    """To the rule, the living nodes are a smaller job of their own, numbered from 0."""

    def __init__(
        self, run: EvaluationRun, algorithm: Algorithm, setup: Setup, graph: Topology, events: StrategyEvents
    ) -> None:
        """`graph` is the user's, and `setup` that of the whole job."""
        self._run = run
        self._algorithm = algorithm
        self._setup = setup
        self.graph = graph
        self._events = events
        #: The nodes that the rule is set up for.
        self.living = list(range(graph.nodes))
        #: Whether the rule's state belongs to another graph, as after a resume of a run in which some were away.
        self.needs_restart = False

    def links_on(self, topology: Topology) -> GraphLinks:
        run, settings, nodes = self._run, self._run.settings, self._run.nodes
        peers: Peers = Peers(0, run.peers.ranks[self.living], run.peers.device)
        if isinstance(run.peers, LivingPeers):
            peers = GraphPeers(run.peers)
        delays = Delays(table=lambda: nodes.rule.shared, staleness=settings.max_staleness)
        if (faults := settings.faults) and faults.late:
            delays.ages_at = lambda index: faults.ages(self.graph.nodes, index)[self.living]
            delays.longest = faults.late_steps
        links = GraphLinks(topology, peers, self._events, settings.message_dtype, delays=delays)
        links.traffic = nodes.traffic
        nodes.rule.link_slots = cache(lambda: links.owner.cpu().numpy())
        nodes.on_seating = lambda: setattr(links, "bytes_sent", nodes.bytes_sent)
        nodes.on_seating()
        return links

    def follow(self, living: list[int], updater: Updater, *, always: bool = False) -> None:
        """Between steps, set the rule up for these nodes if they are not the present ones. Every process calls it."""
        if living == self.living and not (always or self.needs_restart):
            return
        run, nodes = self._run, self._run.nodes
        if len(living) < (needed := run.settings.least_nodes(self.graph.nodes)):
            raise PeerError(f"The fault schedule leaves {len(living)} nodes, and min_nodes is {needed}.")
        nodes.refuse_edits()
        nodes.rule.per_link = {}
        updater.links.delays.forget()
        if run.absences is not None:
            run.logs.compute_metrics_of(slot for slot, node in enumerate(nodes.numbers[:-1]) if node not in living)
            nodes.regroup(living, nearest_living(self.graph, self.living))
        self.needs_restart = False
        self._set_up_for(living, updater)
        for tensor in nodes.rule.shared.values():
            run.peers.copy_from_first(tensor)
        if nodes.rule.has_started:
            updater.restart()
        nodes.invalidate_average()
        nodes.accept_weights()
        self._record()

    def resume(self, living: list[int], updater: Updater) -> None:
        """Before the nodes are adopted from a checkpoint, go back to the graph that its rule's state belongs to."""
        if living != self.living:
            self._run.nodes.is_sampled = True
            self._set_up_for(living, updater)

    def despite_losses(self, updater: Updater, exchange: Callable[[], None]) -> None:
        """Run exchanges that must be exact, such as the final rounds. If a process is lost meanwhile, start again."""
        peers, nodes, rule = self._run.peers, self._run.nodes, self._run.nodes.rule
        weights = nodes.tensors.x.clone()
        state = [{k: v.clone() for k, v in each.items()} for each in (rule.per_node, rule.shared)]
        has_started = rule.has_started
        peers.barrier()
        while True:
            self.follow(peers.living if isinstance(peers, LivingPeers) else self.living, updater)
            updater.links.delays.stop()
            exchange()
            peers.barrier()
            if not isinstance(peers, LivingPeers) or peers.living == self.living:
                return
            nodes.tensors.x.copy_(weights)
            nodes.accept_weights()
            rule.per_node, rule.shared = ({k: v.clone() for k, v in each.items()} for each in state)
            rule.has_started = has_started

    def _set_up_for(self, living: list[int], updater: Updater) -> None:
        self.living = living
        counts = self._setup.sample_counts
        topology = living_topology(self.graph, living).with_averaging_rate(self._run.settings.averaging_rate)
        setup = replace(self._setup, topology=topology, sample_counts=counts and tuple(counts[n] for n in living))
        updater.links = self.links_on(self._algorithm.regroup(setup))

    def _record(self) -> None:
        """Keep the list of absences, and show it to the loggers."""
        run = self._run
        step = self._run.position.steps
        present = set(self.living)
        absences = run.outcome.absences
        changes = {}
        ongoing: list[dict[str, Any]] = [each for each in absences if each["to_step"] is None]
        if left := sorted(set(range(self.graph.nodes)) - present - {n for each in ongoing for n in each["nodes"]}):
            absences.append({"nodes": left, "from_step": step, "to_step": None})
            changes.update(dict.fromkeys(left, 1.0))
        for absence in ongoing:
            back, still = ([n for n in absence["nodes"] if (n in present) is is_back] for is_back in (True, False))
            if back and still:
                absences.append({**absence, "nodes": still})
            if back:
                absence.update(nodes=back, to_step=step)
                changes.update(dict.fromkeys(back, 0.0))
        values = {f"gossip/away_node{node}": is_away for node, is_away in changes.items()}
        self.show({**values, LIVE_NODES: float(len(present))})

    def show(self, values: dict[str, float]) -> None:
        trainer = self._run.trainer
        tensors = {name: torch.tensor(value, device="cpu") for name, value in values.items()}
        trainer.callback_metrics[LIVE_NODES] = tensors[LIVE_NODES]
        internals.send_to_loggers(trainer, tensors)
