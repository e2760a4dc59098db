"""A site's own loaders. All sites take as many steps in an epoch as the founder with the most batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler, Subset
from typing_extensions import override

from litflock.common.batches import endless_laps
from litflock.common.errors import UsageError
from litflock.strategies.gossip.adapter.loaders.base import (
    NodeLoader,
    Readers,
    is_indexed,
    loader_of_shard,
    shards_of,
    training_loaders,
)
from litflock.strategies.gossip.adapter.loaders.by_process import is_plain_distributed, replicas_of
from litflock.strategies.gossip.adapter.loaders.indexed import IndexedLoader
from litflock.strategies.gossip.net.living.sites import SiteEnd


def own_loader(loader: Any, readers: Readers) -> NodeLoader:
    """A plain loader is read as the same site's would be in a rehearsal, so the two take the same batches."""
    assert isinstance(readers.channel, SiteEnd)
    loader = _own_part(loader, readers.channel)
    sampler = getattr(loader, "sampler", None)
    if is_indexed(loader) and loader.batch_size is not None:
        if is_plain_distributed(sampler):
            loader = loader_of_shard(loader, loader.dataset, shuffle=sampler.shuffle)  # type: ignore[union-attr]
        kind, sampler = type(loader.sampler), loader.sampler
        only_shuffles = kind is RandomSampler and not sampler.replacement and len(sampler) == len(loader.dataset)
        if kind is SequentialSampler or only_shuffles:
            return _OwnSet(loader, readers)
    return _OwnStream(loader, readers)


def own_evaluation(loader: Any, channel: SiteEnd) -> Any:
    """A site's devices share out a plain loader's samples. Any other loader they read as it is."""
    loader, inside = _own_part(loader, channel), channel.inside
    if inside.size == 1 or not is_indexed(loader) or type(loader.sampler) not in (SequentialSampler, RandomSampler):
        return loader
    if loader.batch_size is None or len(loader.dataset) < inside.size:
        return loader
    return loader_of_shard(loader, Subset(loader.dataset, range(inside.rank, len(loader.dataset), inside.size)))


def _own_part(loader: Any, channel: SiteEnd) -> Any:
    """Of data that is split by node, as in a drill on one machine, a site takes the part with its number."""
    if (shards := shards_of(loader)) is None:
        return loader
    if len(shards) not in (1, channel.size):
        raise UsageError(
            f"The data is split among {len(shards)} nodes, but the roster has {channel.size} sites. At a real site, "
            "pass a loader of that site's own data."
        )
    shard = shards[channel.rank % len(shards)]
    shuffles = not isinstance(shard, IterableDataset) and not isinstance(loader.sampler, SequentialSampler)
    return loader_of_shard(loader, shard, shuffle=shuffles)


def own_sizes(readers: Readers) -> list[int | None]:
    """What a site that comes late tells the others."""
    return [each.samples for each in training_loaders(readers.trainer) if isinstance(each, _Own)]


def note_sizes(channel: SiteEnd, sizes: Mapping[str, list[int | None]]) -> None:
    for name, by_loader in sizes.items():
        for index, samples in enumerate(by_loader):
            if agreed := channel.standing.facts.get(_fact_of(index)):
                channel.record(_fact_of(index), {**agreed, "samples": {**agreed["samples"], name: samples}})


class _Own(NodeLoader):
    """The roster may grow, so what follows from it is looked up each time."""

    #: This site's.
    samples: int | None

    def __init__(self, loader: Any, readers: Readers) -> None:
        assert isinstance(readers.channel, SiteEnd)
        self.original, self._readers, self._position, self._channel = loader, readers, readers.position, readers.channel
        self._shards, self._nodes, self._restored = None, 1, {}
        # A loader that is built again in a later epoch keeps the length of the first.
        index = next(readers.loaders_built) % (len(training_loaders(readers.trainer)) or 2**20)
        self._fact = _fact_of(index)
        self._steps = self._count_steps()

    @property
    def _held(self) -> list[int]:  # type: ignore[override]
        return [self._channel.rank]

    @property
    def sample_counts(self) -> list[int] | None:  # type: ignore[override]
        """A site that has not come yet gets the founders' least, which nothing that it sends is weighted by."""
        known = self._agreed["samples"]
        if None in known.values() or self.samples is None:
            return None
        least = min(known.values())
        return [known.get(name, self.samples if name == self._channel.name else least) for name in self._channel.names]

    @property
    @override
    def is_pooled(self) -> bool:
        return False

    @property
    def _agreed(self) -> dict[str, Any]:
        return self._channel.standing.facts.get(self._fact, self._last_agreed)

    def _agree_on_length(self, steps: int | None, batch_size: int | None = None) -> int | None:
        name = self._channel.name
        if self.samples == 0 or steps == 0:
            raise UsageError(f"Site {name} has no training batch. Give it samples, or a smaller batch under drop_last.")
        own = {"name": name, "samples": self.samples, "steps": steps, "batch_size": batch_size}
        self._last_agreed: dict[str, Any] = self._channel.agree(self._fact, own, _longest)
        if self.samples is None and None not in self._last_agreed["samples"].values():
            raise UsageError(
                f"The other sites count by their samples, but the data of {name} has no length. Give it one."
            )
        return self._last_agreed["steps"]


