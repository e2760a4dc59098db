"""Stand-in parameters that hold all nodes' weights, so that one call of an optimizer steps them all."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, optim

from litflock.strategies.gossip.site.tensors import NodeTensors


class Block:
    """Some parameters of one group, as one tensor `[nodes, values]`."""

    def __init__(self, parameters: Sequence[Tensor], starts: Mapping[Tensor, int]) -> None:
        self.parameters = sorted(parameters, key=starts.__getitem__)
        spans = [(starts[each], starts[each] + each.numel()) for each in self.parameters]
        self._columns: slice | Tensor = slice(spans[0][0], spans[-1][1])
        if any(before[1] != after[0] for before, after in pairwise(spans)):
            self._columns = torch.cat([torch.arange(*span) for span in spans]).to(parameters[0].device)
        self.stand_in = parameters[0].new_empty(0)

    def take(self, tensors: NodeTensors) -> Tensor:
        self.stand_in.data = tensors.x[:, self._columns]
        self.stand_in.grad = tensors.grad[:, self._columns]
        return self.stand_in

    def put_back(self, tensors: NodeTensors) -> None:
        if isinstance(self._columns, Tensor) and self.stand_in.grad is not None:
            tensors.x.index_copy_(1, self._columns, self.stand_in)
        self.stand_in.grad, self.stand_in.data = None, self.stand_in.new_empty(0)

    def split(self, row: Tensor) -> list[Tensor]:
        parts = row.split([each.numel() for each in self.parameters])
        return [part.view(each.shape) for part, each in zip(parts, self.parameters, strict=True)]


def blocks_of(optimizer: optim.Optimizer, tensors: NodeTensors) -> list[list[Block]]:
    """By group. A CPU is faster with a block a parameter, which its cache holds, and a GPU with few kernels."""
    starts = tensors.layout.starts
    groups = [[each for each in group["params"] if each in starts] for group in optimizer.param_groups]
    if tensors.x.is_cpu:
        return [[Block([each], starts) for each in group] for group in groups]
    return [[Block(group, starts)] if group else [] for group in groups]
