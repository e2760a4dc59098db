"""Data that can only be read in order: one stream for all nodes, one a process, or one a node."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.distributed.checkpoint.stateful import Stateful

from litflock.common.batches import endless_laps
from litflock.common.errors import UsageError
from litflock.strategies.gossip.adapter.loaders.base import ALL_NODES, NodeLoader, loader_of_shard
from litflock.strategies.gossip.adapter.loaders.by_process import differs_by_process

# The Trainer may have fetched one step more than it has trained on.
_STATES_KEPT = 3


class DealtStream(NodeLoader):
    """Any iterable. Every process reads all of it, and node i takes the i-th of every N batches.

    A stream that gives each process other batches, as one written for DDP does, is dealt to that process's nodes.
    """

    def _count_steps(self) -> int | None:
        channel, total = self._readers.channel, sized_len(self.original)
        self._is_own: bool | None = False if channel.size == 1 else None
        #: What a loader with a state of its own said after each of the latest steps, by epoch and steps done.
        self._states: dict[tuple[int, int], Any] = {}
        if total is None:
            return None
        if self._is_own is None:
            self._is_own = differs_by_process(self._take(self._stream(0), 1), channel)
        if self._is_own:
            return max(channel.all_gather("setup", -(-total // len(self._held))))
        if total < self._nodes:
            raise UsageError(f"{total} batches are too few for {self._nodes} nodes. Use fewer nodes or more data.")
        return total // self._nodes

    def state_dict(self) -> dict[str, Any]:
        epoch, steps = self._position.epoch, self._position.batch
        state = self._states.get((epoch, steps))
        return {} if state is None else {"epoch": epoch, "steps": steps, "loader": state}

    def _read(self, epoch: int, start: int, trainees: Callable[[int], list[int]]) -> Iterator[list[Any]]:
        first = self._restore(epoch, start)
        stream = self._stream(epoch, first * self._nodes)
        if self._is_own is None:
            head = self._take(stream, 1)
            self._is_own = differs_by_process(head, self._readers.channel)
            stream = itertools.chain(head, stream)
        rounds = self._own_rounds(stream, epoch) if self._is_own else self._common_rounds(stream, epoch, first)
        for step, batches in enumerate(rounds, first):
            if step >= start:
                yield [batches[node] for node in trainees(step)]

    def _read_alone(self, node: int, epoch: int) -> Iterable[Any]:
        among = self._held if self._is_own else range(self._nodes)
        return itertools.islice(self._stream(epoch), among.index(node), None, len(among))

    def _common_rounds(self, stream: Iterator[Any], epoch: int, first: int) -> Iterator[Any]:
        for done in itertools.count(first + 1):
            if len(batches := self._take(stream, self._nodes)) < self._nodes:
                if done == 1:
                    raise UsageError(f"The stream has fewer batches than the {self._nodes} nodes. Use fewer nodes.")
                return
            if isinstance(self.original, Stateful):
                self._states[epoch, done] = copy.deepcopy(self.original.state_dict())
                self._states = dict(list(self._states.items())[-_STATES_KEPT:])
            yield batches

    def _own_rounds(self, stream: Iterator[Any], epoch: int) -> Iterator[Any]:
        """A stream that ends before another starts over. Without lengths, the processes have to ask each other."""
        again = endless_laps(
            lambda lap: self._stream(f"{epoch}/{lap}"), f"Rank {self._readers.channel.rank}'s stream is empty."
        )
        for _ in itertools.count() if self._steps is None else range(self._steps):
            batches = self._take(stream, len(self._held))
            if self._steps is None and not any(self._readers.channel.all_gather("control", bool(batches))):
                return
            yield dict(zip(self._held, itertools.chain(batches, again), strict=False))

    def _restore(self, epoch: int, start: int) -> int:
        """Give the loader its stored state. Returns the step at which it then stands."""
        restored, self._restored = self._restored, {}
        if not restored:
            return 0
        self.original.load_state_dict(restored["loader"])
        if (restored["epoch"], restored["steps"]) == (epoch, start):
            return start
        # The state belongs to the epoch before, which this iterator takes up and leaves.
        iter(self.original)
        return 0

    def _stream(self, epoch: object, start: int = 0) -> Iterator[Any]:
        return self._readers.seeded(self.original, ALL_NODES, epoch, start)

    @staticmethod
    def _take(stream: Iterator[Any], count: int) -> list[Any]:
        return list(itertools.islice(stream, count))


class StreamPerNode(NodeLoader):
    """An IterableDataset per node. One that runs out starts over, as no node can know when the others end."""

    def _count_steps(self) -> int | None:
        assert self._shards is not None
        trainer = self._readers.trainer
        sizes = [sized_len(loader_of_shard(self.original, shard)) for shard in self._shards]
        if None not in sizes:
            return max(size or 0 for size in sizes)
        if not isinstance(trainer.limit_train_batches, int) and trainer.max_steps < 0:
            raise UsageError("Streams per node have no common end. Set the Trainer's limit_train_batches or max_steps.")
        return None

    def _read(self, epoch: int, start: int, trainees: Callable[[int], list[int]]) -> Iterator[list[Any]]:
        streams: dict[int, Iterator[Any]] = {}
        for step in itertools.islice(itertools.count(), self._steps):
            for node in set(trainees(step)) - streams.keys():
                streams[node] = self._endless_for(node, epoch)
            batches = [next(streams[node]) for node in trainees(step)]
            if step >= start:
                yield batches

    def _read_alone(self, node: int, epoch: int) -> Iterable[Any]:
        return self._once_for(node, epoch, 0)

    def _once_for(self, node: int, epoch: int, lap: int) -> Iterator[Any]:
        assert self._shards is not None
        return self._readers.seeded(loader_of_shard(self.original, self._shards[node]), node, f"{epoch}/{lap}")

    def _endless_for(self, node: int, epoch: int) -> Iterator[Any]:
        complaint = f"Node {node} has no samples. Give every node at least one."
        return endless_laps(lambda lap: self._once_for(node, epoch, lap), complaint)