class _OwnSet(_Own, IndexedLoader):
    @override
    def _count_steps(self) -> int:
        loader, replicas = self.original, self._channel.replicas
        self._shards = _Repeated(loader.dataset)  # type: ignore[assignment]
        self._prepare_reading()
        self.samples, self._size = len(loader.dataset), loader.batch_size * replicas
        own_steps = self.samples // self._size if loader.drop_last else -(-self.samples // self._size)
        steps = self._agree_on_length(own_steps, self._size)
        if steps is None:
            raise UsageError("Another site's training data has no length. Pass streams at all sites, or at none.")
        longest = self._agreed["longest"]
        is_alike = longest["batch_size"] == self._size and -(-longest["samples"] // self._size) >= steps
        is_own = own_steps == steps and not is_alike
        self._share = self.samples if is_own else longest["samples"] if is_alike else steps * self._size
        self._share = max(self._share, steps * self._size * loader.drop_last)
        return steps

    @override
    def _order(self, node: int, epoch: int) -> list[Any]:
        """Of a site's batch, each of its devices takes a part."""
        order, inside = super()._order(node, epoch), self._channel.inside
        return (order + order[-1:] * (-len(order) % inside.size))[inside.rank :: inside.size]

    @override
    def _records_of(self, node: int) -> int:
        return len(self.original.dataset) if node == self._channel.rank else super()._records_of(node)


class _OwnStream(_Own):
    """Any other loader is read as it is. One that runs out starts over."""

    @override
    def _count_steps(self) -> int | None:
        loader, trainer, replicas = self.original, self._readers.trainer, self._channel.replicas
        samplers = (getattr(loader, name, None) for name in ("batch_sampler", "sampler"))
        #: Among how many of the site's devices its batches are dealt.
        self._turns = 1 if any(replicas_of(each) > 1 for each in samplers) else replicas
        batches, self.samples = sized_len(loader), sized_len(getattr(loader, "dataset", None))
        if self.samples is None and batches is not None:
            self.samples = batches * (getattr(loader, "batch_size", None) or 1)
        steps = self._agree_on_length(batches and -(-batches // self._turns))
        if steps is None and not isinstance(trainer.limit_train_batches, int) and trainer.max_steps < 0:
            raise UsageError(
                "The sites' streams have no common end. Set the Trainer's limit_train_batches or max_steps."
            )
        return steps

    @override
    def _read(self, epoch: int, start: int, trainees: Callable[[int], list[int]]) -> Iterator[list[Any]]:
        complaint = f"Site {self._channel.name} has no samples. Give it at least one."
        laps = endless_laps(lambda lap: self._once(epoch, lap), complaint)
        own = itertools.islice(laps, self._channel.inside.rank % self._turns, None, self._turns)
        return ([batch] for batch in itertools.islice(own, start, self._steps))

    @override
    def _read_alone(self, node: int, epoch: int) -> Iterable[Any]:
        return self._once(epoch, 0)

    def _once(self, epoch: int, lap: int) -> Iterator[Any]:
        for part in (self.original, *(getattr(self.original, name, None) for name in ("sampler", "batch_sampler"))):
            if not isinstance(part, DataLoader) and callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch + lap * 2**20)
        return self._readers.seeded(self.original, self._channel.rank, f"{epoch}/{lap}")


class _Repeated:
    """The same data set under any node's number."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, node: int) -> Any:
        return self._dataset


def _fact_of(index: int) -> str:
    return f"training loader {index}"


def _longest(parts: list[dict[str, Any]]) -> dict[str, Any]:
    longest = max(parts, key=lambda each: (each["steps"] or 0, each["samples"] or 0))
    return {
        "steps": None if any(each["steps"] is None for each in parts) else longest["steps"],
        "longest": longest,
        "samples": {each["name"]: each["samples"] for each in parts},
    }
