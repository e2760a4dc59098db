"""Keeps the nodes and the rule in line with who is present, for a sample, simulated faults and lost hosts alike."""

import copy
from collections.abc import Iterable
from typing import Any, Protocol

from litflock.strategies.gossip.errors import PeerError, UnsupportedError
from litflock.strategies.gossip.graphs.living import nearest_living
from litflock.strategies.gossip.net.presence import Presence
from litflock.strategies.gossip.site.nodes import Nodes
from litflock.strategies.gossip.site.rule import Rule


class Logs(Protocol):
    def compute_metrics_of(self, slots: Iterable[int]) -> None:
        """These slots' nodes are about to leave."""

    def show_attendance(self, present: int, is_away: dict[int, bool]) -> None:
        """How many nodes there are now, and which have left or come back."""


class Attendance:
    """Every process must make each call, between two steps."""

    def __init__(self, presence: Presence, nodes: Nodes, rule: Rule, least_nodes: int, logs: Logs) -> None:
        self._presence = presence
        self._nodes = nodes
        self._rule = rule
        self._least_nodes = least_nodes
        self._logs = logs
        self._is_sample = presence.sample_size is not None
        #: The nodes that train now.
        self.present = rule.living
        self._occasion = None if self._is_sample else presence.occasion(0)
        #: Whether the rule's state belongs to another graph, as after a resume of a run in which some were away.
        self.needs_restart = False
        #: Who was away and when.
        self.absences: list[dict[str, Any]] = []

    def take(self) -> None:
        """Follow the list, if it has changed."""
        step = self._nodes.position.steps
        occasion, present = self._presence.occasion(step), self._presence.at(step)
        if self.needs_restart or (occasion, present) != (self._occasion, self.present):
            self._occasion = occasion
            self._follow(present)

    def resume_with(self, present: list[int]) -> None:
        """Before the nodes are adopted from a checkpoint, go back to the graph that its rule's state belongs to."""
        if present != self.present:
            self.present = present
            self._nodes.admit(present, neighbours={})
            self._rule.set_up_for(present)

    def go_on_with_round(self) -> None:
        """The nodes have come from a checkpoint in the middle of a round, and must stay as they are."""
        step = self._nodes.position.steps
        self._occasion, self.present = self._presence.occasion(step), self._presence.at(step)

    def run_final_rounds(self) -> dict[int, int]:
        """They must be exact, so they start again if a process is lost meanwhile. Returns each node's bytes."""
        nodes, channel, state = self._nodes, self._nodes.channel, self._nodes.rule
        if not channel.may_lose_processes and not self.needs_restart:
            return self._rule.run_final_rounds()
        weights, before = nodes.tensors.x.clone(), copy.deepcopy((state.per_node, state.shared, state.has_started))
        channel.barrier()
        while True:
            if self.needs_restart or self._reachable() != self.present:
                self._follow(self._reachable())
            sent = self._rule.run_final_rounds()
            channel.barrier()
            if self._reachable() == self.present:
                return sent
            nodes.tensors.x.copy_(weights)
            nodes.accept_weights()
            state.per_node, state.shared, state.has_started = copy.deepcopy(before)

    def _reachable(self) -> list[int]:
        channel = self._nodes.channel
        return sorted(set(self.present).intersection(channel.nodes_of(channel.present)))

    def _follow(self, present: list[int]) -> None:
        nodes, rule, channel = self._nodes, self._rule, self._nodes.channel
        held = [node for node in present if channel.ranks[node] == channel.rank]
        # The rule takes the initial model from a slot, and a process may soon have none.
        rule.start()
        if self._is_sample:
            self._refuse_unequal_rates()
            self._logs.compute_metrics_of(range(nodes.count))
            nodes.admit(held)
        else:
            if len(present) < self._least_nodes:
                raise PeerError(
                    f"The fault schedule leaves {len(present)} nodes, and min_nodes is {self._least_nodes}."
                )
            nodes.refuse_edits()
            rule.forget_links()
            if held != nodes.numbers[:-1]:
                self._logs.compute_metrics_of(slot for slot, node in enumerate(nodes.numbers[:-1]) if node not in held)
                nodes.admit(held, nearest_living(rule.graph, self.present))
            rule.restart_for(present)
            nodes.invalidate_average()
            nodes.accept_weights()
            self._logs.show_attendance(len(present), self._note_absences(set(present)))
        self.present, self.needs_restart = present, False

    def _refuse_unequal_rates(self) -> None:
        optimizers = self._nodes.optimizers.optimizers
        rates = [float(group.get("lr") or 0) for each in optimizers for group in each.param_groups]
        if any(each != rates for each in self._nodes.channel.all_gather("control", rates)):
            raise UnsupportedError(
                "The processes' learning rates differ, since a hook sets them and a process that sits a round out runs "
                "no hooks. Return the scheduler from configure_optimizers, or use one process."
            )

    def _note_absences(self, present: set[int]) -> dict[int, bool]:
        """Returns for each node that has left or come back whether it is away now."""
        step, is_away = self._nodes.position.steps, {}
        ongoing = [each for each in self.absences if each["to_step"] is None]
        if left := sorted(
            set(range(self._rule.graph.nodes)) - present - {n for each in ongoing for n in each["nodes"]}
        ):
            self.absences.append({"nodes": left, "from_step": step, "to_step": None})
            is_away.update(dict.fromkeys(left, True))
        for absence in ongoing:
            back = [node for node in absence["nodes"] if node in present]
            if back and (still := [node for node in absence["nodes"] if node not in present]):
                self.absences.append({**absence, "nodes": still})
            if back:
                absence.update(nodes=back, to_step=step)
                is_away.update(dict.fromkeys(back, False))
        return is_away
