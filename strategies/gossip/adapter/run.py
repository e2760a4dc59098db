"""What `fit`, `validate` and `test` have in common under gossip."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule, LightningModule
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from litflock.common.batches import NodeBatches
from litflock.common.lightning import overrides
from litflock.strategies.gossip.adapter import internals, upload
from litflock.strategies.gossip.adapter.breaks import Breaks
from litflock.strategies.gossip.adapter.loaders import Readers
from litflock.strategies.gossip.adapter.loaders.evaluation import SiteBatches
from litflock.strategies.gossip.adapter.logs import NodeLogs
from litflock.strategies.gossip.adapter.own_buffers import keep_own_buffers
from litflock.strategies.gossip.adapter.owners import owners_of
from litflock.strategies.gossip.adapter.steps import NodeSteps, step_runner
from litflock.strategies.gossip.execution.backend import whole_step
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.options import Options
from litflock.strategies.gossip.site.averaging import agree_on_shared, lend_personal
from litflock.strategies.gossip.site.nodes import Nodes
from litflock.strategies.gossip.site.outcome import Outcome
from litflock.strategies.gossip.site.records.section import adopt_nodes
from litflock.strategies.gossip.site.store import AVERAGE_NODE, Extent

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class Run:
    """The nodes of this process, their logs, and the evaluation of each node's model and of the average."""

    logs_class: Callable[..., NodeLogs] = NodeLogs

    def __init__(self, readers: Readers, options: Options, outcome: Outcome, stack: ExitStack) -> None:
        """The run's changes to the Trainer and the module last until `stack` closes."""
        trainer = self.trainer = readers.trainer
        self.channel = readers.channel
        self.position = readers.position
        self.presence = readers.presence
        self.options = options
        self.outcome = outcome
        self.nodes = _nodes_for(readers)
        self.breaks = Breaks(self.nodes)
        self._before_transfer = internals.defer_before_transfer(trainer, stack, self.is_per_node)
        self._guests = ExitStack()
        per_node = options.process.log_per_node
        self.logs = self.logs_class(trainer, self.nodes, self.channel, outcome.node_metrics, per_node)
        self.logs.avoids_waits = options.presence.max_staleness > 0
        self._choose_back_ends()
        self.nodes.on_new_layout.append(self._choose_back_ends)
        self._is_evaluating = False
        #: What each slot's latest step returned.
        self.outputs: list[Any] = []
        #: Each slot's own evaluation batch, where a per-node hook has changed the common one.
        self.edited_batch: NodeBatches | None = None
        self.is_attached = True

    def _choose_back_ends(self) -> None:
        self.steps = step_runner(self.trainer, self.nodes, self.options.process.fuse)

    def take_nodes(self, section: dict[str, Any] | None, extent: Extent = "weights") -> bool:
        """Take the nodes from a checkpoint, or from the last run, or else make them equal. True if they differ."""
        if section is not None:
            adopt_nodes(self.nodes, section, extent)
        elif all(self.channel.all_gather("setup", self.outcome.belongs_to(self.trainer.lightning_module))):
            self.nodes.adopt_held(self.outcome.states_of(self.channel.held))
        else:
            keep_own_buffers(self.nodes)
            self.nodes.start_equal()
            return False
        self.nodes.invalidate_average()
        # Weights that are equal on all nodes are held once, and may then be changed like one model's.
        tensors = self.nodes.tensors
        self.nodes.guards_edits = self.trainer.state.fn != "fit" and tensors.differ_in(tensors.layout.frozen.values())
        self.nodes.accept_weights()
        return True

    def is_per_node(self, batch: Any) -> bool:
        """Whether a loader of ours made this batch, or a part of it."""
        found: list[NodeBatches] = [batch] if isinstance(batch, NodeBatches) else []
        if not found and (self.trainer.training or self.logs.per_site):
            apply_to_collection(batch, NodeBatches, found.append, allow_frozen=True)
        return bool(found)

    def transfer(self, batch: Any, loader: int, to_device: Callable[[Any], Any]) -> NodeBatches:
        """Split a batch by slot, also where it is a list or dict of several loaders' batches, and move it."""
        trainer, slots = self.trainer, range(self.nodes.count + (not self.trainer.training))
        if not isinstance(batch, NodeBatches):
            batch = NodeBatches([apply_to_collection(batch, NodeBatches, lambda b, s: b.batches[s], s) for s in slots])
        batches, data = list(batch.batches), trainer.datamodule  # type: ignore[attr-defined]
        if not overrides(trainer.lightning_module, LightningModule, *_TRANSFER_HOOKS) and not (
            data is not None and overrides(data, LightningDataModule, *_TRANSFER_HOOKS)
        ):
            return replace(batch, batches=upload.to_device(batches, self.channel.device))

        def move(slot: int) -> None:
            batches[slot] = to_device(self._before_transfer(batches[slot], loader))

        self.nodes.each(move, "transfer", slots=[s for s in slots if trainer.training or batches[s] is not None])
        return replace(batch, batches=batches)

    def slots_for_callbacks(self) -> Sequence[int]:
        """Those whose batches hold each of this process's samples once."""
        return range(self.nodes.count) if self.trainer.training else [self.nodes.count]

    @property
    def evaluation_loaders(self) -> Any:
        return self.trainer.test_dataloaders if self.trainer.testing else self.trainer.val_dataloaders

    def begin_evaluation(self) -> None:
        self.logs.begin_evaluation(self.evaluation_loaders)
        if self.logs.per_site:
            self._guests.enter_context(self.nodes.all_seated())
        self.nodes.refuse_edits()
        self.nodes.refresh_average()
        self.update_average_attributes()
        self._is_evaluating = True
        self._guests.enter_context(self.nodes.evaluating())

    def update_average_attributes(self) -> None:
        """Give it what training has changed. What an evaluation changes is each slot's own."""
        if not self._is_evaluating and self.nodes.active is None:
            self.nodes.refuse_edits()
            self.nodes.attributes.update_average()
            self.nodes.attributes.mark_evaluated()

    @contextmanager
    def saving_the_average(self) -> Iterator[None]:
        """The average model's attributes are on show inside. Its tensors stay so, for the hooks that follow."""
        attributes, before = self.nodes.attributes, self.nodes.attributes.resting
        self.update_average_attributes()
        attributes.rest_on(self.nodes.count)
        self.nodes.tensors.show(self.nodes.count)
        try:
            yield
        finally:
            attributes.rest_on(before)

    def begin_evaluation_batch(self, batch: Any, loader: int | None) -> None:
        self.logs.loader, self.edited_batch = loader, None
        if isinstance(batch, SiteBatches):
            lend_personal(self.nodes.tensors, batch.slot_of_average)
            self.nodes.accept_weights()

    def evaluation_step(self, name: str, batch: Any, args: Sequence[Any]) -> Any:
        self.nodes.refresh_average()
        batch = batch if self.edited_batch is None else self.edited_batch
        batches = batch.batches if isinstance(batch, NodeBatches) else [batch] * (self.nodes.count + 1)
        self.logs.consensus.count(batches[-1], self.logs.loader)
        steps = NodeSteps(self.trainer, self.nodes, self.logs, name, batches, args)
        present = [slot for slot in steps.slots if batches[slot] is not None or batch is None]
        if len(present) == len(batches):
            self.outputs = self.steps.run(steps)
        else:
            # Some sites have run out of samples.
            outputs = self.nodes.each(partial(whole_step, steps), name, slots=present, moment=steps.moment)
            self.outputs = list(map(dict(zip(present, outputs, strict=True)).get, steps.slots))
        return self.outputs[present[-1]]

    def end_evaluation(self) -> None:
        self.nodes.checks.read()
        self.logs.end_epoch()
        self.logs.consensus.end()
        self.nodes.attributes.mark_evaluated()
        self.outputs, self._is_evaluating = [], False
        self._guests.close()

    def finish(self, whole_outcome: bool) -> None:
        """Every process calls it, unless the run was interrupted."""
        self.nodes.refresh_average()
        agree_on_shared(self.nodes.tensors, self.channel)
        self.outcome.record(self.nodes, whole_outcome)
        self.outcome.bytes_by_tag = {str(tag): size for tag, size in self.channel.sent.items()}

    def release(self, interrupted: bool) -> None:
        if interrupted and self.nodes.count:
            # The other processes may be gone, so the module gets the average of the nodes held here.
            self.nodes.average_over(Channel.alone(self.nodes.count, self.channel.device))
        self.nodes.release()
        self.is_attached = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Bring the nodes back into the module for a while, if the run is over."""
        if self.is_attached:
            yield
            return
        self.nodes.attach()
        try:
            yield
        finally:
            self.nodes.release()

    def map(self, function: Callable[[LightningModule], Any], numbers: Sequence[int]) -> list[Any]:
        """`function(module)` as each of these nodes of this process. Every process must call it."""

        def call(_: int) -> Any:
            return _copied(self.nodes.attributes.copy_out(function(self.trainer.lightning_module)))

        with self.attached(), nullcontext() if numbers == [AVERAGE_NODE] else self.nodes.all_seated():
            slots = {node: slot for slot, node in enumerate(self.nodes.numbers)}
            return self.nodes.each(call, "map", slots=[slots[node] for node in numbers])


def _nodes_for(readers: Readers) -> Nodes:
    channel, presence = readers.channel, readers.presence
    owners = owners_of(readers.trainer, training=readers.trainer.state.fn == "fit")
    if len(channel.held) == 1 and not presence.leaves_out_nodes:
        return Nodes(owners, channel, readers.position, channel.held)
    from litflock.strategies.gossip.simulation.nodes import SimulatedNodes

    return SimulatedNodes(owners, channel, readers.position, is_sampled=presence.sample_size is not None)


def _copied(result: Any) -> Any:
    """A result may lie in the module's own memory, which the next node's turn fills anew."""

    def copy(value: Tensor | np.ndarray) -> Any:
        if isinstance(value, np.ndarray):
            return value.copy()
        return value.detach().clone() if isinstance(value, nn.Parameter) else value.clone()

    found: list[Any] = []
    apply_to_collection(result, (Tensor, np.ndarray), found.append, allow_frozen=True)
    return apply_to_collection(result, (Tensor, np.ndarray), copy, allow_frozen=True) if found else result
