"""`self.log` under gossip: recorded per node, and shown to the Trainer as the mean, least and greatest."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor
from torchmetrics import Metric

from litflock.common.lightning import is_instance
from litflock.strategies.gossip.adapter import internals
from litflock.strategies.gossip.adapter.consensus import Consensus
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.site.logbook import Key, Logbook, Values, as_numbers, reduction_name, to_host
from litflock.strategies.gossip.site.nodes import Nodes
from litflock.strategies.gossip.site.store import AVERAGE_NODE

_LIVE_NODES = "gossip/live_nodes"
#: Where logging steps are rare or absent, values are fetched from the device after this many batches.
_MAX_UNREAD_BATCHES = 500
#: Names and values for the loggers, by evaluation loader.
_Results = dict[int | None, dict[str, Tensor]]


class NodeLogs:
    """Stands in for the module's `log`. Calls outside a node's turn, as from callbacks, stay Lightning's."""

    def __init__(
        self, trainer: Trainer, nodes: Nodes, channel: Channel, node_metrics: dict[str, list[float]], per_node: bool
    ) -> None:
        self._trainer, self._nodes, self._channel = trainer, nodes, channel
        self._node_metrics, self._per_node = node_metrics, per_node
        self.consensus = Consensus(trainer, nodes, channel)
        self._plain_log = trainer.lightning_module.log
        self._evaluation = Logbook(keeps_batches=True)
        #: The batch of the node whose turn it is, and its loader's number where there are several.
        self.batch: Any = None
        self.loader: int | None = None
        #: Whether each node is evaluated on data of its own, so that the spread over the nodes is logged too.
        self.per_site = False
        #: Whether processes may run ahead of each other, so that step values are gathered only for a logger.
        self.avoids_waits = False
        self._published: set[Key] = set()
        #: The metrics' results for nodes that have left their slots in this training epoch.
        self._computed: Values = {}
        self._epoch_results: dict[str, Tensor] = {}
        #: The names that the user logs, which none of ours may take.
        self._users_names: set[str] = set()
        self._evaluation_batches = 0
        #: In this evaluation, the samples behind each value that the average model has logged for a batch.
        self._batch_weights = Counter[Key]()
        self._decides_each_step = _decides_each_step(trainer)

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if (slot := self._nodes.active) is None:
            self._users_names.add(name)
            self._plain_log(name, value, *args, **kwargs)
        else:
            self.record(self._nodes.numbers[slot], name, value, *args, **kwargs)

    def log_stacked(self, slots: Iterable[int], values: Mapping[str, Tensor], batch_size: int) -> None:
        nodes, book = [self._nodes.numbers[slot] for slot in slots], self._nodes.logbook
        for name, stacked in values.items():
            numbers = as_numbers(name, stacked, len(nodes))
            book.add(Key(name, on_epoch=False, prog_bar=name.endswith("loss")), nodes, numbers, batch_size)
            book.add(Key(f"{name}_epoch", on_step=False), nodes, numbers, batch_size)

    def show_step(self) -> None:
        """Update the progress bar and `callback_metrics`: from this process's nodes, unless a decision rests on it."""
        book = self._nodes.logbook
        book.end_batch()
        if self._decides_each_step:
            self._show(self._gather(self._latest()), "step")
        elif book.is_on_host:
            self._show(self._latest(), "step", all_nodes=False)
        else:
            self._show_on_device(book.newest(set(self._nodes.numbers)))
            if book.unread_batches >= _MAX_UNREAD_BATCHES:
                self._show(self._latest(), "step", all_nodes=False)

    def end_step(self) -> None:
        if internals.is_logging_step(self._trainer) and (self._trainer.loggers or not self.avoids_waits):
            internals.send_to_loggers(self._trainer, _joined(self._show(self._gather(self._latest()), "step")))

    def end_evaluation_step(self) -> None:
        self._evaluation.end_batch()
        if self._evaluation.unread_batches >= _MAX_UNREAD_BATCHES:
            self._evaluation.read()

    def compute_metrics_of(self, slots: Iterable[int]) -> None:
        """In training, before these slots' nodes leave them, take the results of the metrics that they have logged."""
        for key, by_node in self._compute_metrics(self._nodes.logbook, slots).items():
            self._computed.setdefault(key, {}).update(by_node)

    def show_attendance(self, present: int, is_away: Mapping[int, bool]) -> None:
        values = {**{f"gossip/away_node{node}": flag for node, flag in is_away.items()}, _LIVE_NODES: present}
        tensors = {name: torch.tensor(float(value), device="cpu") for name, value in values.items()}
        self._trainer.callback_metrics[_LIVE_NODES] = tensors[_LIVE_NODES]
        internals.send_to_loggers(self._trainer, tensors)

    def publish_epoch(self, by_node: Values | None = None) -> None:
        """Publish what has been logged for the epoch and not yet published. Every process must call it."""
        trainer, book = self._trainer, self._book
        if trainer.sanity_checking:
            return
        if not trainer.training:
            self.consensus.end_batches()
        values = {**book.epoch_values(), **(self._computed if trainer.training else {})}
        for key, row in self._compute_metrics(book, self._slots).items():
            values[key] = {**values.get(key, {}), **row}
        values.update(by_node or {})
        values = {key: row for key, row in values.items() if key not in self._published}
        self._published.update(values)
        if not trainer.training:
            own = {key: row[AVERAGE_NODE] for key, row in values.items() if AVERAGE_NODE in row}
            for key, value in self.consensus.pooled(own, self._batch_weights).items():
                values[key] = {**values.get(key, {}), AVERAGE_NODE: value}
        for loader, results in self._show(self._gather(values), "epoch").items():
            if trainer.training:
                self._epoch_results.update(results)
            else:
                internals.add_evaluation_results(trainer, loader, results)

    def end_training_epoch(self) -> None:
        self.publish_epoch()
        internals.send_to_loggers(self._trainer, self._epoch_results, epoch_is_over=True)
        self.end_epoch()

    def end_epoch(self) -> None:
        """Forget the epoch, and reset the metrics that were logged, as Lightning does."""
        self._reset_metrics()
        self._published.clear()
        if self._trainer.training:
            self._nodes.logbook, self._computed, self._epoch_results = Logbook(), {}, {}
            return
        book, self._evaluation = self._evaluation, Logbook(keeps_batches=True)
        self._batch_weights.clear()
        if self._trainer.sanity_checking:
            return
        book.read()
        by_rank = self._channel.all_gather("logs", book.batches if any(book.batches) else [])
        for parts in zip_longest(*by_rank, fillvalue={}):
            results = _joined(self._show(_merged(parts), "step", to_callbacks=False))
            for logger in self._trainer.loggers:
                logger.log_metrics({name: value.item() for name, value in results.items()}, self._evaluation_batches)
            self._evaluation_batches += 1

    @property
    def _book(self) -> Logbook:
        return self._nodes.logbook if self._trainer.training else self._evaluation

    @property
    def _slots(self) -> range:
        return range(self._nodes.count + (not self._trainer.training))

    def record(
        self,
        node: int,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """The arguments are those of `LightningModule.log`. A node is a world of its own, so some mean nothing."""
        on_step, on_epoch = internals.logging_levels(self._trainer.lightning_module, on_step, on_epoch)
        loader = self.loader if add_dataloader_idx else None
        key = Key(name, loader, on_step, on_epoch, prog_bar, logger is not False, reduction_name(reduce_fx))
        if isinstance(value, Metric):
            self._book.metrics.setdefault(key, {})[node] = value
            value, batch_size = internals.batch_value(value) if on_step else None, 1
            if value is None:
                return
        if batch_size is None:
            weighs = on_epoch and key.reduction == "mean" and self.batch is not None
            batch_size = extract_batch_size(self.batch) if weighs else 1
        self._book.add(key, [node], as_numbers(name, value), int(batch_size))
        if node == AVERAGE_NODE and self.batch is not None and key not in self._book.metrics:
            self._batch_weights[key] += int(batch_size)

    def _latest(self) -> Values:
        """Each key's latest value, for the nodes in the slots that have logged it."""
        book, present = self._nodes.logbook, set(self._nodes.numbers)
        book.read()
        values = {key: {node: row[node] for node in row.keys() & present} for key, row in book.latest.items()}
        return {key: by_node for key, by_node in values.items() if by_node}

    def _compute_metrics(self, book: Logbook, slots: Iterable[int]) -> Values:
        due = {key: by_node for key, by_node in book.metrics.items() if key.on_epoch and key not in self._published}
        results: dict[tuple[Key, int], Tensor] = {}

        def compute(slot: int) -> None:
            node = self._nodes.numbers[slot]
            for key, by_node in due.items():
                if node in by_node:
                    results[key, node] = as_numbers(key.name, by_node[node].compute())

        if due:
            self._nodes.each(compute, "compute", slots=slots)
        values: Values = {}
        for (key, node), (value,) in zip(results, to_host(list(results.values())), strict=True):
            values.setdefault(key, {})[node] = value
        return values

    def _reset_metrics(self) -> None:
        logged = self._book.metrics.values()

        def reset(slot: int) -> None:
            for by_node in logged:
                if (metric := by_node.get(self._nodes.numbers[slot])) is not None:
                    metric.reset()

        if logged:
            self._nodes.each(reset, "reset", slots=self._slots)
            metrics = {id(metric): metric for by_node in logged for metric in by_node.values()}
            self._nodes.attributes.reset_exported(part for metric in metrics.values() for part in metric.modules())

    def _gather(self, values: Values) -> Values:
        return _merged(self._channel.all_gather("logs", values))

    def _show(self, values: Values, level: str, all_nodes: bool = True, to_callbacks: bool = True) -> _Results:
        """Hand the values to callbacks and the progress bar. Returns those for the loggers."""
        spread = self.per_site and not self._trainer.training
        summaries = {key: _summary(by_node, self._per_node and all_nodes, spread) for key, by_node in values.items()}
        numbers = [number for summary in summaries.values() for number in summary.values()]
        tensors = iter(torch.tensor(numbers, dtype=torch.float64, device="cpu").unbind())
        shown = {key: {ending: next(tensors) for ending in summary} for key, summary in summaries.items()}
        results = self._hand_over(shown, level, to_callbacks)
        for key, by_node in values.items() if to_callbacks else ():
            name = _name_at(level, key) + _loader_of(key)
            if key.prog_bar and "" in summaries[key]:
                self._trainer.progress_bar_metrics[name] = summaries[key][""]
            if all_nodes:
                row = [by_node.get(node, math.nan) for node in range(len(self._channel.ranks))]
                self._node_metrics[key.name + _loader_of(key)] = self._node_metrics[name] = row
        return results

    def _show_on_device(self, newest: Mapping[Key, Tensor]) -> None:
        """Callbacks get tensors that are still being computed. The progress bar waits for the next logging step."""
        summaries = {key: {"": row.mean(), "_min": row.min(), "_max": row.max()} for key, row in newest.items()}
        self._hand_over(summaries, "step", to_callbacks=True)

    def _hand_over(self, summaries: Mapping[Key, Mapping[str, Tensor]], level: str, to_callbacks: bool) -> _Results:
        self._users_names.update(name for key in summaries for name in (key.name, _name_at(level, key)))
        for_callbacks = {}
        for_loggers: _Results = {}
        for key, summary in summaries.items():
            for ending, value in summary.items():
                short, name = (self._name(stem, ending) + _loader_of(key) for stem in (key.name, _name_at(level, key)))
                for_callbacks[short] = for_callbacks[name] = value
                if key.logger:
                    for_loggers.setdefault(key.loader, {})[name] = value
        if to_callbacks and summaries:
            self._trainer.callback_metrics.update(for_callbacks)
            self._trainer.logged_metrics.update(_joined(for_loggers))
        return for_loggers

    def _name(self, stem: str, ending: str) -> str:
        return f"{stem}{ending}_of_nodes" if ending and stem + ending in self._users_names else stem + ending


def _name_at(level: str, key: Key) -> str:
    return f"{key.name}_{level}" if key.on_step and key.on_epoch else key.name


def _loader_of(key: Key) -> str:
    return "" if key.loader is None else f"/dataloader_idx_{key.loader}"


def _summary(by_node: dict[int, float], per_node: bool, spread: bool) -> dict[str, float]:
    """What is logged for one key, by the ending of its name."""
    nodes = sorted(by_node.keys() - {AVERAGE_NODE})
    summary = {}
    if values := [by_node[node] for node in nodes]:
        mean = sum(values) / len(values)
        # Python's min and max would let the nodes' order decide whether a NaN shows.
        least, greatest = (math.nan, math.nan) if any(map(math.isnan, values)) else (min(values), max(values))
        summary = {"": mean, "_min": least, "_max": greatest}
        if spread:
            summary["_std"] = math.hypot(*(value - mean for value in values)) / math.sqrt(len(values))
    if AVERAGE_NODE in by_node:
        summary["_consensus"] = by_node[AVERAGE_NODE]
    return summary | ({f"_node{node}": by_node[node] for node in nodes} if per_node else {})


def _merged(by_rank: Iterable[Values]) -> Values:
    """Where several processes have a value for the average model, the first one's counts."""
    merged: Values = {}
    for part in by_rank:
        for key, by_node in part.items():
            merged[Key(*key)] = {**by_node, **merged.get(key, {})}
    return merged


def _joined(by_loader: _Results) -> dict[str, Tensor]:
    return {name: value for values in by_loader.values() for name, value in values.items()}


def _decides_each_step(trainer: Trainer) -> bool:
    """Whether something reads a logged value within the epoch, and must get the same answer on every process."""
    plateau = any(config.reduce_on_plateau and config.interval == "step" for config in trainer.lr_scheduler_configs)
    checkpoints = [callback for callback in trainer.checkpoint_callbacks if is_instance(callback, ModelCheckpoint)]
    return plateau or any(each.monitor and not each.every_n_epochs for each in checkpoints)
