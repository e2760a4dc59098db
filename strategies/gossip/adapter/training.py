"""One call of `fit` under gossip."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from litflock.common.batches import NodeBatches
from litflock.common.checkpoints import on_cpu
from litflock.common.errors import UsageError
from litflock.common.events import StrategyEvents
from litflock.strategies.gossip.adapter import internals
from litflock.strategies.gossip.adapter.describe import describe_training
from litflock.strategies.gossip.adapter.loaders import sample_counts
from litflock.strategies.gossip.adapter.run import EvaluationRun
from litflock.strategies.gossip.adapter.skew import SkewWarning
from litflock.strategies.gossip.adapter.steps import NodeSteps, loss_of
from litflock.strategies.gossip.algorithms import Algorithm, Setup
from litflock.strategies.gossip.algorithms.health import HealthCheck, Reading
from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.graphs import Topology
from litflock.strategies.gossip.graphs.living import nearest_living
from litflock.strategies.gossip.net.links import GraphLinks
from litflock.strategies.gossip.net.living.end import LivingPeers
from litflock.strategies.gossip.net.presence import Participation
from litflock.strategies.gossip.net.traffic import Traffic
from litflock.strategies.gossip.site.attendance import LIVE_NODES, Attendance
from litflock.strategies.gossip.site.logbook import Key, Values
from litflock.strategies.gossip.site.records import section as checkpoint
from litflock.strategies.gossip.site.round import Updater
from litflock.strategies.gossip.site.store import Extent, NodeState

_DISTANCE = "gossip/consensus_distance"


class TrainingRun(EvaluationRun):
    """Adds the update rule, the byte counts and the resumable state."""

    def join(
        self,
        algorithm: Algorithm,
        topology: Topology,
        section: dict[str, Any] | None,
        events: StrategyEvents,
    ) -> None:
        """Set the rule up on the graph, or let it refuse."""
        trainer, settings, nodes = self.trainer, self.settings, self.nodes
        participants = self.participation.count if self.participation else None
        if participants and self.peers.size > 1 and not trainer.lightning_module.automatic_optimization:
            raise UnsupportedError(
                "With participation below 1, a process may sit a round out, and manual optimization would leave its "
                "step count behind. Use one process, or automatic optimization."
            )
        run = Setup(
            topology=topology.with_averaging_rate(settings.averaging_rate),
            averaging_rate=settings.averaging_rate,
            local_steps=settings.local_steps,
            total_steps=total_steps(trainer),
            sample_counts=sample_counts(trainer),
            participants=participants,
            graph_may_change=settings.graph_may_change,
            max_staleness=settings.max_staleness,
            seed=self.position.seed,
            resumed_settings=section and section["identity"]["algorithm_settings"],
            **describe_training(trainer, self.nodes.tensors, settings),
        )
        if settings.max_staleness and topology.period != 1:
            raise UnsupportedError(
                "max_staleness needs fixed neighbours, to mix with their last message. Use a fixed graph."
            )
        self.topology = algorithm.setup(run)
        if announcement := algorithm.announcement():
            rank_zero_info(announcement)
        for caveat in algorithm.caveats():
            rank_zero_warn(caveat)
        if settings.mix_buffers and not self.topology.is_doubly_stochastic:
            raise UsageError(f"mix_buffers needs a doubly stochastic matrix, unlike {topology.name!r}'s. Turn it off.")
        #: What a checkpoint must share with this run to be resumed.
        self.identity = {
            "nodes": topology.nodes,
            "algorithm": algorithm.name,
            "graph": topology.name,
            "graph_fingerprint": topology.fingerprint,
            "averaging_rate": float(settings.averaging_rate),
            "local_steps": settings.local_steps,
            "algorithm_settings": algorithm.settings(),
            "trained_parameters": self.nodes.tensors.x.shape[1],
        }
        if participants:
            self.identity["participants"] = participants
        if settings.has_faults:
            self.identity["has_faults"] = True
        self.attendance = Attendance(self, algorithm, run, topology, events) if settings.has_faults else None
        links = self.attendance.links_on(self.topology) if self.attendance else self._plain_links(events, participants)
        nodes.weights, nodes.keeps_optimizer_state = algorithm.node_weights(), algorithm.keeps_optimizer_state
        nodes.keeps_optimizer_state |= settings.has_faults
        skew = SkewWarning(algorithm, run, self.peers)
        self.updater = Updater(trainer, algorithm, self.nodes, links, self.position, settings, skew)
        #: The round whose nodes have the slots, where only some train.
        self._seated_round: int | None = None
        #: For a job whose hosts come and go. The second gets the batch's index.
        self.before_batch: Callable[[], None] = lambda: None
        self.after_batch: Callable[[int], None] = lambda _: None
        self._monitored: dict[str, Tensor] = {}
        self._starts_equal = True
        self._health = HealthCheck(algorithm.name, algorithm.drifts_by_design)
        self._was_validated = False
        self._stage: Literal["training", "ended", "mixed", "finished"] = "training"

    def _plain_links(self, events: StrategyEvents, participants: int | None) -> GraphLinks:
        nodes, links = (
            self.nodes,
            GraphLinks(self.topology, self.peers, events, self.settings.message_dtype, participants),
        )
        links.traffic, nodes.rule.link_slots = nodes.traffic, cache(lambda: links.owner.cpu().numpy())
        nodes.on_seating = lambda: links.seat(nodes.numbers[:-1], nodes.bytes_sent)
        nodes.on_seating()
        return links

    def start_from(self, section: dict[str, Any] | None, previous: "TrainingRun | None") -> None:
        """Go on from a checkpoint's section, or from the last `fit`, or else start afresh."""
        nodes = self.nodes
        if section is not None:
            checkpoint.check_identity(section, {"participants": None, "has_faults": None, **self.identity})
            if self.attendance and self.absences and section.get("living") == checkpoint.seated_nodes(section):
                self.attendance.resume(section["living"], self.updater)
            else:
                section = checkpoint.with_stand_ins(section)
        goes_on = self.take_nodes(section)
        self.outcome.node_metrics.clear()
        self.outcome.absences = list(section.get("absences", [])) if section else []
        self.outcome.bytes_sent = (
            [each["bytes_sent"] for each in section["nodes"]] if section else [0] * len(self.peers.ranks)
        )
        if section is not None and "rule" in section:
            self.outcome.node_metrics.update(section["node_metrics"])
            self._monitored = section["monitored"]
        elif goes_on and section is None and previous is not None and previous.identity == self.identity:
            nodes.adopt_rule_of(previous.nodes)
        if self.attendance is not None:
            had_gaps = (
                previous is not None and previous.attendance and len(previous.attendance.living) < len(self.peers.ranks)
            )
            self.attendance.needs_restart = bool(section.get("graph_changed") if section else had_gaps)
            if isinstance(self.peers, LivingPeers) and self.peers.living != self.attendance.living:
                # A host was lost before the first batch.
                self.attendance.needs_restart = True
        self._starts_equal = not nodes.rule.has_started
        if goes_on and self._starts_equal:
            # A rule starts from equal nodes.
            nodes.start_from_average()
        if self._starts_equal:
            self.position.steps = 0

    def with_section(self, saved: dict[str, Any], folder: Path | None) -> dict[str, Any]:
        """Lightning's checkpoint with the nodes added. Every process must call it, and the first's result is whole."""
        self.nodes.refuse_edits()
        self.nodes.checks.read()
        extent = _extent_of(saved)
        records = checkpoint.gather_records(self.nodes, self.peers, extent, folder, self.settings.sharded_checkpoints)
        if not self.peers.is_first:
            return saved
        if self.attendance:
            living = [node for node, record in records.items() if "tensors" in record]
            for node, neighbour in nearest_living(self.attendance.graph, living).items():
                records.setdefault(node, {"bytes_sent": self.outcome.bytes_sent[node]})["stand_in"] = neighbour
        return self.with_records(saved, [records[node] for node in sorted(records)])

    def with_records(self, saved: dict[str, Any], records: list[NodeState]) -> dict[str, Any]:
        section = {
            **checkpoint.common_part(self.nodes, saved["state_dict"], _extent_of(saved)),
            "nodes": records,
            "identity": self.identity,
            "position": asdict(self.position),
            "node_metrics": self.outcome.node_metrics,
            "absences": self.outcome.absences,
        }
        if self.attendance:
            section.update(living=self.attendance.living, graph_changed=self.attendance.needs_restart)
        if "optimizer_states" in saved:
            logged = self.trainer.callback_metrics
            monitors = [config.monitor for config in self.trainer.lr_scheduler_configs]
            section["monitored"] = on_cpu({key: logged[key] for key in monitors if key in logged})
            saved["optimizer_states"] = on_cpu(saved["optimizer_states"])
        return {**saved, checkpoint.SECTION: section}

    def begin_training(self) -> None:
        """Whatever the start-up hooks did to the module holds for every node."""
        nodes = self.nodes
        nodes.refuse_edits()
        if self._starts_equal:
            nodes.start_equal()
        nodes.reset_attributes()
        if nodes.is_adopting:
            nodes.finish_adoption()
            self.trainer.callback_metrics.update(self._monitored)
            internals.catch_up_plateau_schedulers(self.trainer)
        nodes.guards_edits = True
        nodes.accept_weights()
        if self.participation and not self._starts_equal and not all(self.peers.all_gather(self.updater.begins_round)):
            self._seated_round = self.position.steps // self.settings.local_steps

    def transfer(self, batch: Any, loader: int, to_device: Callable[[Any], Any]) -> NodeBatches:
        if self.trainer.training:
            self.before_batch()
            if self.participation:
                self._seat_participants(self.participation)
            if self.attendance and self.absences:
                self.updater.start()
                self.attendance.follow(self.absences.at(self.position.steps), self.updater)
            elif self.attendance and self.attendance.needs_restart:
                living = self.peers.living if isinstance(self.peers, LivingPeers) else self.attendance.living
                self.attendance.follow(living, self.updater)
        return super().transfer(batch, loader, to_device)

    def _seat_participants(self, participation: Participation) -> None:
        steps, peers, nodes = self.position.steps, self.peers, self.nodes
        if steps // participation.local_steps == self._seated_round:
            return
        self._seated_round = steps // participation.local_steps
        rates = [float(group.get("lr") or 0) for each in self.trainer.optimizers for group in each.param_groups]
        if any(each != rates for each in peers.all_gather(rates)):
            raise UnsupportedError(
                "The processes' learning rates differ, since a hook sets them and a process that sits a round out runs "
                "no hooks. Return the scheduler from configure_optimizers, or use one process."
            )
        # The rule takes the initial model from a slot, and a process may soon have none.
        self.updater.start()
        self.logs.compute_metrics_of(range(nodes.count))
        nodes.seat([node for node in participation.at(steps) if peers.ranks[node] == peers.rank])

    def training_step(self, batch: NodeBatches, args: Sequence[Any]) -> Any:
        """Returns the first node's output, with the mean loss of the nodes held."""
        trainer = self.trainer
        steps = NodeSteps(trainer, self.nodes, self.logs, "training_step", batch.batches, args)
        automatic = trainer.lightning_module.automatic_optimization
        self.nodes.invalidate_average()
        if automatic:
            with self.updater.training_pass() as point:
                outputs = self.steps.run(steps, point)
        else:
            with self.updater.manual_steps():
                outputs = self.steps.run(steps)
        self.outcome.fused = steps.name in self.steps.used
        self.outputs = [each if isinstance(each, dict) else {} if each is None else {"loss": each} for each in outputs]
        losses = [loss.detach() for loss in map(loss_of, self.outputs) if loss is not None]
        if not losses:
            # On several processes Lightning raises on None, though a node may well skip a batch.
            return {"loss": torch.tensor(math.nan)} if automatic else outputs[0]
        return {**self.outputs[0], "loss": torch.stack(losses).mean() * trainer.accumulate_grad_batches}

    def end_training_batch(self, batch_idx: int) -> None:
        self.position.batches += 1
        self.position.batch = batch_idx + 1
        self.nodes.checks.end_batch()
        self.updater.is_mid_step = False
        self.logs.show_step()
        self.after_batch(batch_idx)

    def measure_gossip(self) -> Values:
        self.nodes.refresh_average()
        self.outcome.bytes_sent = self.peers.by_node(sent := self.nodes.bytes_of_held(), self.outcome.bytes_sent)
        if self.attendance:
            self.attendance.show({LIVE_NODES: float(len(self.attendance.living))})
        self.outcome.traffic = asdict(self.nodes.traffic)
        return {
            Key(_DISTANCE, on_step=False): dict(zip(self.nodes.numbers, self.nodes.tensors.distances(), strict=False)),
            Key("gossip/bytes_sent", on_step=False): dict(zip(self.peers.held, map(float, sent), strict=True)),
        }

    def end_evaluation(self) -> None:
        super().end_evaluation()
        self._was_validated = not self.trainer.sanity_checking

    def check_health(self) -> None:
        """After `measure_gossip`, warn of a run that has collapsed or whose nodes drift apart."""
        self.updater.skew.judge()
        logged = self.trainer.callback_metrics

        def first_of(*keys: str) -> float | None:
            return next((float(logged[key]) for key in keys if key in logged), None)

        # A node that is away has no distance.
        distances = [each for each in self.outcome.node_metrics[_DISTANCE] if not math.isnan(each)] or [math.nan]
        reading = Reading(
            distance=math.sqrt(statistics.fmean(each**2 for each in distances)),
            norm=self.nodes.tensors.average_norm(),
            loss=first_of("train/loss_epoch", "train_loss_epoch"),
            accuracy=first_of("val/acc", "val_acc") if self._was_validated else None,
            consensus_accuracy=first_of("val/acc_consensus", "val_acc_consensus") if self._was_validated else None,
        )
        self._was_validated = False
        for warning in self._health.observe(reading):
            rank_zero_warn(warning)

    def end_training(self) -> None:
        if self._stage == "training":
            if self.nodes.is_adopting:
                # The checkpoint was that of the last epoch, so Lightning skipped the loop.
                self.begin_training()
            self.nodes.rest_on_average()
            self._stage = "ended"

    def run_final_rounds(self) -> None:
        self.end_training()
        if self._stage != "ended":
            return
        nodes, updater = self.nodes, self.updater
        self.outcome.traffic = asdict(nodes.traffic)
        self.outcome.bytes_sent = self.peers.by_node(nodes.bytes_of_held(), self.outcome.bytes_sent)
        final: dict[int, int] = {}

        def exchange() -> None:
            # The final rounds are counted apart.
            updater.links.bytes_sent, updater.links.traffic = np.zeros_like(nodes.bytes_sent), Traffic()
            updater.final_rounds()
            final.update(zip(nodes.numbers, updater.links.bytes_sent.tolist(), strict=False))

        if not self._settle_edits() and self.settings.final_rounds:
            self.attendance.despite_losses(updater, exchange) if self.attendance else exchange()
        own = [final.get(node, 0) for node in self.peers.held]
        self.outcome.bytes_sent_final = self.peers.by_node(own, [0] * len(self.peers.ranks))
        nodes.refresh_average()
        nodes.accept_weights()
        self._stage = "mixed"

    def finish(self, whole_outcome: bool) -> None:
        self.run_final_rounds()
        if self._stage == "mixed":
            self._settle_edits()
            super().finish(whole_outcome)
            self._stage = "finished"

    def _settle_edits(self) -> bool:
        """If a hook has edited the weights at the end, as by putting the best ones back, all nodes take that model."""
        self.nodes.refuse_edits()
        if edited := any(self.peers.all_gather(self.nodes.has_spread_edits)):
            self.nodes.start_equal()
        self.nodes.has_spread_edits = False
        return edited


def _extent_of(saved: dict[str, Any]) -> Extent:
    return "all" if "optimizer_states" in saved else "weights"


def total_steps(trainer: Trainer) -> int | None:
    # Loading the data first keeps Lightning from announcing that it does so for an estimate.
    trainer.fit_loop.setup_data()
    steps = trainer.estimated_stepping_batches
    return int(steps) if 0 < steps < math.inf else None
