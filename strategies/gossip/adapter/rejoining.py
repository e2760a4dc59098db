"""Between two batches, the members drop those that are lost, let others in, and hand them the state."""

import functools
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from litflock.common.checkpoints import on_cpu
from litflock.common.messages import encode
from litflock.strategies.gossip.adapter import handover, internals
from litflock.strategies.gossip.adapter.loaders import sample_counts
from litflock.strategies.gossip.adapter.loaders.own import note_sizes
from litflock.strategies.gossip.adapter.sections import with_records
from litflock.strategies.gossip.adapter.sites.records import on_its_own, parcel_from
from litflock.strategies.gossip.adapter.training import Fit
from litflock.strategies.gossip.graphs.living import nearest_living
from litflock.strategies.gossip.net.living.end import LivingEnd, Meeting
from litflock.strategies.gossip.net.living.notices import Members
from litflock.strategies.gossip.net.living.sites import SiteEnd
from litflock.strategies.gossip.site.records.section import SECTION


def pass_on_first_rank(channel: LivingEnd) -> None:
    """Loggers and checkpoints belong to whichever process Lightning takes for rank 0."""
    rank_zero_only.rank = 0 if channel.is_first else max(1, channel.rank)  # type: ignore[attr-defined]


class Rejoining:
    """All switch at the start of a batch. A joiner's state is taken at the end of the one before.

    Args:
        joins: For a process that has just been let in, the members to switch to.
    """

    def __init__(self, fit: Fit, channel: LivingEnd, joins: Members | None) -> None:
        self._fit = fit
        self._run = fit.run
        self._channel = channel
        self._joins = joins
        self._meeting: Meeting | None = None
        #: By a joiner's token: the token of the member that hands it the state, and the state if that is this one.
        self._donors: dict[str, str] = {}
        self._parcels: dict[str, Tensor] = {}

    def install(self, stack: ExitStack) -> None:
        module = self._run.trainer.lightning_module
        hook = module.on_train_batch_end

        @functools.wraps(hook)
        def end_batch(outputs: Any, batch: Any, batch_idx: int) -> None:
            hook(outputs, batch, batch_idx)
            self._end_batch(batch_idx)

        stack.enter_context(internals.replaced(module, "on_train_batch_end", end_batch))

    def begin_batch(self) -> None:
        if self._joins is not None:
            self._channel.switch_to(self._joins)
        elif self._meeting is not None:
            self._let_in(self._meeting)
        self._joins = self._meeting = None
        self._donors, self._parcels = {}, {}

    def _end_batch(self, batch_index: int, stops: bool = False) -> None:
        channel = self._channel
        if channel.is_admitted and _is_quiet_moment(self._run.trainer, batch_index):
            self._meeting = meeting = channel.meet_if_due(stops)
            for name in meeting.joiners.values() if meeting else ():
                if name in channel.standing.switched_to.values():
                    # It is back before the graph has changed, so no attendance will show that it was away.
                    nodes, step = channel.nodes_of([channel.names.index(name)]), self._run.position.steps
                    self._run.outcome.absences.append({"nodes": nodes, "from_step": step, "to_step": step})
            for token, name in meeting.joiners.items() if meeting else ():
                self._donors[token] = self._donor_of(name)
                if self._donors[token] == channel.standing.token:
                    self._parcels[token] = encode(self._parcel_for(name))

    def _let_in(self, meeting: Meeting) -> None:
        self._channel.let_in(meeting, self._donors, self._parcels)

    def _donor_of(self, name: str) -> str:
        channel = self._channel
        donor = channel.names[channel.ranks[self._nearest_node(name)]]
        return next(token for token, each in channel.standing.present.items() if each == donor)

    def _nearest_node(self, name: str) -> int:
        channel = self._channel
        nearest = nearest_living(self._fit.rule.graph, channel.nodes_of(channel.present))
        return nearest[channel.nodes_of([channel.names.index(name)])[0]]

    def _parcel_for(self, name: str) -> dict[str, Any]:
        nodes = self._channel.nodes_of([self._channel.names.index(name)])
        return handover.parcel_for(nodes, self._run.trainer, self._checkpoint_as(self._nearest_node(name)))

    def _checkpoint_as(self, node: int) -> dict[str, Any]:
        """One in which every node is this one."""
        run = self._run
        with on_its_own(run):
            saved = internals.dump_checkpoint(run.trainer)
        run.nodes.refuse_edits()
        state = on_cpu(run.nodes.copy_of(run.nodes.numbers.index(node), 0))
        saved = with_records(saved, self._fit, [{**state, "bytes_sent": sent} for sent in run.outcome.bytes_sent])
        saved[SECTION]["graph_changed"] = True
        return saved


