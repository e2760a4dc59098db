"""What each epoch gave, and where the time went."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from litflock.common.ddp_events import events_of
from litflock.common.events import StrategyListener
from litflock.runs.stopwatch import Stopwatch
from litflock.strategies.gossip.net.traffic import Traffic

ACCURACY_KEYS = ("val/acc", "val/accuracy", "val_acc", "val_accuracy")
_CONSENSUS_KEYS = tuple(f"{key}_consensus" for key in ACCURACY_KEYS)


def first_of(metrics: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """The value of the first key that is there, as a float or a list of them. In a list, NaN becomes None."""
    value = next((metrics[key] for key in keys if key in metrics), None)
    plain = None if value is None else torch.as_tensor(value, dtype=torch.float64).tolist()
    return [None if math.isnan(each) else each for each in plain] if isinstance(plain, list) else plain


class History(Callback, StrategyListener):
    """Keeps a record per epoch, through resumes too, and sees to it that the run's last step is validated.

    `nodes_at_a_time` is how many nodes a process computes in a step, and so turns its time into that of one node.
    """

    def __init__(self, nodes_at_a_time: float = 1.0) -> None:
        self.nodes_at_a_time = nodes_at_a_time
        self.epochs: list[dict[str, Any]] = []
        #: The accuracies of the latest validation.
        self.latest: dict[str, Any] = {}
        #: Communication is a part of training; the other phases do not overlap.
        self.seconds = dict.fromkeys(("training", "communication", "validation", "checkpoints"), 0.0)
        self._seconds_before = dict(self.seconds)
        self._validated: dict[str, Any] = {}
        self._phase: str | None = None
        self._phase_start = 0.0
        self._communication = Stopwatch(on_gpu=False)

    def enter_phase(self, phase: str | None) -> str | None:
        """Book the time from now on to `phase`. Returns the phase that ends."""
        if self._communication.on_gpu:
            torch.cuda.synchronize()
        self.seconds["communication"] += self._communication.take_seconds()
        ended, now = self._phase, time.perf_counter()
        if ended is not None:
            self.seconds[ended] += now - self._phase_start
        self._phase, self._phase_start = phase, now
        return ended

    @override
    def on_communication_start(self) -> None:
        self._communication.start()

    @override
    def on_communication_end(self) -> None:
        if self._phase == "training":
            self._communication.stop()
            self.seconds["communication"] += self._communication.take_seconds()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._communication = Stopwatch(on_gpu=trainer.strategy.root_device.type == "cuda")
        if (trainer.world_size > 1 or hasattr(trainer.strategy, "events")) and self not in events_of(trainer).listeners:
            events_of(trainer).listeners.append(self)
        self._prepare_epoch(trainer)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._prepare_epoch(trainer)

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.should_stop or trainer.global_step == trainer.max_steps:
            # Lightning validates in the middle of an epoch only when it is told to stop.
            trainer.should_stop = True
            _validate_this_epoch(trainer)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._phase == "training":
            self.enter_phase("validation")

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._phase != "validation":
            return
        metrics, strategy = trainer.callback_metrics, trainer.strategy
        if hasattr(strategy, "map_nodes"):
            nodes = first_of(strategy.node_metrics, ACCURACY_KEYS)  # type: ignore[attr-defined]
            accuracies = {"node_accuracy": nodes, "consensus_accuracy": first_of(metrics, _CONSENSUS_KEYS)}
            # Nodes that were not scored have none, and `map_nodes` would need the memory for all of them.
            # And a site's score for each class would tell the others which classes it has.
            is_withheld = None in (nodes or ()) or strategy.site_names  # type: ignore[attr-defined]
            by_class = [None] if is_withheld else strategy.map_nodes(_class_accuracy)
        else:
            accuracies = {"node_accuracy": None, "consensus_accuracy": first_of(metrics, ACCURACY_KEYS)}
            by_class = [_class_accuracy(pl_module)]
        self.latest = {**accuracies, "class_accuracy": by_class if all(by_class) else None}
        self._validated = accuracies
        self.enter_phase("training")

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.enter_phase(None)
        spent = {phase: total - self._seconds_before[phase] for phase, total in self.seconds.items()}
        metrics = {key: float(value) for key, value in trainer.callback_metrics.items() if value.numel() == 1}
        sent = getattr(trainer.strategy, "bytes_sent", None)
        record = {
            "epoch": trainer.current_epoch + 1,
            "step": trainer.global_step,
            "seconds": spent["training"],
            "node_accuracy": None,
            "consensus_accuracy": None,
            **self._validated,
            "bytes_sent": sum(sent) / len(sent) if isinstance(sent, list) else None,
            "traffic": _traffic(trainer),
            "compute_seconds": (self.seconds["training"] - self.seconds["communication"]) / self.nodes_at_a_time,
            "metrics": {key: value for key, value in metrics.items() if self._validated or not key.startswith("val")},
        }
        self.epochs.append(record)
        self._seconds_before, self._validated = dict(self.seconds), {}
        for logger in trainer.loggers:
            logger.log_metrics({"train/epoch_seconds": spent["training"]}, step=trainer.global_step - 1)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"epochs": self.epochs, "latest": self.latest, "seconds": [self._seconds_before, self.seconds]}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epochs, self.latest = state_dict["epochs"], state_dict["latest"]
        self._seconds_before, self.seconds = state_dict["seconds"]

    def _prepare_epoch(self, trainer: Trainer) -> None:
        if trainer.current_epoch + 1 == trainer.max_epochs:
            _validate_this_epoch(trainer)
        self.enter_phase("training")


def _validate_this_epoch(trainer: Trainer) -> None:
    if trainer.check_val_every_n_epoch is not None:
        trainer.check_val_every_n_epoch = 1


def _traffic(trainer: Trainer) -> dict[str, int] | None:
    """The messages so far. Those of a burst plan are not recorded."""
    strategy: Any = trainer.strategy
    if hasattr(strategy, "map_nodes"):
        return asdict(strategy.traffic)
    if hasattr(strategy, "stage_devices"):
        return None
    traffic, trained = Traffic(), (each for each in trainer.lightning_module.parameters() if each.requires_grad)
    traffic.add_all_reduce(trainer.world_size, sum(each.nbytes for each in trained), trainer.global_step)
    return asdict(traffic)


def _class_accuracy(module: LightningModule) -> list[float] | None:
    found = getattr(module, "class_accuracy", None)
    return list(found) if isinstance(found, list) else None
