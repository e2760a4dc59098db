"""Batches as several plug-ins see them: one per node under gossip, and without end."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from litflock.common.errors import UsageError


@dataclass
class NodeBatches:
    """One batch per node held. Indexing and unpacking reach the first."""

    batches: list[Any]

    def __getitem__(self, key: Any) -> Any:
        return self.batches[0][key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches[0])

    def __len__(self) -> int:
        return len(self.batches[0])


def endless(loader: Iterable[Any], complaint: str) -> Iterator[Any]:
    """The loader's batches again and again. Unlike `itertools.cycle`, this keeps none of them."""
    return endless_laps(lambda _: loader, complaint)


def endless_laps(lap_of: Callable[[int], Iterable[Any]], complaint: str) -> Iterator[Any]:
    """The batches of lap 0, then of lap 1, and so on. An empty lap raises the complaint."""
    for lap in map(lap_of, itertools.count()):
        empty = True
        for batch in lap:
            empty = False
            yield batch
        if empty:
            raise UsageError(complaint)