class SiteRejoining(Rejoining):
    """A joiner may be new to the run. And each site's Trainer may want to stop, at which all stop."""

    _channel: SiteEnd
    _wants_to_stop = _all_stop = False

    def begin_batch(self) -> None:
        """What each site counts for in the average model follows from those that are present."""
        super().begin_batch()
        self._fit.attendance.take()
        rule, nodes = self._fit.rule, self._run.nodes
        by_node = dict(zip(rule.living, rule.algorithm.node_weights() or (), strict=False))
        nodes.weights = [by_node.get(node, 0.0) for node in range(self._channel.size)] if by_node else None

    def install(self, stack: ExitStack) -> None:
        super().install(stack)
        if len(self._run.nodes.weights or ()) != self._channel.size:
            # They are those of a checkpoint's roster.
            self._run.nodes.weights = None
        internals.after_each_epoch(self._run.trainer, self.agree_on_stopping, stack)

    def agree_on_stopping(self) -> None:
        """Around a validation and an epoch's end, and once a meeting has shown that some site wants to."""
        trainer, channel = self._run.trainer, self._channel
        wish = any(channel.inside.all_gather("control", self._wants_to_stop or trainer.should_stop))
        wishes, intervals = zip(*channel.all_gather("control", (wish, trainer.check_val_every_n_epoch)), strict=True)
        trainer.should_stop = self._all_stop = any(wishes)
        self._wants_to_stop = False
        if self._all_stop and None not in intervals:
            # A callback may have asked for a last validation.
            trainer.check_val_every_n_epoch = min(intervals)

    def _end_batch(self, batch_index: int, stops: bool = False) -> None:
        trainer = self._run.trainer
        self._wants_to_stop |= trainer.should_stop and not self._all_stop
        self._all_stop &= trainer.should_stop
        trainer.should_stop = self._all_stop
        # A site's devices must ask alike.
        self._wants_to_stop = any(self._channel.inside.all_gather("control", self._wants_to_stop))
        super()._end_batch(batch_index, self._wants_to_stop)
        is_unquiet = not (_is_quiet_moment(trainer, batch_index) or internals.is_accumulating(trainer))
        if is_unquiet or (self._meeting is not None and self._meeting.stops):
            self.agree_on_stopping()

    def _let_in(self, meeting: Meeting) -> None:
        channel, outcome = self._channel, self._run.outcome
        if meeting.offers:
            channel.take_seats(meeting.offers)
            note_sizes(channel, {name: offer["samples"] for name, offer in meeting.offers.items()})
            outcome.bytes_sent += [0] * (channel.size - len(outcome.bytes_sent))
            self._resize_rule()
        super()._let_in(meeting)

    def _resize_rule(self) -> None:
        """The next attendance sets the algorithm up for those that are present."""
        rule, graph = self._fit.rule, self._channel.graph()
        topology = graph.with_averaging_rate(rule.setup.averaging_rate)
        rule.graph, rule.setup = (
            graph,
            replace(rule.setup, topology=topology, sample_counts=sample_counts(self._run.trainer)),
        )
        rule.identity |= {"nodes": graph.nodes, "graph_fingerprint": graph.fingerprint}

    def _donor_of(self, name: str) -> str:
        """One that listens has a link to the joiner."""
        present = self._channel.standing.present
        return max(present, key=lambda token: self._channel.seats[present[token]])

    def _parcel_for(self, name: str) -> dict[str, Any]:
        return parcel_from(self._run.trainer, self._checkpoint_as(self._channel.rank), self._channel.rank)


def _is_quiet_moment(trainer: Trainer, batch_index: int) -> bool:
    """Whether a step is complete, and no validation or epoch's end follows, which a joiner would go through alone."""
    every: Any = trainer.val_check_batch if trainer.enable_validation else None
    validates = isinstance(every, int) and every > trainer.accumulate_grad_batches and (batch_index + 1) % every == 0
    ends_epoch = trainer.is_last_batch and trainer.num_training_batches > trainer.accumulate_grad_batches
    return not (
        internals.is_accumulating(trainer) or validates or ends_epoch or trainer.global_step == trainer.max_steps
    )
