"""The one owner of everything that a node is. It exports a node as plain data, and adopts one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer

from litflock.common.checkpoints import on_cpu
from litflock.strategies.gossip.net.group.end import Peers
from litflock.strategies.gossip.net.traffic import Traffic
from litflock.strategies.gossip.site.attributes.swapping import NodeAttributes, OwnAttributes, Table
from litflock.strategies.gossip.site.logbook import Logbook
from litflock.strategies.gossip.site.optimizers import NodeOptimizers
from litflock.strategies.gossip.site.tensors import NodeTensors

AVERAGE_NODE = -1
#: One node as `export` gives it. Its tensors are views of the store's, valid until the next step.
NodeState = dict[str, Any]
#: How much of a node to export: its model, that and what the rule remembers, or all that a resume needs.
Extent = Literal["weights", "rule", "all"]
_KEPT_AWAY = {
    "weights": ("bytes_sent",),
    "rule": ("bytes_sent", "rule_state", "link_state"),
    "all": ("bytes_sent", "rule_state", "link_state", "optimizers"),
}


@dataclass(frozen=True, kw_only=True)
class Owners:
    """The live objects that hold a node's state during its turn."""

    #: By the prefix of their tensors' names.
    networks: Mapping[str, nn.Module]
    optimizers: Sequence[Optimizer]
    #: The schedulers, where each node steps them itself.
    schedulers: Sequence[Stateful] | None
    loss_scale: Stateful
    #: Finds the plain attributes and metrics.
    tables: Callable[[], list[Table]]


@dataclass(kw_only=True)
class RuleState:
    """What the update rule remembers: one row per node held, one per link, and what all nodes have in common."""

    per_node: dict[str, Tensor] = field(default_factory=dict)
    per_link: dict[str, Tensor] = field(default_factory=dict)
    shared: dict[str, Tensor] = field(default_factory=dict)
    #: Whether this fits the nodes as they stand. It does not before the first step or after final rounds.
    has_started: bool = False
    #: Gives the slot that each link leaves, in rising order.
    link_slots: Callable[[], np.ndarray] | None = None

    def links_of(self, slot: int) -> slice:
        assert self.link_slots is not None
        return slice(*np.searchsorted(self.link_slots(), [slot, slot + 1]).tolist())

    def common_part(self) -> dict[str, Any]:
        """What belongs to no node. `no_rows` has the shapes for a process that holds none of a round's nodes."""
        no_rows = {name: rows[:0] for name, rows in self.per_node.items()}
        return {"has_started": self.has_started, **on_cpu({"shared": self.shared, "no_rows": no_rows})}

    def adopt_common_part(self, part: Mapping[str, Any], count: int, device: torch.device) -> None:
        self.has_started = part["has_started"]
        # Single numbers stay on the host, where reading them makes nobody wait and float64 always exists.
        self.shared = {name: each.to(device) if each.dim() else each for name, each in part.get("shared", {}).items()}
        for name, like in part.get("no_rows", {}).items():
            _rows(self.per_node, name, like.to(device), count)

    def move_to(self, device: torch.device) -> None:
        for table in (self.per_node, self.per_link, self.shared):
            table.update({name: rows.to(device) for name, rows in table.items()})


