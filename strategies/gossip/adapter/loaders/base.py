"""What all of gossip's training loaders have in common."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning_utilities import apply_to_collection
from torch.utils.data import DataLoader, IterableDataset

from litflock.common.batches import NodeBatches
from litflock.common.protocols import SplitByNode
from litflock.strategies.gossip.adapter import internals
from litflock.strategies.gossip.adapter.loaders.private import PrivateSampling
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.presence import Presence
from litflock.strategies.gossip.site.store import AVERAGE_NODE
from litflock.strategies.gossip.site.streams import Position, borrowed_generators, node_seed, seed_generators

ALL_NODES = -1
_WORKER_SETTINGS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


@dataclass(frozen=True, kw_only=True)
class Readers:
    """The nodes that a loader serves, and where their run stands."""

    trainer: Trainer
    channel: Channel
    position: Position
    presence: Presence
    #: Whether the user has told the Trainer that each process's loader is its own share already.
    is_split_by_process: bool
    #: On a resume, each training loader's state. They are built before Lightning would hand it to them.
    saved_states: list[dict[str, Any]] = field(default_factory=list)
    loaders_built: Iterator[int] = field(default_factory=itertools.count)

    @property
    def nodes(self) -> int:
        return len(self.channel.ranks)

    def seed(self, node: int, purpose: str, moment: object) -> int:
        return node_seed(self.position.seed, node, purpose, moment)

    def seeded(self, batches: Iterable[Any], node: int, epoch: object, start: int = 0) -> Iterator[Any]:
        """Iterate with the generators seeded before each item, so that every process sees the same items."""
        iterator = None
        for index in itertools.count(start):
            with borrowed_generators():
                seed_generators(self.seed(node, "stream", f"{epoch}/{index}"))
                try:
                    iterator = iter(batches) if iterator is None else iterator
                    batch = next(iterator)
                except StopIteration:
                    return
            yield batch


class NodeLoader:
    """Gives the Trainer `NodeBatches`, and a hook plain batches. Other attributes are those of the user's loader."""

    #: Set under Opacus, once `configure_optimizers` has returned.
    private_sampling: PrivateSampling | None = None

    def __init__(self, loader: Any, shards: list[Any] | None, readers: Readers) -> None:
        self.original, self._shards, self._readers = loader, shards, readers
        self._position, self._held, self._nodes = readers.position, readers.channel.held, readers.nodes
        self._restored = readers.saved_states.pop(0) if readers.saved_states else {}
        self._steps = self._count_steps()
        sizes: list[Any] = [None] if shards is None else list(map(sized_len, shards))
        self.sample_counts: list[int] | None = None if None in sizes else sizes

    def __len__(self) -> int:
        if self._steps is None:
            raise TypeError("This loader has no length.")
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        if internals.is_read_by_trainer():
            return self._for_trainer()
        node = self._readers.trainer.strategy.current_node  # type: ignore[attr-defined]
        if node in (None, AVERAGE_NODE):
            return iter(self.original)
        return iter(self._read_alone(node, max(0, self._position.epoch)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)

    def state_dict(self) -> dict[str, Any]:
        """Nothing, as the position is in the strategy's state. It tells Lightning that this loader resumes."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    @property
    def is_pooled(self) -> bool:
        """Whether all nodes draw from the same records."""
        return self._shards is None

    def sampling_rate(self, node: int) -> float | None:
        """The chance that a given record is in a private batch of this node. None where that has no known bound."""
        return 1.0

    def _for_trainer(self) -> Iterator[NodeBatches]:
        # A generator starts at the first batch, by which time a resumed Trainer knows where it stands.
        position, trainer = self._position, self._readers.trainer
        if self._steps is None:
            done = start = 0 if position.epoch_is_over else position.batch
            epoch = position.epoch + (start == 0)
        else:
            done = trainer.fit_loop.batch_idx + 1
            # Beside a longer loader, this one starts over within the epoch.
            lap, start = divmod(done, self._steps)
            epoch = position.epoch + (done == 0) + lap * 2**20
            if done and done >= trainer.num_training_batches:
                return
        stand_in = cache(lambda: next(iter(self._read_alone(self._held[0], 0))))
        for batches in self._read(epoch, start, self._trainees(done, start)):
            yield NodeBatches(batches) if batches else IdleBatches([], stand_in())

    def _trainees(self, done: int, start: int) -> Callable[[int], list[int]]:
        """The nodes of this process that train on each of this pass's batches."""
        steps, trainer, presence = self._position.steps, self._readers.trainer, self._readers.presence
        if not presence.leaves_out_nodes:
            return lambda _: self._held

        def trainees(batch: int) -> list[int]:
            accumulated = trainer.accumulate_grad_batches
            return presence.held_at(steps + (done + batch - start) // accumulated - done // accumulated)

        return trainees

    def _count_steps(self) -> int | None:
        raise NotImplementedError

    def _read(self, epoch: int, start: int, trainees: Callable[[int], list[int]]) -> Iterable[list[Any]]:
        raise NotImplementedError

    def _read_alone(self, node: int, epoch: int) -> Iterable[Any]:
        """One node's batches of an epoch, with no call to another process and no effect on training."""
        raise NotImplementedError


@dataclass
class IdleBatches(NodeBatches):
    """For a process that holds none of a round's nodes. Its callbacks still need a batch to look at."""

    stand_in: Any


def shards_of(loader: Any) -> list[Any] | None:
    dataset = getattr(loader, "dataset", None)
    return list(dataset.node_datasets) if isinstance(dataset, SplitByNode) else None


def is_indexed(loader: Any) -> bool:
    """Whether the loader does nothing but fetch what its sampler draws, so that we can do that in its place."""
    dataset, reads = getattr(loader, "dataset", None), type(loader).__iter__
    # torchdata's loader adds only its position, which gossip keeps itself, and the state of a data set that has one.
    is_torchdatas = reads.__qualname__ == "StatefulDataLoader.__iter__" and not hasattr(dataset, "state_dict")
    return (reads is DataLoader.__iter__ or is_torchdatas) and not isinstance(dataset, IterableDataset)


def worker_settings(loader: Any) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in _WORKER_SETTINGS}


def loader_of_shard(loader: Any, shard: Any, **settings: Any) -> DataLoader[Any]:
    batching = {"collate_fn": loader.collate_fn, "drop_last": loader.drop_last}
    return DataLoader(shard, loader.batch_size, **batching, **{**worker_settings(loader), **settings})


def training_loaders(trainer: Trainer) -> list[NodeLoader]:
    loaders: list[NodeLoader] = []
    apply_to_collection(trainer.train_dataloader, NodeLoader, loaders.append)
    return loaders


def sample_counts(trainer: Trainer) -> tuple[int, ...] | None:
    """Each node's samples over all training loaders, where those are split by node and have lengths."""
    counts = [loader.sample_counts for loader in training_loaders(trainer) if loader.sample_counts is not None]
    return tuple(map(sum, zip(*counts, strict=True))) if counts else None
