"""What gossip logs of itself at the end of each epoch, and its warnings of a run that has gone wrong."""

import math
import statistics
from dataclasses import asdict

from lightning.pytorch.utilities import rank_zero_warn

from litflock.strategies.gossip.adapter.run import Run
from litflock.strategies.gossip.adapter.skew import SkewWarning
from litflock.strategies.gossip.algorithms.health import HealthCheck, Reading
from litflock.strategies.gossip.site.logbook import Key
from litflock.strategies.gossip.site.rule import Rule

_DISTANCE = "gossip/consensus_distance"


class Monitor:
    def __init__(self, run: Run, rule: Rule, skew: SkewWarning) -> None:
        self._run = run
        self._rule = rule
        self._skew = skew
        self._health = HealthCheck(rule.algorithm.name, rule.algorithm.drifts_by_design)
        #: Whether the logged accuracies are of this epoch.
        self.was_validated = False

    def end_epoch(self) -> None:
        """Every process must call it."""
        run, nodes, outcome = self._run, self._run.nodes, self._run.outcome
        nodes.refresh_average()
        outcome.bytes_sent = run.channel.by_node("logs", sent := nodes.bytes_of_held(), outcome.bytes_sent)
        outcome.traffic = asdict(nodes.traffic)
        if self._rule.setup.has_faults:
            run.logs.show_attendance(len(self._rule.living), {})
        distances = dict(zip(nodes.numbers, nodes.tensors.distances(), strict=False))
        totals = dict(zip(run.channel.held, map(float, sent), strict=True))
        run.logs.publish_epoch(
            {Key(_DISTANCE, on_step=False): distances, Key("gossip/bytes_sent", on_step=False): totals}
        )
        self._skew.judge()
        for warning in self._health.observe(self._reading()):
            rank_zero_warn(warning)
        self.was_validated = False

    def _reading(self) -> Reading:
        logged = self._run.trainer.callback_metrics

        def first_of(*keys: str) -> float | None:
            return next((float(logged[key]) for key in keys if key in logged), None)

        # A node that is away has no distance.
        distances = [each for each in self._run.outcome.node_metrics[_DISTANCE] if not math.isnan(each)] or [math.nan]
        return Reading(
            distance=math.sqrt(statistics.fmean(each**2 for each in distances)),
            norm=self._run.nodes.tensors.average_norm(),
            loss=first_of("train/loss_epoch", "train_loss_epoch"),
            accuracy=first_of("val/acc", "val_acc") if self.was_validated else None,
            consensus_accuracy=first_of("val/acc_consensus", "val_acc_consensus") if self.was_validated else None,
        )
