"""Under a shared gradient there is one model, so a buffer that a step writes must end up the same on all nodes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from litflock.strategies.gossip.algorithms.precision import widened
from litflock.strategies.gossip.site.nodes import Nodes

#: A buffer's new value, and the nodes that have given it that.
Write = tuple[Tensor, list[int]]


@contextmanager
def kept_in_step(nodes: Nodes) -> Iterator[None]:
    """Around a batch. Every process must enter it. BatchNorm's statistics are pooled as they are taken."""
    tensors, layout = nodes.tensors, nodes.tensors.layout
    names = [
        name
        for name in layout.buffers
        if name not in layout.personal and not isinstance(layout.entries[name].owner, _BatchNorm)
    ]
    if not names or len(nodes.channel.ranks) == 1:
        yield
        return
    # A tensor that is held once keeps its old memory when a node writes to it.
    before = {name: tensors.stacks[name][:-1] for name in names}
    before.update({name: rows.clone() for name, rows in before.items() if name not in tensors.shared})
    yield
    tensors.synchronize()
    writes: dict[str, list[Write]] = defaultdict(list)
    for of_process in nodes.sums.all_gather("exchange", _own_writes(nodes, before)):
        for name, each in of_process.items():
            writes[name] += each
    if writes:
        tensors.keep_per_node(writes)
        for name, each in writes.items():
            tensors.stacks[name][:-1] = _merged(nodes, name, before[name][0], each)
        nodes.accept_weights()


def _own_writes(nodes: Nodes, before: dict[str, Tensor]) -> dict[str, list[Write]]:
    tensors = nodes.tensors
    now = {name: tensors.stacks[name][:-1] for name in before if name not in tensors.shared and before[name].numel()}
    changes = [(rows != before[name]).reshape(len(rows), -1).any(1) for name, rows in now.items()]
    writes = {}
    for (name, rows), changed in zip(now.items(), torch.stack(changes).tolist() if now else [], strict=True):
        if slots := [slot for slot, has_changed in enumerate(changed) if has_changed]:
            are_alike = torch.equal(rows[slots], rows[slots[0]].expand(len(slots), *rows.shape[1:]))
            groups = [slots] if are_alike else [[slot] for slot in slots]
            writes[name] = [(rows[group[0]].clone(), [nodes.numbers[slot] for slot in group]) for group in groups]
    return writes


def _merged(nodes: Nodes, name: str, old: Tensor, writes: list[Write]) -> Tensor:
    """The mean of moving averages is the pooled one. That of codebooks in different orders, or of queues, is noise."""
    first = writes[0][0]
    if all(torch.equal(value, first) for value, _ in writes):
        return first
    values = {node: value for value, writers in writes for node in writers}
    order = sorted(values)
    is_first_write = f"written/{name}" not in nodes.rule.shared
    nodes.rule.shared[f"written/{name}"] = torch.tensor(True)
    if not is_first_write and old.is_floating_point() and all((value != old).all() for value, _ in writes):
        weights = [nodes.weights[node] if nodes.weights else 1 for node in order]
        parts = [widened(values[node]) * weight for node, weight in zip(order, weights, strict=True)]
        return sum(parts[1:], parts[0]) / sum(weights)
    # Where several have written to one element, they take turns from batch to batch.
    turn = nodes.position.batches % len(order)
    merged = old
    for node in reversed(order[turn:] + order[:turn]):
        merged = torch.where(values[node] != old, values[node], merged)
    return merged
