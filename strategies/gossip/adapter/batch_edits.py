"""What the hooks that are handed a batch get, and how their changes to it reach each node once."""

import inspect
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback

from litflock.common.batches import NodeBatches
from litflock.common.lightning import PortableCallback
from litflock.common.sample_counts import SampleCounters
from litflock.strategies.gossip.adapter.joined_batches import NotJoinable, join
from litflock.strategies.gossip.adapter.owners import callback_table
from litflock.strategies.gossip.adapter.run import Run
from litflock.strategies.gossip.execution.bytecode import may_return_a_value, mentions_variable
from litflock.strategies.gossip.site.attributes.copies import Snapshot, undoer

Hook = Callable[..., Any]


def takes_all_batches(callback: Callback, name: str) -> bool:
    """Whether the hook gets the `NodeBatches`, as those of litflock do, to count samples over all nodes."""
    ours = (base for base in type(callback).__mro__ if base.__module__.startswith("litflock."))
    is_ours = any(name in vars(base) for base in ours if base is not PortableCallback)
    return getattr(callback, "takes_all_batches", is_ours)


def may_answer(hook: Hook) -> bool:
    """Whether the hook may return something other than None."""
    code = getattr(hook, "__code__", None)
    return code is None or may_return_a_value(code)


def _reads_argument(hook: Hook, position: int) -> bool:
    if (code := getattr(inspect.unwrap(hook), "__code__", None)) is None:
        return True
    names = [name for name, each in inspect.signature(hook).parameters.items() if each.kind <= each.VAR_POSITIONAL]
    return mentions_variable(code, names[min(position, len(names) - 1)]) if names else True


class CallbackBatchHook:
    """A batch hook of a callback that runs once per process. It gets every sample once.

    In training that is the nodes' joined batch, and in evaluation the average model's. Batches that cannot be joined
    come in one call each. Once `on_*_batch_start` is seen to change a batch, the call is taken back, and `per_node`
    runs from then on.
    """

    def __init__(self, run: Run, callback: Callback, hook: Hook, per_node: Hook | None) -> None:
        self._run = run
        self._callback = callback
        self._hook = hook
        self._per_node = per_node
        #: After the Trainer and the module come the outputs, where there are any, and the batch.
        self._place = 2 if per_node else 3
        self._reads_outputs = per_node is None and _reads_argument(hook, 2)
        self._reads_batch = _reads_argument(hook, self._place)
        self._counters: dict[Any, SampleCounters] = {}
        self._edits = False
        self.__wrapped__ = hook

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        batch = args[self._place]
        if not isinstance(batch, NodeBatches):
            return self._hook(*args, **kwargs)
        if not batch.batches:
            # No node of this process takes part in the round.
            stand_in = batch.stand_in  # type: ignore[attr-defined]
            return self._hook(*args[: self._place], stand_in, *args[self._place + 1 :], **kwargs)
        if self._per_node is not None:
            self._run.nodes.attributes.spread_changes()
        if self._per_node is None or not self._reads_batch or len(self._run.channel.ranks) == 1 == len(batch.batches):
            for outputs, own in self._portions(args[2], batch):
                self._hook(*args[:2], *[outputs] * (self._per_node is None), own, *args[self._place + 1 :], **kwargs)
            return None
        # In evaluation the sites are ahead of the average model, whose batch would tell of an edit too late.
        if not self._edits and (not self._run.trainer.training or self._is_edited(batch, args, kwargs)):
            self._edits = True
            self._run.nodes.attributes.add(callback_table(self._callback))
        return self._per_node(*args, **kwargs) if self._edits else None

    def _is_edited(self, batch: NodeBatches, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Call the hook, and take that back if it changes a batch."""
        attributes, undo = self._run.nodes.attributes, undoer(self._callback)
        for _, own in self._portions(None, batch):
            snapshot = _snapshot(own)
            self._hook(*args[:2], own, *args[3:], **kwargs)
            if snapshot and snapshot.differs(own):
                batch.batches[:] = [snapshot.copy() if each is own else each for each in batch.batches]
                undo()
                attributes.undo_changes()
                return True
        return False

    def _portions(self, outputs: Any, batch: NodeBatches) -> list[tuple[Any, Any]]:
        """The outputs and the batch for each call. What the hook never reads is left as it is."""
        run = self._run
        slots = [slot for slot in run.slots_for_callbacks() if batch.batches[slot] is not None] or [0]
        if len(slots) == 1 or not (self._reads_outputs or self._reads_batch):
            return [(outputs, batch.batches[slots[0]])]
        if self._reads_outputs and not (slots := [slot for slot in slots if not _is_empty(run.outputs[slot])]):
            return [(outputs, batch.batches[0])]
        results = [run.outputs[slot] if self._reads_outputs else outputs for slot in slots]
        batches = [batch.batches[slot] for slot in slots]
        sizes = list(map(self._count, batches))
        try:
            outputs = join(results, sizes, are_results=True) if self._reads_outputs else outputs
            return [(outputs, join(batches, sizes) if self._reads_batch else batches[0])]
        except NotJoinable:
            return list(zip(results, batches, strict=True))

    def _count(self, batch: Any) -> int | None:
        trainer = self._run.trainer
        if (stage := trainer.state.stage) not in self._counters:
            loaders = trainer.train_dataloader if trainer.training else self._run.evaluation_loaders
            self._counters[stage] = SampleCounters(loaders, combined=trainer.training)
        return self._counters[stage](batch, self._run.logs.loader or 0)


def _is_empty(output: Any) -> bool:
    return output is None or (isinstance(output, dict) and not output)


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