class NodeStore:
    """Slots 0 to `count - 1` are nodes of this process, and slot `count` is the average model.

    Where only a sample of the nodes trains in a round, only those have slots. The others are away: their model is the
    average, and the store keeps just what else they remember, which may be nothing.
    """

    def __init__(self, owners: Owners, peers: Peers, is_sampled: bool = False) -> None:
        self._owners, self._peers, self.is_sampled = owners, peers, is_sampled
        #: Each slot's node.
        self.numbers = [*(peers.held[:1] if is_sampled else peers.held), AVERAGE_NODE]
        self.count = len(self.numbers) - 1
        #: Whether a node's optimizer state lasts from one of its rounds to the next.
        self.keeps_optimizer_state = True
        #: Called whenever other nodes have taken the slots.
        self.on_seating: Callable[[], None] = lambda: None
        self._away: dict[int, NodeState] = {}
        self._away_attributes: dict[int, OwnAttributes | None] = {}
        #: Nodes that have a slot only to be evaluated or looked at.
        self._guests: set[int] = set()
        groups = [group for optimizer in owners.optimizers for group in optimizer.param_groups]
        trained = [parameter for group in groups for parameter in group["params"] if parameter.requires_grad]
        self.tensors = NodeTensors(owners.networks, trained, self.count, stages_first=len(peers.ranks) > peers.size)
        self.optimizers = NodeOptimizers(owners.optimizers, self.tensors)
        self.rule = RuleState()
        #: How much each node of the job counts in the average model, unless they count equally.
        self.weights: Sequence[float] | None = None
        #: What the nodes have logged in this training epoch.
        self.logbook = Logbook()
        self.bytes_sent = np.zeros(self.count, dtype=np.int64)
        self.traffic = Traffic()
        #: Why a step is not fused, by its name. The paths round differently, so a resumed run must take the same.
        self.not_fused: dict[str, str] = {}
        #: Under Opacus, what each node of this process has spent, slot or no slot. An account names its node, which
        #: tells one that has come with a neighbour's state from the node's own.
        self.privacy_accounts: dict[int, dict[str, Any]] = {}
        #: Whether a node's record holds the gradient that it is accumulating. Under Opacus that has had no noise yet.
        self.exports_gradients = True
        self._attributes: NodeAttributes | None = None
        #: Adopted nodes whose optimizer, schedule and loss scale wait until the Trainer has restored its own.
        self._waiting: dict[int, NodeState] = {}
        self.is_adopting = False

    @property
    def attributes(self) -> NodeAttributes:
        # Made late, so that the nodes inherit what `on_fit_start` and `on_train_start` have set up.
        if self._attributes is None:
            self._attributes = NodeAttributes(self._owners.tables(), self.count)
        return self._attributes

    def reset_attributes(self) -> None:
        self._attributes = None

    def shares(self, peers: Peers) -> list[float] | None:
        """How much each slot counts in an average over `peers`: the whole job, or this process alone."""
        if self.weights is None and not (self.is_sampled or peers.may_lose_processes):
            return None
        own = [0 if n in self._guests else self.weights[n] if self.weights else 1 for n in self.numbers[:-1]]
        total = sum(peers.all_gather(sum(own)))
        return [weight / total for weight in own]

    def bytes_of_held(self) -> list[int]:
        """What each node of this process has sent, whether or not it has a slot."""
        sent = {node: state["bytes_sent"] for node, state in self._away.items()}
        sent.update(zip(self.numbers, self.bytes_sent.tolist(), strict=False))
        return [sent.get(node, 0) for node in self._peers.held]

    def export(self, slot: int, extent: Extent = "all") -> NodeState:
        tensors, rule = self.tensors, self.rule
        state: NodeState = {"tensors": tensors.of(slot), "bytes_sent": int(self.bytes_sent[slot])}
        if extent != "weights":
            state["rule_state"] = {name: rows[slot] for name, rows in rule.per_node.items()}
            state["link_state"] = {name: rows[rule.links_of(slot)] for name, rows in rule.per_link.items()}
            state.update(self._account_of(self.numbers[slot]))
        if extent == "all":
            with self._showing(slot):
                state["optimizers"] = self.optimizers.state_dicts()
                state["precision"] = self._owners.loss_scale.state_dict()
                if self._owners.schedulers is not None:
                    state["schedulers"] = [scheduler.state_dict() for scheduler in self._owners.schedulers]
            state["logged"], state["not_fused"] = self.logbook.export(self.numbers[slot]), self.not_fused
            if self.exports_gradients and any(tensors.has_grad[slot]):
                state["grad"], state["has_grad"] = tensors.grad[slot], tensors.has_grad[slot]
        return state

    def export_held(self, extent: Extent) -> dict[int, NodeState]:
        """Every node of this process. One that is away has no tensors."""
        states = {node: self.export(slot, extent) for slot, node in enumerate(self.numbers[:-1])}
        states.update({node: self._remembered(states[node]) for node in self._guests})
        for node in self._peers.held:
            if node in self._guests or node not in states:
                state = states.get(node) or self._away.get(node, {})
                kept = {part: state[part] for part in _KEPT_AWAY[extent] if part in state}
                states[node] = {
                    "bytes_sent": 0,
                    **kept,
                    **(self._account_of(node) if extent != "weights" else {}),
                    **({"logged": self.logbook.export(node)} if extent == "all" else {}),
                }
        return {node: states[node] for node in self._peers.held}

    def adopt(self, slot: int, state: NodeState) -> None:
        """Take whichever parts `state` has. Its optimizers wait for `load_optimizers` and `finish_adoption`."""
        tensors, rule, device = self.tensors, self.rule, self._peers.device
        if "tensors" in state:
            tensors.load(slot, state["tensors"])
        if "rule_state" in state:
            self.bytes_sent[slot] = state["bytes_sent"]
            for name, row in state["rule_state"].items():
                _rows(rule.per_node, name, row.to(device)[None], self.count)[slot] = row
            for name, rows in state["link_state"].items():
                assert rule.link_slots is not None
                _rows(rule.per_link, name, rows.to(device), len(rule.link_slots()))[rule.links_of(slot)] = rows
        self.not_fused.update(state.get("not_fused", {}))
        if "grad" in state:
            tensors.grad[slot], tensors.has_grad[slot] = state["grad"], list(state["has_grad"])
        if "optimizers" in state:
            self._waiting[slot] = state

    def adopt_held(self, states: Mapping[int, NodeState], tensors: bool = True) -> None:
        """Take what `export_held` gave, on this or on any other number of processes."""
        if self.is_sampled and tensors:
            self.seat([node for node, state in states.items() if "tensors" in state])
        slots = {node: slot for slot, node in enumerate(self.numbers)}
        for node, state in states.items():
            self.is_adopting |= "logged" in state
            self.logbook.adopt(node, state.get("logged", []))
            if "privacy" in state:
                self.privacy_accounts[node] = state["privacy"]
            if node in slots:
                self.adopt(slots[node], state if tensors else {**state, "tensors": {}})
            elif "rule_state" in state:
                self._away[node] = self._remembered(state)

    def adopt_rule_of(self, previous: "NodeStore") -> None:
        """Go on from an earlier `fit` of the same nodes. As in Lightning, the optimizers start afresh."""
        self.adopt_held(previous.export_held("rule"), tensors=False)
        vars(self.traffic).update(vars(previous.traffic))
        self.rule.adopt_common_part(previous.rule.common_part(), self.count, self._peers.device)

    def copy_of(self, slot: int, bytes_sent: int) -> NodeState:
        """What a node that comes back takes from this neighbour."""
        state = {part: each for part, each in self.export(slot).items() if part not in ("grad", "has_grad")}
        return {**state, "bytes_sent": bytes_sent, "link_state": {}, "logged": []}

    def regroup(self, living: Sequence[int], neighbours: Mapping[int, int]) -> None:
        """Leave slots to these nodes only. One that comes back takes its neighbour's state."""
        for node in set(living) - set(self.numbers):
            self._away[node] = self.copy_of(self.numbers.index(neighbours[node]), self._away[node]["bytes_sent"])
        self._seat(living, set(living) & set(self.numbers), set())
        self.is_sampled = len(living) < len(self._peers.held)

    def seat(self, nodes: Sequence[int], *, as_guests: bool = False) -> None:
        """Give these nodes the slots, each starting from the average slot.

        With `as_guests`, a round goes on: its nodes stay as they are, and the others do not count in the average.
        """
        training = set(self.numbers[:-1]) - self._guests if as_guests else set()
        # The links stay those of the nodes that train.
        per_link, self.rule.per_link = self.rule.per_link, {}
        self._seat(nodes, training, set(nodes) - training if as_guests else set())
        self.rule.per_link = per_link

    def _seat(self, nodes: Sequence[int], training: set[int], guests: set[int]) -> None:
        for slot, node in enumerate(self.numbers[:-1]):
            state = self.export(slot, "all" if node in training or self.keeps_optimizer_state else "rule")
            self._away[node] = state if node in training else self._remembered(state)
            self._away_attributes[node] = self.attributes.export(slot)
        self.count, self.numbers = len(nodes), [*nodes, AVERAGE_NODE]
        self._guests = guests
        self.bytes_sent = np.zeros(self.count, dtype=np.int64)
        self.rule.per_node = {
            name: rows.new_zeros(self.count, *rows.shape[1:]) for name, rows in self.rule.per_node.items()
        }
        in_use = list(self.rule.per_node)
        self.tensors.resize(self.count)
        self.optimizers.resize()
        self.attributes.resize(self.count)
        for slot, node in enumerate(nodes):
            self.attributes.adopt(slot, self._away_attributes.pop(node, None))
            self.adopt(slot, self._away.pop(node, {}))
            if slot in self._waiting:
                self.optimizers.load(slot, self._waiting.pop(slot)["optimizers"], settings=False)
        # A node that was away may remember what the rule has dropped since.
        self.rule.per_node = {name: self.rule.per_node[name] for name in in_use}
        self.on_seating()

    def load_optimizers(self, common: Sequence[dict[str, Any]]) -> None:
        """Give each adopted node its own optimizer state, or all nodes that of another strategy's checkpoint."""
        for slot in reversed(range(max(1, self.count))):
            self.optimizers.load(slot, self._waiting[slot]["optimizers"] if self._waiting else common)

    def finish_adoption(self) -> None:
        for slot, state in self._waiting.items():
            with self._showing(slot):
                self._owners.loss_scale.load_state_dict(state["precision"])
                if "schedulers" in state:
                    for scheduler, saved in zip(self._owners.schedulers or (), state["schedulers"], strict=True):
                        scheduler.load_state_dict(saved)
                    self.optimizers.load_settings(state["optimizers"])
        self._waiting, self.is_adopting = {}, False

    def _account_of(self, node: int) -> NodeState:
        return {"privacy": self.privacy_accounts[node]} if node in self.privacy_accounts else {}

    def _remembered(self, state: NodeState) -> NodeState:
        """What a node keeps while it is away."""
        has_optimizer = self.keeps_optimizer_state and any(each["state"] for each in state.get("optimizers", ()))
        return on_cpu({part: state[part] for part in _KEPT_AWAY["all" if has_optimizer else "rule"] if part in state})

    @contextmanager
    def _showing(self, slot: int) -> Iterator[None]:
        """A slot's optimizer state and attributes, which is cheaper than its whole turn."""
        self.attributes.spread_changes()
        self.attributes.show(slot)
        self.optimizers.show(slot)
        try:
            yield
        finally:
            self.attributes.show(0)
            self.optimizers.show(0)
            self.attributes.mark_unchanged()


def _rows(table: dict[str, Tensor], name: str, like: Tensor, count: int) -> Tensor:
    if name not in table:
        table[name] = like.new_zeros(count, *like.shape[1:])
    return table[name]
