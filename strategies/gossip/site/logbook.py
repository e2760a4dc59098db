"""What each node passed to `self.log`, reduced over its steps as Lightning would."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from litflock.common.errors import UsageError

_REDUCTIONS: dict[str, Callable[[float, float], float]] = {
    "mean": float.__add__,
    "sum": float.__add__,
    "max": max,
    "min": min,
}


class Key(NamedTuple):
    name: str
    #: The evaluation loader, where there are several.
    loader: int | None = None
    on_step: bool = True
    on_epoch: bool = True
    prog_bar: bool = False
    logger: bool = True
    reduction: str = "mean"
    #: Whether the loader's number is added to the name.
    names_loader: bool = True


#: A value per key and node.
Values = dict[Key, dict[int, float]]


class Column(NamedTuple):
    """Values of one key, on the device that computed them, with each one's node and batch size."""

    nodes: list[int]
    values: Tensor
    weights: list[int]


class Logbook:
    """The entries of one stage. They wait on their device until `read` fetches them all in one transfer."""

    def __init__(self, keeps_batches: bool = False) -> None:
        #: Each node's latest value of the keys that are logged per step, as of the last `read`.
        self.latest: Values = {}
        #: With `keeps_batches`, the same for each batch apart.
        self.batches: list[Values] = []
        #: The metric that each node has logged under a key.
        self.metrics: dict[Key, dict[int, Metric]] = {}
        self._keeps_batches = keeps_batches
        self._totals: dict[Key, dict[int, tuple[float, int]]] = {}
        self._running: dict[Key, list[Column]] = {}
        self._unread: list[dict[Key, Column]] = []
        self._newest: dict[Key, Column] = {}

    def add(self, key: Key, nodes: list[int], values: Tensor, batch_size: int) -> None:
        """`values` comes from `as_numbers`."""
        self._running.setdefault(key, []).append(Column(nodes, values, [batch_size] * len(nodes)))

    def end_batch(self) -> None:
        if self._running or self._keeps_batches:
            columns = {key: _joined(parts) for key, parts in self._running.items()}
            self._unread.append(columns)
            self._running = {}

    @property
    def unread_batches(self) -> int:
        return len(self._unread)

    @property
    def is_on_host(self) -> bool:
        """Whether `read` would not wait for a device."""
        return all(column.values.is_cpu for columns in self._unread for column in columns.values())

    def newest(self, nodes: Collection[int]) -> dict[Key, Tensor]:
        """`latest` for some nodes and without a wait for the device. It has to follow every `end_batch`."""
        for key, column in self._unread[-1].items() if self._unread else ():
            if key.on_step:
                self._newest[key] = _newest_of(self._newest.get(key), column, nodes)
        return {key: column.values for key, column in self._newest.items()}

    def read(self) -> None:
        if self._running:
            self.end_batch()
        unread, self._unread = self._unread, []
        numbers = iter(to_host([column.values for columns in unread for column in columns.values()]))
        for columns in unread:
            if self._keeps_batches:
                self.latest = {}
                self.batches.append(self.latest)
            for key, column in columns.items():
                values = next(numbers)
                if key.on_step:
                    self.latest.setdefault(key, {}).update(zip(column.nodes, values, strict=True))
                if key.on_epoch and key not in self.metrics:
                    self._accumulate(key, column, values)

    def epoch_values(self) -> Values:
        """Of the keys that are plain numbers. A metric is computed in its node's turn."""
        self.read()
        return {
            key: {node: total / (weight if key.reduction == "mean" else 1) for node, (total, weight) in nodes.items()}
            for key, nodes in self._totals.items()
        }

    def export(self, node: int) -> list[Any]:
        """One node's sums over the epoch so far, as a checkpoint holds them."""
        self.read()
        return [(tuple(key), nodes[node]) for key, nodes in self._totals.items() if node in nodes]

    def adopt(self, node: int, sums: list[Any]) -> None:
        for key, total in sums:
            self._totals.setdefault(Key(*key), {})[node] = total

    def _accumulate(self, key: Key, column: Column, values: list[float]) -> None:
        totals, combine = self._totals.setdefault(key, {}), _REDUCTIONS[key.reduction]
        weights = column.weights if key.reduction == "mean" else [1] * len(values)
        for node, value, weight in zip(column.nodes, values, weights, strict=True):
            if not weight:
                # The mean of an empty batch is NaN, and must not count.
                continue
            if node in totals:
                totals[node] = combine(totals[node][0], value * weight), totals[node][1] + weight
            else:
                totals[node] = value * weight, weight


def as_numbers(name: str, value: Any, count: int = 1) -> Tensor:
    """A copy of a logged value as a flat tensor, in the widest type that its device has."""
    if not isinstance(value, Tensor):
        try:
            value = torch.as_tensor(value, dtype=torch.float64, device="cpu")
        except (TypeError, ValueError):
            raise UsageError(f"self.log({name!r}, ...) takes a number, not a {type(value).__name__}.") from None
    if value.numel() != count:
        raise UsageError(f"self.log({name!r}, ...) takes a single number. Log its mean.")
    return value.detach().to(torch.float32 if value.is_mps else torch.float64, copy=True).reshape(-1)


def to_host(tensors: Sequence[Tensor]) -> list[list[float]]:
    """The numbers in flat tensors, at the cost of one wait for the device."""
    remote = [each for each in tensors if not each.is_cpu]
    fetched = iter(torch.cat(remote).cpu().split([len(each) for each in remote]) if remote else ())
    return [(each if each.is_cpu else next(fetched)).tolist() for each in tensors]


def reduction_name(reduce_fx: Any) -> str:
    return str(getattr(reduce_fx, "__name__", reduce_fx)).lower().replace("avg", "mean")


def _joined(parts: list[Column]) -> Column:
    if len(parts) == 1:
        return parts[0]
    values = [part.values for part in parts]
    if (like := next((each for each in values if not each.is_cpu), None)) is not None:
        # Some nodes may log a Python number in place of a tensor. Filling, unlike copying, does not wait.
        values = [torch.cat([like.new_full([1], x) for x in each.tolist()]) if each.is_cpu else each for each in values]
    nodes = [node for part in parts for node in part.nodes]
    return Column(nodes, torch.cat(values), [weight for part in parts for weight in part.weights])


def _newest_of(old: Column | None, new: Column, wanted: Collection[int]) -> Column:
    """One value per node: its last in `new`, or else the one in `old` if the node is still wanted."""
    nodes = set(new.nodes)
    if old is not None and any(node in wanted for node in set(old.nodes) - nodes):
        new = _joined([old, new])
    elif len(nodes) == len(new.nodes):
        return new
    rows = {node: row for node, row in zip(new.nodes, new.values, strict=True) if node in nodes or node in wanted}
    return Column(list(rows), torch.stack(list(rows.values())), [1] * len(rows))
