"""What a run leaves behind for the user, and for the next `fit`, `validate` or `test`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.site.copy_on_write import lazy_copy
from litflock.strategies.gossip.site.store import NodeState
from litflock.strategies.gossip.site.tensors import NodeTensors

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

    def record(self, tensors: NodeTensors, nodes: list[int], channel: Channel, whatever_the_size: bool) -> None:
        """Every process must call it."""
        stacks = {name: stack for name, stack in tensors.stacks.items() if name not in tensors.shared}
        self.average = {name: stack[-1].to("cpu", copy=True) for name, stack in stacks.items()}
        self.aliases, self.nodes = tensors.layout.aliases, nodes
        self.alike = list(tensors.layout.exchanged) if all(channel.all_gather("outcome", tensors.is_one_model)) else []
        self.stacks = {name: stack[:-1].cpu() for name, stack in stacks.items() if name not in self.alike}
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
        return {node: {"tensors": own[node] | alike} if node in own else {} for node in nodes}

    def state_dict_of(self, node: int, module: nn.Module) -> dict[str, Tensor]:
        own, state = self.states_of([node])[node].get("tensors", self.average), module.state_dict()
        for name in state.keys() & self.aliases.keys():
            tensor = own.get(self.aliases[name])
            state[name] = lazy_copy(state[name].cpu()) if tensor is None else tensor.clone()
        return state
