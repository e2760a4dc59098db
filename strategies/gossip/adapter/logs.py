"""`self.log` under gossip: recorded per node, and shown to the Trainer reduced over the nodes."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import zip_longest
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor
from torchmetrics import MaxMetric, Metric, MinMetric, SumMetric

from litflock.common.lightning import is_instance
from litflock.common.sample_counts import each_loader
from litflock.strategies.gossip.adapter import internals
from litflock.strategies.gossip.adapter.consensus import Consensus
from litflock.strategies.gossip.adapter.loaders import has_own_sites, is_per_process, is_per_site
from litflock.strategies.gossip.adapter.log_summaries import loader_ending, name_at, summary_of
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.site.logbook import Key, Logbook, Values, as_numbers, reduction_name, to_host
from litflock.strategies.gossip.site.nodes import Nodes
from litflock.strategies.gossip.site.store import AVERAGE_NODE

_LIVE_NODES = "gossip/live_nodes"
#: Where logging steps are rare or absent, values are fetched from the device after this many batches.
_MAX_UNREAD_BATCHES = 500
#: Names and values for the loggers, by evaluation loader.
_Results = dict[int | None, dict[str, Tensor]]
_REDUCTIONS_OF_METRICS: dict[type, str] = {SumMetric: "sum", MaxMetric: "max", MinMetric: "min"}


class NodeLogs:
    """Stands in for the module's `log`. Calls outside a node's turn, as from callbacks, stay Lightning's."""

    def __init__(
        self, trainer: Trainer, nodes: Nodes, channel: Channel, node_metrics: dict[str, list[float]], per_node: bool
    ) -> None:
        self._trainer, self._nodes, self._channel = trainer, nodes, channel
        self._node_metrics, self._per_node = node_metrics, per_node
        self.consensus = Consensus(trainer, nodes, channel)
        self._plain_log = trainer.lightning_module.log
        self._rehearse = internals.log_rehearser(trainer, self._plain_log)
        #: The keys of the calls that Lightning has checked, by their hooks and arguments.
        self._keys: dict[tuple[Any, ...], Key] = {}
        #: The type in which Lightning would give each name's value.
        self._dtypes: dict[str, torch.dtype] = {}
        self._evaluation = Logbook(keeps_batches=True)
        #: The running evaluation's loaders, and the number of the one that each batch came from.
        self._loaders: list[Any] = []
        self._loader_of_batch: list[int | None] = []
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
        self._evaluation_batches = Counter[int | None]()
        #: In this evaluation, the samples behind each value that the average model has logged for a batch.
        self._batch_weights = Counter[Key]()
        self._decides_each_step = decides_each_step(trainer)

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
            self._dtypes[name] = self._dtypes[f"{name}_epoch"] = _dtype_of(stacked)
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

    def begin_evaluation(self, loaders: Any) -> None:
        self._loaders = each_loader(loaders)
        self.per_site = is_per_site(loaders)
        self.consensus.begin(loaders)

    def end_evaluation_step(self) -> None:
        self._loader_of_batch.append(self.loader)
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
        if not (trainer.training or trainer.sanity_checking):
            self.consensus.end_batches()
        values = {**book.epoch_values(), **(self._computed if trainer.training else {})}
        for key, row in self._compute_metrics(book, self._slots).items():
            values[key] = {**values.get(key, {}), **row}
        values.update(by_node or {})
        values = {key: row for key, row in values.items() if key not in self._published}
        self._published.update(values)
        if trainer.sanity_checking:
            # Hooks may read these before Lightning forgets them. Not every process need run the check.
            self._show(values, "epoch", all_nodes=False)
            return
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
        else:
            self._evaluation, self._loader_of_batch = Logbook(keeps_batches=True), []
            self._batch_weights.clear()

    def publish_evaluation_steps(self) -> None:
        """They wait for the last batch, since the processes may read unequal numbers. Every process must call it."""
        book, loaders = self._evaluation, self._loader_of_batch
        if self._trainer.sanity_checking:
            return
        book.read()
        own: dict[int | None, list[Values]] = {}
        for loader, values in zip(loaders, book.batches, strict=False) if any(book.batches) else ():
            own.setdefault(loader, []).append(values)
        by_rank = self._channel.all_gather("logs", own)
        for loader in dict.fromkeys(loader for of_rank in by_rank for loader in of_rank):
            for parts in zip_longest(*(of_rank.get(loader, ()) for of_rank in by_rank), fillvalue={}):
                results = _joined(self._show(_merged(parts), "step", to_callbacks=False))
                internals.send_batch_to_loggers(self._trainer, results, self._evaluation_batches[loader])
                self._evaluation_batches[loader] += 1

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
        module = self._trainer.lightning_module
        settings = prog_bar, logger, on_step, on_epoch, reduce_fx
        call = internals.running_hook(module), self.loader, name, type(value), add_dataloader_idx, *settings
        if (key := self._keys.get(call)) is None:
            options = {"add_dataloader_idx": add_dataloader_idx, "metric_attribute": metric_attribute}
            if not self._rehearse(self.loader, name, value, *settings, **options):
                return
            levels = internals.logging_levels(module, on_step, on_epoch)
            reduction = _REDUCTIONS_OF_METRICS.get(type(value), reduction_name(reduce_fx))
            key = Key(name, self.loader, *levels, prog_bar, logger is not False, reduction, add_dataloader_idx)
            self._keys[call] = key
            self._dtypes[name] = torch.promote_types(self._dtypes.get(name, torch.float32), _dtype_of(value))
        if isinstance(value, Metric):
            self._book.metrics.setdefault(key, {})[node] = value
            value, batch_size = internals.batch_value(value) if key.on_step else None, 1
            if value is None:
                return
        if batch_size is None:
            weighs = key.on_epoch and key.reduction == "mean" and self.batch is not None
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
                    results[key, node] = as_numbers(key.name, result := by_node[node].compute())
                    self._dtypes[key.name] = _dtype_of(result)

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
        summaries = {key: self._summary_of(key, by_node, all_nodes) for key, by_node in values.items()}
        shown = {}
        for key, summary in summaries.items():
            numbers = torch.tensor(list(summary.values()), dtype=self._dtype_for(key), device="cpu")
            shown[key] = dict(zip(summary, numbers.unbind(), strict=True))
        results = self._hand_over(shown, level, to_callbacks)
        for key, by_node in values.items() if to_callbacks else ():
            name = name_at(level, key) + loader_ending(key)
            if key.prog_bar and "" in summaries[key]:
                self._trainer.progress_bar_metrics[name] = summaries[key][""]
            if all_nodes:
                row = [by_node.get(node, math.nan) for node in range(len(self._channel.ranks))]
                self._node_metrics[key.name + loader_ending(key)] = self._node_metrics[name] = row
        return results

    def _summary_of(self, key: Key, by_node: Mapping[int, float], all_nodes: bool) -> dict[str, float]:
        spread = self.per_site and not self._trainer.training
        return summary_of(key, by_node, self._data_of(key), self._per_node and all_nodes, spread)

    def _show_on_device(self, newest: Mapping[Key, Tensor]) -> None:
        """Callbacks get tensors that are still being computed. The progress bar waits for the next logging step."""
        summaries = {}
        for key, row in newest.items():
            summary = {"": getattr(row, key.reduction)(), "_min": row.min(), "_max": row.max()}
            summaries[key] = {ending: value.to(self._dtypes.get(key.name)) for ending, value in summary.items()}
        self._hand_over(summaries, "step", to_callbacks=True)

    def _dtype_for(self, key: Key) -> torch.dtype:
        return self._dtypes.get(key.name, torch.float64)

    def _data_of(self, key: Key) -> Callable[[int], Hashable]:
        """Tells apart the nodes that have read different data for this key."""
        loaders = self._loaders if key.loader is None else [self._loaders[key.loader]]
        if self._trainer.training or any(map(has_own_sites, loaders)):
            return lambda node: node
        return self._channel.ranks.item if any(map(is_per_process, loaders)) else lambda _: None

    def _hand_over(self, summaries: Mapping[Key, Mapping[str, Tensor]], level: str, to_callbacks: bool) -> _Results:
        self._users_names.update(name for key in summaries for name in (key.name, name_at(level, key)))
        for_callbacks = {}
        for_loggers: _Results = {}
        for key, summary in summaries.items():
            for ending, value in summary.items():
                short, name = (
                    self._name(stem, ending) + loader_ending(key) for stem in (key.name, name_at(level, key))
                )
                for_callbacks[short] = for_callbacks[name] = value
                if key.logger:
                    for_loggers.setdefault(key.loader, {})[name] = value
        if to_callbacks and summaries:
            self._trainer.callback_metrics.update(for_callbacks)
            self._trainer.logged_metrics.update(_joined(for_loggers))
        return for_loggers

    def _name(self, stem: str, ending: str) -> str:
        return f"{stem}{ending}_of_nodes" if ending and stem + ending in self._users_names else stem + ending


def _dtype_of(value: Any) -> torch.dtype:
    is_kept = isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float64)
    return value.dtype if is_kept else torch.promote_types(torch.get_default_dtype(), torch.float32)


def _merged(by_rank: Iterable[Values]) -> Values:
    """Where several processes have a value for the average model, the first one's counts."""
    merged: Values = {}
    for part in by_rank:
        for key, by_node in part.items():
            merged[Key(*key)] = {**by_node, **merged.get(key, {})}
    return merged


def _joined(by_loader: _Results) -> dict[str, Tensor]:
    return {name: value for values in by_loader.values() for name, value in values.items()}


def decides_each_step(trainer: Trainer) -> bool:
    """Whether something reads a logged value within the epoch, and must get the same answer on every process."""
    plateau = any(config.reduce_on_plateau and config.interval == "step" for config in trainer.lr_scheduler_configs)
    checkpoints = [callback for callback in trainer.checkpoint_callbacks if is_instance(callback, ModelCheckpoint)]
    return plateau or any(each.monitor and not each.every_n_epochs for each in checkpoints)
