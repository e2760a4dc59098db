"""Samplers and streams that were written for DDP, and so give each process a share of the data."""

import copy
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import sized_len
from torch import Tensor
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from litflock.strategies.gossip.adapter.loaders.base import Readers
from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.sameness import all_hold
from litflock.strategies.gossip.site.streams import borrowed_generators, seed_generators

_DEPTH = 6
_END = object()


def is_plain_distributed(sampler: Any) -> bool:
    """Whether it draws as `DistributedSampler` does, so that one over all the data can take its place."""
    draws = getattr(type(sampler), "__iter__", None)
    is_torchdatas = getattr(draws, "__qualname__", "") == "StatefulDistributedSampler.__iter__"
    return draws is DistributedSampler.__iter__ or is_torchdatas


def replicas_of(sampler: Any) -> int:
    """Among how many processes a sampler, or the one inside a batch sampler, thinks that it shares the data."""
    for part in (sampler, getattr(sampler, "sampler", None)):
        replicas = getattr(part, "num_replicas", getattr(part, "world_size", None))
        if isinstance(replicas, int):
            return replicas
    return 1


def draws_of_all_ranks(sampler: Any, channel: Channel) -> list[Any]:
    """What the sampler draws on each of its ranks, in turns. Every process must call it."""
    replicas = replicas_of(sampler)
    if replicas == 1:
        return list(sampler)
    if replicas == channel.size:
        by_rank = channel.all_gather("setup", list(sampler))
    else:
        by_rank = [list(_as_rank(sampler, rank)) for rank in range(replicas)]
    if all(repr(draws) == repr(by_rank[0]) for draws in by_rank):
        raise UnsupportedError(
            f"{type(sampler).__name__} is set up for {replicas} processes, but gossip can get only one share of the "
            "data from it. Build it with num_replicas=1 and rank=0, since gossip deals the data out itself."
        )
    return list(interleaved(by_rank))


def interleaved(parts: Iterable[Iterable[Any]]) -> Iterator[Any]:
    return (each for turn in itertools.zip_longest(*parts, fillvalue=_END) for each in turn if each is not _END)


def differs_by_process(content: Any, channel: Channel) -> bool:
    """Whether the processes have read different things. Nothing more than that leaves them. All must call it."""
    return channel.size > 1 and not all_hold(_digest(content), channel)


def is_own_set(loader: Any, readers: Readers) -> bool:
    """Whether the processes' indexed loaders have different data sets, going by their lengths and a few samples."""
    if readers.channel.size == 1:
        return False
    dataset, size = loader.dataset, sized_len(loader.dataset)
    # Only these samplers say that the keys are positions.
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    has_positions = size and isinstance(sampler, SequentialSampler | RandomSampler | DistributedSampler)

    def samples() -> bytes:
        with borrowed_generators():
            seed_generators(0)
            return _digest([dataset[index] for index in (0, size // 2, size - 1)] if size and has_positions else [])

    # Where augmentation has a generator of its own, samples tell nothing.
    is_steady = all(readers.channel.all_gather("setup", (digest := samples()) == samples()))
    return differs_by_process([size, digest if is_steady else None], readers.channel)


def _digest(content: Any) -> bytes:
    digest = hashlib.sha256()
    for part in _leaves(content, _DEPTH):
        digest.update(part)
    return digest.digest()


def _as_rank(sampler: Any, rank: int) -> Any:
    twin = copy.copy(sampler)
    if hasattr(twin, "rank"):
        twin.rank = rank
    if hasattr(getattr(twin, "sampler", None), "rank"):
        twin.sampler = _as_rank(twin.sampler, rank)
    return twin


def _leaves(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        if value.layout == torch.strided:
            yield value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float):
        yield repr(value).encode()
    elif depth:
        is_sequence = isinstance(value, list | tuple | np.ndarray)
        parts = value if is_sequence else (value if isinstance(value, Mapping) else _attributes(value)).values()
        for part in parts:
            yield from _leaves(part, depth - 1)


def _attributes(value: Any) -> dict[str, Any]:
    return {} if isinstance(value, type) else getattr(value, "__dict__", {})
