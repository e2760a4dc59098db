"""Hooks that are handed a batch get one node's own, and what they do to it reaches each node once."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback

from litflock.common.batches import NodeBatches
from litflock.common.lightning import PortableCallback
from litflock.strategies.gossip.adapter.owners import callback_table
from litflock.strategies.gossip.site.attributes.copies import Snapshot
from litflock.strategies.gossip.site.nodes import Nodes

Hook = Callable[..., Any]
_LIGHTNING = ("lightning.", "pytorch_lightning.")


def takes_all_batches(callback: Callback, name: str) -> bool:
    """Whether the hook gets the `NodeBatches`, as those of litflock do, to count samples over all nodes."""
    ours = (base for base in type(callback).__mro__ if base.__module__.startswith("litflock."))
    is_ours = any(name in vars(base) for base in ours if base is not PortableCallback)
    return getattr(callback, "takes_all_batches", is_ours)


class CallbackBatchHook:
    """A batch hook of a callback that runs once per process, and gets the first node's batch.

    Once `on_*_batch_start` is seen to change that batch, the call is taken back, and `per_node` runs from then on.
    """

    def __init__(self, nodes: Nodes, callback: Callback, hook: Hook, per_node: Hook | None) -> None:
        self._nodes = nodes
        self._callback = callback
        self._hook = hook
        self._per_node = None if str(getattr(hook, "__module__", "")).startswith(_LIGHTNING) else per_node
        self._edits = False
        self.__wrapped__ = hook

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        batch = next((each for each in args if isinstance(each, NodeBatches)), None)
        if batch is None:
            return self._hook(*args, **kwargs)
        if not batch.batches:
            # No node of this process takes part in the round.
            return self._hook(*(batch.stand_in if each is batch else each for each in args), **kwargs)
        if not self._edits:
            slot = next((slot for slot, each in enumerate(batch.batches) if each is not None), 0)
            first = batch.batches[slot]
            snapshot = self._per_node and _snapshot(first)
            undo = _undoer(self._callback)
            if snapshot:
                self._nodes.attributes.spread_changes()
            result = self._hook(*(first if each is batch else each for each in args), **kwargs)
            if not snapshot or not snapshot.differs(first):
                return result
            self._edits = True
            batch.batches[slot] = snapshot.copy()
            undo()
            self._nodes.attributes.undo_changes()
            self._nodes.attributes.add(callback_table(self._callback))
        assert self._per_node is not None
        return self._per_node(*args, **kwargs)


class SharedBatch:
    """One evaluation batch for all slots. A slot whose hook changes it ends up with a copy of its own."""

    def __init__(self, batch: Any) -> None:
        self._snapshot = _snapshot(batch)
        self._spare = [batch]
        self._edited: dict[int, Any] = {}

    def lend(self, slot: int, hook: Callable[[Any], Any]) -> Any:
        if self._snapshot is None:
            return hook(self._spare[0])
        batch = self._spare.pop() if self._spare else self._snapshot.copy()
        result = hook(batch)
        if self._snapshot.differs(batch):
            self._edited[slot] = batch
        else:
            self._spare.append(batch)
        return result

    def by_slot(self, slots: int) -> NodeBatches | None:
        """None where no slot has changed it."""
        if self._snapshot is None or not self._edited:
            return None
        unchanged = self._spare[0] if self._spare else self._snapshot.copy()
        return NodeBatches([self._edited.get(slot, unchanged) for slot in range(slots)])


def _snapshot(batch: Any) -> Snapshot | None:
    """None for a batch that cannot be copied, such as an iterator."""
    try:
        return Snapshot(batch, lambda _: False)
    except Exception:
        return None


def _undoer(callback: Callback) -> Callable[[], None]:
    """Takes back what a hook assigns to the callback, or appends to its lists."""
    before = dict(vars(callback))
    lengths = [(value, len(value)) for value in before.values() if isinstance(value, list)]

    def undo() -> None:
        vars(callback).clear()
        vars(callback).update(before)
        for value, length in lengths:
            del value[length:]

    return undo
