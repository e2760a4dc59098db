"""The one owner of everything that a node is. It exports a node as plain data, and adopts one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer

from litflock.common.checkpoints import on_cpu
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.traffic import Traffic
from litflock.strategies.gossip.site.attributes.swapping import NodeAttributes, Table
from litflock.strategies.gossip.site.columns import Columns
from litflock.strategies.gossip.site.layout import Layout
from litflock.strategies.gossip.site.logbook import Logbook
from litflock.strategies.gossip.site.optimizers import NodeOptimizers, parameters_of, put_back, take_out
from litflock.strategies.gossip.site.personal import Personal
from litflock.strategies.gossip.site.personal_gradients import PersonalGradients
from litflock.strategies.gossip.site.switches import switches_of
from litflock.strategies.gossip.site.tensors import NodeTensors

AVERAGE_NODE = -1
#: One node as `export` gives it. Its tensors are views of the store's, valid until the next step.
NodeState = dict[str, Any]
#: The parts of one that another node never takes over.
NOT_LENT = ("grad", "has_grad", "personal")
#: How much of a node to export: its model, that and what the rule remembers, or all that a resume needs.
Extent = Literal["weights", "rule", "all"]


@dataclass(frozen=True, kw_only=True)
class Owners:
    """The live objects that hold a node's state during its turn."""

    #: By the prefix of their tensors' names.
    networks: Mapping[str, nn.Module]
    optimizers: Sequence[Optimizer]
    #: The schedulers, where each node steps them itself.
    schedulers: Sequence[Stateful] | None
    loss_scale: Stateful
    #: Finds the plain attributes and metrics, given the tensors that the store holds.
    tables: Callable[[Iterable[Tensor]], list[Table]]
    personal: Personal = field(default_factory=Personal)
    #: Gives the tensors of new layers their final shapes.
    prepare: Callable[[], None] = lambda: None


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
    """Slots 0 to `count - 1` are the nodes `seated`, and slot `count` is the average model. A real site seats one."""

    tensors_class = NodeTensors
    optimizers_class = NodeOptimizers

    def __init__(self, owners: Owners, channel: Channel, seated: Sequence[int]) -> None:
        self._owners = owners
        self.channel = channel
        #: Each slot's node.
        self.numbers = [*seated, AVERAGE_NODE]
        self.count = len(seated)
        #: Whether a node's optimizer state lasts from one of its rounds to the next.
        self.keeps_optimizer_state = True
        #: Called whenever other nodes have taken the slots.
        self.on_seating: Callable[[], None] = lambda: None
        self.personal = owners.personal
        owners.prepare()
        trained = [each for each in parameters_of(owners.optimizers) if each.requires_grad]
        layout = Layout(owners.networks, trained, self.personal)
        self.personal_gradients = PersonalGradients(layout.personal_parameters)
        #: What the module trained before any hook had run.
        self.at_start: dict[str, Any] = {
            "exchanged": list(layout.exchanged),
            "switches": switches_of(owners.networks[""]),
        }
        #: Whether a parameter stays exchanged while it is frozen, because this run freezes and unfreezes in turns.
        self.keeps_exchanging = False
        self.tensors = self.tensors_class(layout, self.count, stages_first=len(channel.ranks) > channel.size)
        self.optimizers = self.optimizers_class(owners.optimizers, self.tensors)
        self.columns = Columns(owners.networks[""], owners.optimizers, self.tensors)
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
            self._attributes = NodeAttributes(self._tables(), self.count)
        return self._attributes

    @property
    def module(self) -> nn.Module:
        return self._owners.networks[""]

    def reset_attributes(self) -> None:
        self._attributes = None

    def slot_weights(self) -> list[float] | None:
        """How much each slot counts in the average model. None where every node of the job is there and counts as 1."""
        if self.weights is None and not self.channel.may_lose_processes:
            return None
        return [self.weights[node] if self.weights else 1 for node in self.numbers[:-1]]

    def bytes_of_held(self) -> list[int]:
        """What each node of this process has sent."""
        return self.bytes_sent.tolist()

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
            gradient, has_grad = tensors.gradient_of(slot)
            if self.exports_gradients and any(has_grad):
                state["grad"], state["has_grad"] = gradient, has_grad
        if personal := tensors.layout.personal_model:
            # In a part of their own, which is left out of whatever goes to another site.
            state["personal"] = {"tensors": {name: state["tensors"].pop(name) for name in personal}}
            if extent == "all":
                state["personal"]["optimizers"] = take_out(
                    personal.values(), self.optimizers.optimizers, state["optimizers"]
                )
                state["personal"]["gradients"] = dict(self.personal_gradients.of(slot))
        return state

    def export_held(self, extent: Extent) -> dict[int, NodeState]:
        """Every node of this process. One that is away has no tensors."""
        return {node: self.export(slot, extent) for slot, node in enumerate(self.numbers[:-1])}

    def adopt(self, slot: int, state: NodeState) -> None:
        """Take whichever parts `state` has. Its optimizers wait for `load_optimizers` and `finish_adoption`."""
        tensors, rule, device = self.tensors, self.rule, self.channel.device
        if "tensors" in state:
            tensors.load(slot, state["tensors"])
        if personal := state.get("personal"):
            tensors.load(slot, personal["tensors"])
            if "optimizers" in state and "optimizers" in personal:
                state = {**state, "optimizers": put_back(state["optimizers"], personal["optimizers"])}
            gradients = personal.get("gradients", {}) if "grad" in state else {}
            self.personal_gradients.of(slot).clear()
            self.personal_gradients.of(slot).update({n: each.to(device, copy=True) for n, each in gradients.items()})
        if "rule_state" in state:
            self.bytes_sent[slot] = state["bytes_sent"]
            for name, row in state["rule_state"].items():
                _rows(rule.per_node, name, row.to(device)[None], self.count)[slot] = row
            for name, rows in state["link_state"].items():
                assert rule.link_slots is not None
                _rows(rule.per_link, name, rows.to(device), len(rule.link_slots()))[rule.links_of(slot)] = rows
        self.not_fused.update(state.get("not_fused", {}))
        if "optimizers" in state:
            tensors.load_gradient(slot, state.get("grad"), state.get("has_grad", []))
            self._waiting[slot] = state

    def adopt_held(self, states: Mapping[int, NodeState], tensors: bool = True) -> None:
        """Take what `export_held` gave, on this or on any other number of processes."""
        slots = {node: slot for slot, node in enumerate(self.numbers)}
        for node, state in states.items():
            self.is_adopting |= "logged" in state
            self.logbook.adopt(node, state.get("logged", []))
            if "privacy" in state:
                self.privacy_accounts[node] = state["privacy"]
            if node in slots:
                self.adopt(slots[node], state if tensors else {**state, "tensors": {}, "personal": None})

    def adopt_rule_of(self, previous: "NodeStore") -> None:
        """Go on from an earlier `fit` of the same nodes. As in Lightning, the optimizers start afresh."""
        self.adopt_held(previous.export_held("rule"), tensors=False)
        vars(self.traffic).update(vars(previous.traffic))
        self.rule.adopt_common_part(previous.rule.common_part(), self.count, self.channel.device)

    def copy_of(self, slot: int, bytes_sent: int) -> NodeState:
        """What a node that comes back takes from this neighbour."""
        state = {part: each for part, each in self.export(slot).items() if part not in NOT_LENT}
        return {**state, "bytes_sent": bytes_sent, "link_state": {}, "logged": []}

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

    def _tables(self) -> list[Table]:
        return self._owners.tables(entry.tensor for entry in self.tensors.layout.entries.values())

    def _account_of(self, node: int) -> NodeState:
        return {"privacy": self.privacy_accounts[node]} if node in self.privacy_accounts else {}

    @contextmanager
    def _showing(self, slot: int) -> Iterator[None]:
        """A slot's optimizer state and attributes, which is cheaper than its whole turn."""
        self.attributes.spread_changes()
        self.attributes.show(slot)
        self.optimizers.show(slot)
        try:
            yield
        finally:
            self.attributes.rest()
            self.optimizers.show(0)
            self.attributes.mark_unchanged()


def _rows(table: dict[str, Tensor], name: str, like: Tensor, count: int) -> Tensor:
    if name not in table:
        table[name] = like.new_zeros(count, *like.shape[1:])
    return table[name]
