"""What a run leaves behind for the user, and for the next `fit`, `validate` or `test`."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from litflock.common.checkpoints import on_cpu
from litflock.strategies.gossip.site.copy_on_write import lazy_copy
from litflock.strategies.gossip.site.store import NodeState, NodeStore

#: Up to this size, every process keeps all nodes' weights after a run.
GATHER_LIMIT_BYTES = 2**30


@dataclass
class Outcome:
    """Plain values and CPU tensors only, so that it can leave a spawned process."""

    #: By tensor name, one row for each of `nodes`. A tensor that all nodes share is the module's own, and not here.
    stacks: dict[str, Tensor] = field(default_factory=dict)
    nodes: list[int] = field(default_factory=list)
    #: Whether they are all of the job's nodes that have a model of their own. Those that were away have the average.
    is_whole: bool = False
    average: dict[str, Tensor] = field(default_factory=dict)
    #: The tensors that have no stack, because every node's is the average's.
    alike: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    #: Each node's personal tensors, for the nodes of this site.
    personal: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    node_metrics: dict[str, list[float]] = field(default_factory=dict)
    bytes_sent: list[int] = field(default_factory=list)
    bytes_sent_final: list[int] = field(default_factory=list)
    bytes_by_tag: dict[str, int] = field(default_factory=dict)
    traffic: dict[str, int] = field(default_factory=dict)
    absences: list[dict[str, Any]] = field(default_factory=list)
    fused: bool = False

    def begin_fit(self, section: Mapping[str, Any] | None, nodes: int) -> None:
        """Count on from a checkpoint's section, or else from nothing."""
        self.node_metrics.clear()
        self.node_metrics.update(section["node_metrics"] if section and "rule" in section else {})
        self.absences = list(section.get("absences", [])) if section else []
        self.bytes_sent = [record["bytes_sent"] for record in section["nodes"]] if section else [0] * nodes

    def record(self, store: NodeStore, whatever_the_size: bool) -> None:
        """Every process must call it."""
        tensors, nodes, channel = store.tensors, store.numbers[:-1], store.channel
        states = store.export_held("weights") if tensors.layout.personal_model else {}
        self.personal = on_cpu({node: state["personal"]["tensors"] for node, state in states.items()})
        if self.personal and store.personal.is_one_machine:
            self.personal = dict(ChainMap(*channel.all_gather("outcome", self.personal)))
        stacks = {name: stack for name, stack in tensors.stacks.items() if name not in tensors.shared}
        self.average = {name: stack[-1].to("cpu", copy=True) for name, stack in stacks.items()}
        self.aliases, self.nodes = tensors.layout.aliases, nodes
        self.alike = list(tensors.layout.exchanged) if all(channel.all_gather("outcome", tensors.is_one_model)) else []
        apart = {*self.alike, *tensors.layout.personal_model}
        self.stacks = {name: stack[:-1].cpu() for name, stack in stacks.items() if name not in apart}
        size = sum(channel.all_gather("outcome", sum(stack.nbytes for stack in self.stacks.values())))
        self.is_whole = channel.size == 1 or whatever_the_size or size <= GATHER_LIMIT_BYTES
        if channel.size > 1 and self.is_whole:
            self.stacks = {name: stack for name, stack in self.stacks.items() if name not in tensors.layout.personal}
            parts = channel.all_gather("outcome", (nodes, self.stacks))
            self.nodes = [node for nodes, _ in parts for node in nodes]
            self.stacks = {name: torch.cat([stacks[name] for _, stacks in parts]) for name in self.stacks}

    def belongs_to(self, module: nn.Module) -> bool:
        """Whether the module still holds these nodes' average."""
        return bool(self.average) and all(
            torch.equal(self.average[name].to(tensor), tensor) if name in self.average else name in self.aliases
            for name, tensor in module.named_parameters()
        )

    def states_of(self, nodes: list[int]) -> dict[int, NodeState]:
        rows = {node: row for row, node in enumerate(self.nodes)}
        own = {node: {name: stack[rows[node]] for name, stack in self.stacks.items()} for node in rows.keys() & nodes}
        alike = {name: self.average[name] for name in self.alike}
        states: dict[int, NodeState] = {node: {"tensors": own[node] | alike} if node in own else {} for node in nodes}
        for node in self.personal.keys() & nodes:
            states[node]["personal"] = {"tensors": self.personal[node]}
        return states

    def state_dict_of(self, node: int, module: nn.Module) -> dict[str, Tensor]:
        own, state = self.states_of([node])[node].get("tensors", self.average), module.state_dict()
        own, personal = own | self.personal.get(node, {}), next(iter(self.personal.values()), {})
        for name in state.keys() & self.aliases.keys():
            tensor = own.get(self.aliases[name])
            state[name] = lazy_copy(state[name].cpu()) if tensor is None else tensor.clone()
            if self.aliases[name] in personal and node not in self.personal:
                del state[name]
        return state
