"""Runs of a trace as one plain network, to check it and to learn its shapes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from litflock.strategies.gossip.execution.errors import NotFusable, attempt
from litflock.strategies.gossip.site.streams import borrowed_generators

_FAILED = "the network's trace failed"


@dataclass(frozen=True)
class Layout:
    """What a value is like in one plain network."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    def empty(self, device: torch.device) -> Tensor:
        """A new tensor, whose elements lie in memory in this order."""
        like = torch.empty_strided(self.shape, self.strides, device="meta")
        return torch.empty_strided(self.shape, torch.empty_like(like).stride(), dtype=self.dtype, device=device)


class _PlainRun(fx.Interpreter):
    def __init__(self, stand_in: nn.Module, graph: fx.Graph) -> None:
        super().__init__(stand_in, graph=graph)
        self.extra_traceback = False
        self.layouts: dict[fx.Node, Layout] = {}

    def run_node(self, node: fx.Node) -> Any:
        value = attempt(_FAILED, super().run_node, node)
        if node.meta.get("in_place") and (changed := self.layouts.get(node.all_input_nodes[0])):
            value = changed.empty(value.device).copy_(value)
        if isinstance(value, Tensor):
            self.layouts[node] = Layout(value.shape, value.stride(), value.dtype)
        return value


def layouts_of(stand_in: nn.Module, graph: fx.Graph, batch: Tensor) -> dict[fx.Node, Layout]:
    plain = _PlainRun(stand_in, graph)
    with torch.no_grad(), borrowed_generators(batch.device):
        attempt(_FAILED, plain.run, batch)
    return plain.layouts


def check_trace(stand_in: Any, graph: fx.Graph, batch: Tensor) -> None:
    """Code such as `isinstance(x, Tensor)` takes another turn under fx, which only a real run can show."""
    with borrowed_generators(batch.device):
        expected = attempt("the network failed", stand_in.network, batch.clone())
    if not isinstance(expected, Tensor):
        raise NotFusable("the network returns something other than one tensor")
    expected = expected.detach()
    with torch.no_grad(), borrowed_generators(batch.device):
        actual = _PlainRun(stand_in, graph).run(batch.clone())
    slack = 1e-6 * expected.cpu().double().nan_to_num(0, 0, 0).abs().max().item()
    if actual.shape != expected.shape or not torch.allclose(actual, expected, atol=slack, equal_nan=True):
        raise NotFusable("the network's trace gives other outputs than the network itself")
