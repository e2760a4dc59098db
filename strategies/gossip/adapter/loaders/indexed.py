"""A map-style data set. Each process reads only its own nodes' samples, in one pool of workers."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import sized_len
from lightning_utilities import apply_to_collection
from torch.utils.data import DataLoader, Dataset, DistributedSampler, RandomSampler, SequentialSampler

from litflock.common.errors import UsageError
from litflock.strategies.gossip.adapter.loaders.base import ALL_NODES, NodeLoader, worker_settings
from litflock.strategies.gossip.adapter.loaders.by_process import (
    draws_of_all_ranks,
    is_own_set,
    is_plain_distributed,
    replicas_of,
)
from litflock.strategies.gossip.adapter.loaders.private import (
    PrivateSampling,
    batches_in_laps,
    batches_of,
    poisson_batches,
)
from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.site.streams import borrowed_generators, seed_generators

#: For each node that reads in one step: its number, the seed of its augmentation, and its indices.
_Step = list[tuple[int, int, Any]]
# Fewer draws than this may miss each other by chance.
_ENOUGH_DRAWS = 16


class IndexedLoader(NodeLoader):
    #: Whether the rule may give a node larger batches. A real site chooses its own batch size.
    _may_enlarge = False

    def _count_steps(self) -> int:
        loader = self.original
        self._may_enlarge = self._shards is not None
        self._prepare_reading()
        self._share = self._longest_shard() if self._shards is not None else -(-self._count_draws() // self._nodes)
        if self._own_batches:
            return self._share
        if loader.drop_last and self._share < loader.batch_size:
            raise UsageError(f"drop_last leaves no batch of a node's {self._share} samples. Lower the batch size.")
        return self._share // loader.batch_size if loader.drop_last else -(-self._share // loader.batch_size)

    def _prepare_reading(self) -> None:
        loader = self.original
        self._plan: list[_Step] = []
        self._workers: DataLoader[Any] | None = None
        self._own_batches = loader.batch_size is None
        has_batch_sampler = self._own_batches and loader.batch_sampler is not None
        self._sampler = loader.batch_sampler if has_batch_sampler else loader.sampler
        self._reader = _Reader(self._shards or loader.dataset, self._shards is not None, loader)
        #: The latest epoch for which the sampler was asked, and what it drew.
        self._drawn: tuple[int, list[Any]] | None = None

    def _longest_shard(self) -> int:
        assert self._shards is not None
        if self._own_batches or not (type(self._sampler) is SequentialSampler or self._only_shuffles):
            raise UsageError("Data that is split by node takes no custom sampler. Use `shuffle` and `batch_size`.")
        if empty := [node for node, shard in enumerate(self._shards) if len(shard) == 0]:
            raise UsageError(f"Node {empty[0]} has no samples. Give every node at least one.")
        return max(map(len, self._shards))

    def _count_draws(self) -> int:
        readers, sampler, channel = self._readers, self._sampler, self._readers.channel
        # On one host, sets of one length are taken for one set, as DDP takes them.
        if (readers.is_split_by_process or readers.trainer.num_nodes > 1) and is_own_set(self.original, readers):
            _refuse_own_sets()
        if is_plain_distributed(sampler):
            total = len(self.original.dataset)
        elif (total := sized_len(sampler)) is None:  # type: ignore[assignment]
            raise UsageError(f"{type(sampler).__name__} has no length, so it cannot be split. Give it `__len__`.")
        elif replicas_of(sampler) > 1:
            total = len(self._draw(0))
        if len(set(channel.all_gather("setup", total))) > 1:
            _refuse_own_sets()
        if total < self._nodes:
            what = "batches" if self._own_batches else "samples"
            raise UsageError(f"{total} {what} are too few for {self._nodes} nodes. Use fewer nodes or more data.")
        return total

    @property
    def _only_shuffles(self) -> bool:
        kind, sampler = type(self._sampler), self._sampler
        is_random = kind is RandomSampler or (kind.__name__ == "RandomSampler" and "torchdata" in kind.__module__)
        return is_random and not sampler.replacement and len(sampler) == len(self.original.dataset)

    def _read(self, epoch: int, start: int, trainees: Callable[[int], list[int]]) -> Iterable[list[Any]]:
        is_first = self._drawn is None
        if self._shards is None:
            drawn = self._draw(epoch)
            if is_first and not (is_plain_distributed(self._sampler) or self._only_shuffles):
                self._refuse_hidden_shares(drawn)
        self._plan[:] = self._steps_of(epoch, start, trainees)
        if self.original.num_workers == 0 and not self.original.pin_memory:
            return map(self._reader.__getitem__, self._plan)
        if self._workers is None:
            settings = worker_settings(self.original)
            self._workers = DataLoader(self._reader, None, sampler=self._plan, collate_fn=list, **settings)
        return self._workers

    def _read_alone(self, node: int, epoch: int) -> Iterable[Any]:
        if self._shards is None and self._drawn is None:
            self._draw(epoch)
        return (self._reader[step][0] for step in self._steps_of(epoch, 0, lambda _: [node]))

    def _steps_of(self, epoch: int, start: int, trainees: Callable[[int], list[int]]) -> list[_Step]:
        if (private := self.private_sampling) is not None:
            batches = cache(lambda node: self._private_batches(private, node, epoch))
            return [
                [(node, private.seed(node, "batch", f"{epoch}/{step}"), batches(node)[step]) for node in trainees(step)]
                for step in range(start, len(self))
            ]
        order = cache(lambda node: self._order(node, epoch))

        def part(node: int, step: int) -> tuple[int, int, Any]:
            size = 1 if self._own_batches else self.original.batch_size * self._multiple(node)
            indices = order(node)[step] if self._own_batches else order(node)[step * size : (step + 1) * size]
            return node, self._readers.seed(node, "batch", f"{epoch}/{step}"), indices

        return [[part(node, step) for node in trainees(step)] for step in range(start, len(self))]

    def _order(self, node: int, epoch: int) -> list[Any]:
        """A shard shorter than the longest starts over, so that all nodes take the same steps."""
        if self._shards is None:
            # Padded from the start and dealt round, as `DistributedSampler` does.
            assert self._drawn is not None
            drawn = self._drawn[1]
            return [drawn[index % len(drawn)] for index in range(node, self._share * self._nodes, self._nodes)]
        size, share = len(self._shards[node]), self._share * self._multiple(node)
        if isinstance(self._sampler, SequentialSampler):
            return (np.arange(epoch * share, (epoch + 1) * share) % size).tolist()
        generator = torch.Generator().manual_seed(self._readers.seed(node, "order", epoch))
        laps = [torch.randperm(size, generator=generator) for _ in range(-(-share // size))]
        return torch.cat(laps)[:share].tolist()

    def _multiple(self, node: int) -> int:
        algorithm = self._readers.trainer.strategy.algorithm  # type: ignore[attr-defined]
        return algorithm.batch_multiple(node) if self._may_enlarge else 1

    def sampling_rate(self, node: int) -> float | None:
        if type(self._sampler).__module__ == "opacus.utils.uniform_sampler":
            return self._sampler.sample_rate
        is_uniform = type(self._sampler) is SequentialSampler or self._only_shuffles
        if self._own_batches or not (is_uniform or is_plain_distributed(self._sampler)):
            return None
        return min(1.0, self.original.batch_size / self._records_of(node))

    def _records_of(self, node: int) -> int:
        return len(self.original.dataset) if self.sample_counts is None else self.sample_counts[node]

    def _private_batches(self, private: PrivateSampling, node: int, epoch: int) -> list[list[int]]:
        records, size, rate = self._records_of(node), self.original.batch_size, self.sampling_rate(node)
        assert rate is not None
        generator = private.generator(node, "order", epoch)
        if private.is_poisson or self._own_batches:
            return poisson_batches(generator, records, rate, len(self))
        if self._shards is None:
            order = private.generator(ALL_NODES, "order", epoch).permutation(records)
            return batches_of(np.resize(order, self._share * self._nodes)[node :: self._nodes], size)
        if records == self._share:
            return batches_of(generator.permutation(records), size)
        return batches_in_laps(generator, records, size, self._readers.trainer.accumulate_grad_batches, len(self))

    def _draw(self, epoch: int) -> list[Any]:
        """All that the sampler draws in an epoch, for all nodes."""
        if self._drawn is not None and self._drawn[0] == epoch:
            return self._drawn[1]
        sampler, dataset = self._sampler, self.original.dataset
        if is_plain_distributed(sampler):
            sampler = DistributedSampler(dataset, 1, 0, shuffle=sampler.shuffle, seed=sampler.seed)
        elif self._only_shuffles:
            sampler = DistributedSampler(dataset, 1, 0, seed=self._position.seed)
        seed = self._readers.seed(ALL_NODES, "order", epoch)
        for part in (sampler, getattr(sampler, "sampler", None)):
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)  # type: ignore[union-attr]
            if isinstance(getattr(part, "generator", None), torch.Generator):
                part.generator.manual_seed(seed)  # type: ignore[union-attr]
        with borrowed_generators():
            seed_generators(seed)
            self._drawn = epoch, draws_of_all_ranks(sampler, self._readers.channel)
        return self._drawn[1]

    def _refuse_hidden_shares(self, drawn: list[Any]) -> None:
        """A sampler may ask for its rank without saying so, and then no two processes draw the same sample."""
        indices = itertools.chain.from_iterable(drawn) if self.original.batch_sampler is self._sampler else drawn
        by_rank = self._readers.channel.all_gather("setup", set(map(repr, indices)))
        distinct = len(set().union(*by_rank))
        if len(by_rank) > 1 and distinct == sum(map(len, by_rank)) >= max(_ENOUGH_DRAWS, len(self.dataset) // 2):
            raise UnsupportedError(
                f"{type(self._sampler).__name__} draws other samples on each process, of which gossip would deal out "
                "only a part. Let it draw all of them, or give it the attributes `num_replicas` and `rank`."
            )


def _refuse_own_sets() -> None:
    raise UnsupportedError(
        "Each process has a data set of its own, of which gossip would deal out only a part. Give every process the "
        "whole set, in the same order, or give each node its own with NodeDataModule."
    )


class _Reader(Dataset[list[Any]]):
    """Fetches one step's batches. Each node's augmentation draws from its own seed."""

    def __init__(self, data: Sequence[Any], is_split: bool, loader: DataLoader[Any]) -> None:
        self._data, self._is_split = data, is_split
        self._collate, self._batched = loader.collate_fn, loader.batch_sampler is not None

    def __getitem__(self, step: _Step) -> list[Any]:
        batches = []
        with borrowed_generators():
            for node, seed, indices in step:
                seed_generators(seed)
                batches.append(self._batch(self._data[node] if self._is_split else self._data, indices))
        return batches

    def _batch(self, dataset: Any, indices: Any) -> Any:
        if self._batched and isinstance(indices, list) and not indices:
            # Poisson sampling may draw no record, from which a collate function cannot tell the shapes.
            return apply_to_collection(self._batch(dataset, [0]), torch.Tensor, lambda each: each[:0].clone())
        return self._collate(self._fetch(dataset, indices))

    def _fetch(self, dataset: Any, indices: Any) -> Any:
        if not self._batched:
            return dataset[indices]
        many = getattr(dataset, "__getitems__", None)
        return many(indices) if many else [dataset[index] for index in indices]
