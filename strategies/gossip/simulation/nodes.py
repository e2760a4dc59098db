"""Many nodes in one process: one optimizer call steps them all, and only those that are present have a slot."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from litflock.common.checkpoints import on_cpu
from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.simulation.one_model import OneModelTensors
from litflock.strategies.gossip.simulation.optimizers import StackedOptimizers
from litflock.strategies.gossip.site.attributes.swapping import OwnAttributes
from litflock.strategies.gossip.site.nodes import Nodes
from litflock.strategies.gossip.site.store import AVERAGE_NODE, Extent, NodeState, Owners
from litflock.strategies.gossip.site.streams import Position, borrowed_generators

#: Its entry in `not_fused`. One model rounds differently from many, so a resumed run must not go back to it.
_ONE_MODEL = "one model"
_KEPT_AWAY = {
    "weights": ("bytes_sent", "personal"),
    "rule": ("bytes_sent", "personal", "rule_state", "link_state"),
    "all": ("bytes_sent", "personal", "rule_state", "link_state", "optimizers"),
}


class SimulatedNodes(Nodes):
    """A node that is away has the average for its model. Only what else it remembers is kept, which may be nothing."""

    tensors_class = OneModelTensors
    tensors: OneModelTensors
    optimizers_class = StackedOptimizers
    optimizers: StackedOptimizers

    def __init__(self, owners: Owners, channel: Channel, position: Position, is_sampled: bool = False) -> None:
        super().__init__(owners, channel, position, channel.held[:1] if is_sampled else channel.held)
        #: Whether some of the job's nodes have no slot. All processes have the same.
        self._leaves_out = is_sampled
        self._away: dict[int, NodeState] = {}
        self._away_attributes: dict[int, OwnAttributes | None] = {}
        #: Nodes that have a slot only to be evaluated or looked at, and whether there are any on some process.
        self._guests: set[int] = set()
        self._has_guests = False
        #: The personal layers of a node that has not had a slot yet.
        self._untrained: dict[str, Tensor] = {}
        self.tensors.on_separation = self._follow_separation
        if self.tensors.layout.personal_parameters:
            self.separate("some layers are personal")

    @override
    def begin_turn(self, slot: int, with_grads: bool = False) -> None:
        super().begin_turn(slot, with_grads)
        if self.tensors.is_one_model and slot < self.count:
            self.optimizers.show_on_request(lambda: self.separate("a node's own code uses the optimizer's state"))

    @override
    def each_model(self, call: Callable[[int], Any], purpose: str) -> None:
        if not self.tensors.is_one_model:
            super().each_model(call, purpose)
            return
        self.refuse_edits()
        try:
            with borrowed_generators(self.channel.device):
                self.tensors.begin_step()
                self.seed(0, purpose)
                call(0)
        finally:
            self.accept_weights()

    @override
    def separate(self, reason: str) -> None:
        shows_gradients = self.tensors.shows_gradients
        self.tensors.separate(reason)
        if self.active is not None:
            self.tensors.show(self.active, shows_gradients)

    @override
    @contextmanager
    def step_paused(self) -> Iterator[None]:
        if self.count == 1:
            with super().step_paused():
                yield
            return
        self._refuse_several_models()
        self.accept_weights()
        yield
        self._refuse_several_models()
        self.tensors.begin_step()

    @override
    def step_optimizer(self, optimizer: Optimizer, step: Callable[[], Any] | None = None, **kwargs: Any) -> None:
        if not (agree := self.attributes.agree_on(optimizer.param_groups)):
            self.separate("the nodes' optimizers have other settings")
        if self.tensors.is_one_model or step or not (agree and self.optimizers.step_together(**kwargs)):
            super().step_optimizer(optimizer, step, **kwargs)

    @override
    def reset_attributes(self) -> None:
        super().reset_attributes()
        self._away_attributes.clear()

    @override
    def adopt(self, slot: int, state: NodeState) -> None:
        super().adopt(slot, state)
        if reason := self.not_fused.get(_ONE_MODEL):
            self.separate(reason)

    @override
    def admit(self, nodes: Sequence[int], neighbours: Mapping[int, int] | None = None) -> None:
        if neighbours is None:
            self._seat_from_average(nodes, as_guests=False)
            return
        for node in set(nodes) - set(self.numbers):
            own = self._away[node]
            self._away[node] = self.copy_of(self.numbers.index(neighbours[node]), own["bytes_sent"])
            self._away[node].update({part: own[part] for part in own.keys() & {"personal"}})
        self._seat(nodes, set(nodes) & set(self.numbers), set())
        self._leaves_out = len(nodes) < len(self.channel.held)

    @override
    @contextmanager
    def all_seated(self) -> Iterator[None]:
        before = self.numbers[:-1]
        if is_needed := self._leaves_out and not self._has_guests:
            self._seat_from_average(self.channel.held, as_guests=True)
            self._has_guests = True
        yield
        if is_needed:
            self._has_guests = False
            self._seat_from_average(before, as_guests=True)

    @override
    def slot_weights(self) -> list[float] | None:
        if not self._leaves_out:
            return super().slot_weights()
        return [0 if node in self._guests else self.weights[node] if self.weights else 1 for node in self.numbers[:-1]]

    @override
    def bytes_of_held(self) -> list[int]:
        sent = {node: state["bytes_sent"] for node, state in self._away.items()}
        sent.update(zip(self.numbers, self.bytes_sent.tolist(), strict=False))
        return [sent.get(node, 0) for node in self.channel.held]

    @override
    def export_held(self, extent: Extent) -> dict[int, NodeState]:
        states = super().export_held(extent)
        for node in self.channel.held:
            if node in self._guests or node not in states:
                state = self._remembered(states[node]) if node in states else self._away.get(node, {})
                states[node] = {
                    "bytes_sent": 0,
                    **self._untrained_state(),
                    **{part: state[part] for part in _KEPT_AWAY[extent] if part in state},
                    **(self._account_of(node) if extent != "weights" else {}),
                    **({"logged": self.logbook.export(node)} if extent == "all" else {}),
                }
        return {node: states[node] for node in self.channel.held}

    @override
    def adopt_held(self, states: Mapping[int, NodeState], tensors: bool = True) -> None:
        if self._leaves_out and tensors:
            self._seat_from_average([node for node, state in states.items() if "tensors" in state], as_guests=False)
        super().adopt_held(states, tensors)
        for node in states.keys() - set(self.numbers):
            if states[node].keys() & {"rule_state", "personal"}:
                self._away[node] = self._remembered(states[node])

    def _untrained_state(self) -> NodeState:
        for name in self.tensors.layout.personal_model.keys() - self._untrained.keys():
            self._untrained[name] = on_cpu(self.tensors.stacks[name][-1])
        return {"personal": {"tensors": self._untrained}} if self._untrained else {}

    def _refuse_several_models(self) -> None:
        if not self.tensors.is_one_model:
            raise UnsupportedError(
                "The optimizer evaluates the loss more than once in a step, for which the nodes of a process must be "
                f"one model. They are not, because {self.not_fused.get(_ONE_MODEL, 'some layers are personal')}. Give "
                "each node a process of its own, or use another optimizer."
            )

    def _follow_separation(self, reason: str) -> None:
        self.optimizers.copy_for_each_node()
        self.optimizers.show(self.active or 0)
        if self.are_one_model:
            self.not_fused.setdefault(_ONE_MODEL, reason)

    def _seat_from_average(self, nodes: Sequence[int], as_guests: bool) -> None:
        """With `as_guests`, a round goes on: its nodes stay as they are, and the others do not count in the average."""
        self.refuse_edits()
        self.refresh_average()
        training = set(self.numbers[:-1]) - self._guests if as_guests else set()
        # The links stay those of the nodes that train.
        per_link, self.rule.per_link = self.rule.per_link, {}
        self._seat(nodes, training, set(nodes) - training if as_guests else set())
        self.rule.per_link = per_link
        self.accept_weights()

    def _seat(self, nodes: Sequence[int], training: set[int], guests: set[int]) -> None:
        untrained = self._untrained_state()
        for slot, node in enumerate(self.numbers[:-1]):
            state = self.export(slot, "all" if node in training or self.keeps_optimizer_state else "rule")
            self._away[node] = state if node in training else self._remembered(state)
            self._away_attributes[node] = self.attributes.export(slot)
        self.count = len(nodes)
        self.numbers = [*nodes, AVERAGE_NODE]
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
            self.adopt(slot, {**untrained, **self._away.pop(node, {})})
            if slot in self._waiting:
                self.optimizers.load(slot, self._waiting.pop(slot)["optimizers"], settings=False)
        # A node that was away may remember what the rule has dropped since.
        self.rule.per_node = {name: self.rule.per_node[name] for name in in_use}
        self.on_seating()

    def _remembered(self, state: NodeState) -> NodeState:
        """What a node keeps while it is away."""
        has_optimizer = self.keeps_optimizer_state and any(each["state"] for each in state.get("optimizers", ()))
        return on_cpu({part: state[part] for part in _KEPT_AWAY["all" if has_optimizer else "rule"] if part in state})
