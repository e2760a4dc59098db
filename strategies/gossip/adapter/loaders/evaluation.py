"""Validation and test loaders: one set for all nodes, each process's own, or each site's. No batch is ever sent."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning_utilities import apply_to_collection
from torch.utils.data import (
    ChainDataset,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
)

from litflock.common.batches import NodeBatches
from litflock.common.errors import UsageError
from litflock.strategies.gossip.adapter import internals
from litflock.strategies.gossip.adapter.loaders.base import (
    ALL_NODES,
    Readers,
    is_indexed,
    loader_of_shard,
    shards_of,
    worker_settings,
)
from litflock.strategies.gossip.adapter.loaders.by_process import (
    differs_by_process,
    draws_of_all_ranks,
    is_own_set,
    is_plain_distributed,
    replicas_of,
)
from litflock.strategies.gossip.adapter.loaders.own import own_evaluation
from litflock.strategies.gossip.adapter.owners import layout_of
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.living.sites import SiteEnd

# Every site's loader is open at once, so they read in the main process.
_NO_WORKERS = {
    **{"num_workers": 0, "timeout": 0, "persistent_workers": False},
    **{"prefetch_factor": None, "multiprocessing_context": None},
}


def evaluation_loader(loader: Any, readers: Readers) -> Any:
    """Most loaders stay as they are."""
    loader, channel = loader.original if isinstance(loader, _Wrapper) else loader, readers.channel
    if isinstance(channel, SiteEnd):
        return _Wrapper(loader, own_evaluation(loader, channel))
    if (shards := shards_of(loader)) is not None and len(shards) == readers.nodes:
        if not isinstance(loader, DataLoader) or loader.batch_size is None:
            raise UsageError("Evaluation data that is split by node needs a plain DataLoader with a `batch_size`.")
        own = [shards[node] for node in channel.held]
        if len(own) > 1 and layout_of(readers.trainer).personal_model:
            return _SiteBySite(loader, own, is_per_process=channel.size > 1)
        pooled = _with_all_samples(loader, channel) if channel.size == 1 else loader_of_shard(loader, _joined(own))
        return _PerSite(loader, pooled, own, is_per_process=channel.size > 1)
    if is_indexed(loader):
        if not is_own_set(loader, readers):
            return _with_all_samples(loader, channel)
        # Another host's draws say nothing of this set.
        return _Wrapper(loader, _with_all_samples(loader, Channel.alone(1, channel.device)))
    if channel.size == 1 or isinstance(loader, Iterator):
        return loader
    first = list(itertools.islice(readers.seeded(loader, ALL_NODES, "evaluation"), 1))
    return _Wrapper(loader, loader) if differs_by_process([sized_len(loader), first], channel) else loader


def is_per_site(loaders: Any) -> bool:
    """Whether some nodes are scored on other data than others."""
    found: list[_Wrapper] = []
    apply_to_collection(loaders, _Wrapper, found.append)
    return bool(found)


def has_own_sites(loader: Any) -> bool:
    """Whether each node is scored on data of its own."""
    return isinstance(loader, _PerSite)


def is_per_process(loader: Any) -> bool:
    """Whether the average model gets other data on each process."""
    return isinstance(loader, _Wrapper) and loader.is_per_process


class _Wrapper:
    """Stands for the user's loader, and gives what this process has: the batches of `own`."""

    def __init__(self, original: Any, own: Any, is_per_process: bool = True) -> None:
        self.original, self._own, self.is_per_process = original, own, is_per_process

    def __iter__(self) -> Iterator[Any]:
        return iter(self._own)

    def __len__(self) -> int:
        return len(self._own)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)


class _PerSite(_Wrapper):
    """Each node reads its own site, and the average model all sites of its process. One that has run out gives None."""

    def __init__(self, original: Any, pooled: Any, shards: list[Any], is_per_process: bool) -> None:
        super().__init__(original, pooled, is_per_process)
        self._shards = shards

    def __iter__(self) -> Iterator[Any]:
        return self._for_trainer() if internals.is_read_by_trainer() else iter(self._own)

    def _for_trainer(self) -> Iterator[NodeBatches]:
        sites = [loader_of_shard(self.original, shard, **_NO_WORKERS) for shard in self._shards]
        for batches in itertools.zip_longest(*sites, self._own):
            yield NodeBatches(list(batches))


@dataclass
class SiteBatches(NodeBatches):
    #: The slot whose site the average model's batch comes from, and whose personal layers it needs.
    slot_of_average: int


class _SiteBySite(_PerSite):
    """With personal layers, each of the average model's batches must be of one site."""

    def __init__(self, original: Any, shards: list[Any], is_per_process: bool) -> None:
        super().__init__(original, loader_of_shard(original, _joined(shards)), shards, is_per_process)

    def __len__(self) -> int:
        return sum(len(loader_of_shard(self.original, shard, **_NO_WORKERS)) for shard in self._shards)

    def _for_trainer(self) -> Iterator[NodeBatches]:
        sites = [loader_of_shard(self.original, shard, **_NO_WORKERS) for shard in self._shards]
        in_turn = ((slot, batch) for slot, site in enumerate(sites) for batch in site)
        for *batches, (slot, batch) in itertools.zip_longest(*sites, in_turn):
            yield SiteBatches([*batches, batch], slot)


def _joined(shards: list[Any]) -> Any:
    if len(shards) == 1:
        return shards[0]
    return ChainDataset(shards) if isinstance(shards[0], IterableDataset) else ConcatDataset(shards)


def _with_all_samples(loader: DataLoader[Any], channel: Channel) -> DataLoader[Any]:
    """A sampler that was written for DDP would score each process's nodes on another part of the set."""
    has_batch_sampler = loader.batch_size is None and loader.batch_sampler is not None
    sampler: Any = loader.batch_sampler if has_batch_sampler else loader.sampler
    if replicas_of(sampler) == 1:
        return loader
    settings = {"collate_fn": loader.collate_fn, **worker_settings(loader)}
    if has_batch_sampler:
        return DataLoader(loader.dataset, batch_sampler=draws_of_all_ranks(sampler, channel), **settings)
    if not is_plain_distributed(sampler):
        sampler = draws_of_all_ranks(sampler, channel)
    elif sampler.shuffle:
        sampler = DistributedSampler(loader.dataset, 1, 0, seed=sampler.seed)
    else:
        sampler = SequentialSampler(loader.dataset)  # type: ignore[arg-type]
    return DataLoader(loader.dataset, loader.batch_size, sampler=sampler, drop_last=loader.drop_last, **settings)
