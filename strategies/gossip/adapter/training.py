"""One call of `fit` under gossip: its start, its batches and its end. The step itself is in `site/round.py`."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from litflock.common.batches import NodeBatches
from litflock.common.events import StrategyEvents
from litflock.strategies.gossip.adapter import internals, refusals, step_internals
from litflock.strategies.gossip.adapter.advice import LinkAdvice
from litflock.strategies.gossip.adapter.describe import describe_run
from litflock.strategies.gossip.adapter.learner import TrainerLearner
from litflock.strategies.gossip.adapter.lockstep import lockstep_for
from litflock.strategies.gossip.adapter.monitoring import Monitor
from litflock.strategies.gossip.adapter.overlap import Overlap
from litflock.strategies.gossip.adapter.own_buffers import keep_own_buffers
from litflock.strategies.gossip.adapter.run import Run
from litflock.strategies.gossip.adapter.skew import SkewWarning
from litflock.strategies.gossip.adapter.steps import NodeSteps, loss_of
from litflock.strategies.gossip.algorithms import Algorithm
from litflock.strategies.gossip.execution.reference.batch import ReferenceBatch
from litflock.strategies.gossip.graphs import Topology
from litflock.strategies.gossip.site.attendance import Attendance
from litflock.strategies.gossip.site.records import section as stored
from litflock.strategies.gossip.site.round import Round
from litflock.strategies.gossip.site.rule import Rule
from litflock.strategies.gossip.site.switches import set_switches


class Fit:
    """Sets the rule up on the graph, or lets it refuse. `section` is that of the checkpoint to resume, if any."""

    def __init__(
        self,
        run: Run,
        algorithm: Algorithm,
        graph: Topology,
        names_graph: bool,
        section: dict[str, Any] | None,
        events: StrategyEvents,
    ) -> None:
        self.run = run
        nodes, options = run.nodes, run.options
        if section is not None:
            stored.adopt_layout(nodes, section)
        setup = describe_run(run, graph, names_graph, section and section["identity"]["algorithm_settings"])
        self.rule = Rule(algorithm, setup, graph, nodes, run.presence, options.exchange, events)
        algorithm = self.rule.algorithm
        if graph.nodes > 1:
            refusals.check_need_of_one_model(run.trainer, nodes.tensors.layout, algorithm)
        skew = SkewWarning(algorithm, self.rule.setup, run.channel)
        self.learner = TrainerLearner(run, self.rule, skew)
        self.attendance = Attendance(
            run.presence, nodes, self.rule, options.presence.least_nodes(graph.nodes), run.logs
        )
        self.round = Round(nodes, self.rule, self.attendance, self.learner)
        self._choose_back_ends()
        nodes.on_new_layout.append(self._choose_back_ends)
        #: That of the checkpoint, until training begins.
        self._section: dict[str, Any] | None = None
        self.has_begun = False
        self._overlap = Overlap(run, self.round, self.rule)
        self._advice = LinkAdvice(run.channel, self.rule)
        self.monitor = Monitor(run, self.rule, skew)
        self._monitored: dict[str, Tensor] = {}
        self._starts_equal = True
        self.why_not_fused: str | None = None
        self._stage: Literal["training", "ended", "mixed", "finished"] = "training"
        if announcement := algorithm.announcement():
            rank_zero_info(announcement)
        for caveat in algorithm.caveats():
            rank_zero_warn(caveat)

    def _choose_back_ends(self) -> None:
        run = self.run
        self._lockstep = lockstep_for(run, self.round, self.rule)
        self._reference = ReferenceBatch(run.trainer.lightning_module, run.nodes, self.rule, rank_zero_info)

    def start_from(self, section: dict[str, Any] | None, previous: "Fit | None") -> None:
        """Go on from a checkpoint's section, or from the last `fit`, or else start afresh."""
        run, nodes, attendance = self.run, self.run.nodes, self.attendance
        if section is not None:
            self.learner.trained.take_layout_of(section)
            stored.check_identity(section, self.rule.identity)
            if run.options.presence.faults and section.get("living") == stored.seated_nodes(section):
                attendance.resume_with(section["living"])
            else:
                section = stored.with_stand_ins(section)
        goes_on = run.take_nodes(section, "all" if section and "rule" in section else "weights")
        run.outcome.begin_fit(section, self.rule.graph.nodes)
        attendance.absences = run.outcome.absences
        if section is not None:
            self._monitored, self._section = section.get("monitored", {}), section
            attendance.needs_restart = bool(section.get("graph_changed"))
        elif previous is not None:
            attendance.needs_restart = previous.rule.living != self.rule.living
            if attendance.needs_restart:
                previous.rule.forget_links()
            if goes_on and previous.rule.identity == self.rule.identity:
                nodes.adopt_rule_of(previous.run.nodes)
        self._starts_equal = not nodes.rule.has_started
        if self._starts_equal:
            run.position.steps = 0
            if goes_on:
                # A rule starts from equal nodes.
                nodes.start_from_average()

    def load_optimizers(self, common: Sequence[dict[str, Any]]) -> None:
        stored.add_stored_groups(self.run.nodes, self._section or {})
        self.run.nodes.load_optimizers(common)

    def begin_training(self) -> None:
        """Whatever the start-up hooks did to the module holds for every node."""
        run, nodes = self.run, self.run.nodes
        nodes.refuse_edits()
        section, self._section, self.has_begun = self._section, None, True
        if section is not None and stored.began_alike(nodes, section):
            # Once more, since a start-up hook may have frozen what the stored run has unfrozen since.
            set_switches(nodes.module, section["switches"])
        if self._starts_equal:
            keep_own_buffers(nodes)
            nodes.start_equal()
        nodes.reset_attributes()
        if nodes.is_adopting:
            nodes.finish_adoption()
            run.trainer.callback_metrics.update(self._monitored)
            internals.catch_up_plateau_schedulers(run.trainer)
        nodes.guards_edits = True
        nodes.accept_weights()
        may_be_mid_round = run.presence.sample_size and not self._starts_equal
        if may_be_mid_round and not all(run.channel.all_gather("control", self.round.is_at_start)):
            self.attendance.go_on_with_round()

    def training_step(self, batch: NodeBatches, args: Sequence[Any]) -> Any:
        """Returns the first node's output, with the mean loss of the nodes held."""
        run = self.run
        if self.round.is_at_start:
            self._advice.begin_step(run.position.steps)
        # Before a back end is chosen, since another layout has others.
        self.round.begin_step()
        steps = NodeSteps(run.trainer, run.nodes, run.logs, "training_step", batch.batches, args)
        with run.nodes.discarding_gradients() if step_internals.skips_backward(run.trainer) else nullcontext():
            outputs = self._compute(steps)
        self.learner.trained.end_batch()
        run.outputs = [each if isinstance(each, dict) else {} if each is None else {"loss": each} for each in outputs]
        losses = [loss.detach() for loss in map(loss_of, run.outputs) if loss is not None]
        if not losses:
            # On several processes Lightning raises on None, though a node may well skip a batch.
            return outputs[0] if self.learner.is_manual else {"loss": torch.tensor(math.nan)}
        return {**run.outputs[0], "loss": torch.stack(losses).mean() * run.trainer.accumulate_grad_batches}

    def _compute(self, steps: NodeSteps) -> list[Any]:
        run, lockstep = self.run, self._lockstep
        uses_reference = self._reference.is_needed(steps)
        if not uses_reference and lockstep is not None and lockstep.is_needed(steps):
            has_loss_scales = getattr(run.trainer.precision_plugin, "scaler", None) is not None
            outputs = self.round.compute(lambda _: lockstep.run(steps, has_loss_scales))
            run.outcome.fused, self.why_not_fused = lockstep.has_joined, lockstep.why_not_joined
            return outputs
        run_steps = partial(self._reference.run, run_steps=self._overlap.run) if uses_reference else self._overlap.run
        outputs = self.round.compute(partial(run_steps, steps))
        run.outcome.fused, self.why_not_fused = steps.name in run.steps.used, run.steps.reasons.get(steps.name)
        return outputs

    def end_training(self) -> None:
        if self._stage == "training":
            if self.run.nodes.is_adopting:
                # The checkpoint was that of the last epoch, so Lightning skipped the loop.
                self.begin_training()
            self.run.nodes.rest_on_average()
            self._stage = "ended"

    def run_final_rounds(self) -> None:
        self.end_training()
        if self._stage != "ended":
            return
        nodes, channel, outcome = self.run.nodes, self.run.channel, self.run.outcome
        outcome.traffic = asdict(nodes.traffic)
        outcome.bytes_sent = channel.by_node("logs", nodes.bytes_of_held(), outcome.bytes_sent)
        is_due = not self._settle_edits() and self.run.options.exchange.final_rounds
        sent = self.attendance.run_final_rounds() if is_due else {}
        own = [sent.get(node, 0) for node in channel.held]
        outcome.bytes_sent_final = channel.by_node("logs", own, [0] * len(channel.ranks))
        nodes.refresh_average()
        nodes.accept_weights()
        self._stage = "mixed"

    def finish(self, whole_outcome: bool) -> None:
        self.run_final_rounds()
        if self._stage == "mixed":
            self._settle_edits()
            self.run.finish(whole_outcome)
            self._stage = "finished"

    def _settle_edits(self) -> bool:
        """If a hook has edited the weights at the end, as by putting the best ones back, all nodes take that model."""
        nodes = self.run.nodes
        nodes.refuse_edits()
        if edited := any(self.run.channel.all_gather("control", nodes.has_spread_edits)):
            nodes.start_equal()
        nodes.has_spread_edits = False
        return edited
