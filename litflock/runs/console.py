"""What a run shows in the terminal: a summary, its progress and a closing table."""

import statistics
import time
from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from torch import nn
from typing_extensions import override

from litflock.config.secrets import without_secrets
from litflock.outputs.terminal import new_table, warn
from litflock.runs.config import RunConfig
from litflock.runs.costs import CostConfig, scored
from litflock.runs.gossip import site_name, uses_graph
from litflock.runs.history import History

REFRESH_SECONDS = 0.25
MAX_SUMMARY_ROWS = 24


def model_summary(module: LightningModule) -> Table:
    network = getattr(module, "network", module)
    parts = list(network.named_children())
    while len(parts) == 1 and (inner := list(parts[0][1].named_children())):
        parts = [(f"{parts[0][0]}.{name}", part) for name, part in inner]
    rows = [(name, part) for name, part in parts if next(part.parameters(), None) is not None]
    table = new_table("Layer", "Type", "Parameters", "With gradients", numbers_from=2)
    for name, part in rows[:MAX_SUMMARY_ROWS]:
        table.add_row(name, type(part).__name__, *_parameter_counts(part))
    if len(rows) > MAX_SUMMARY_ROWS:
        rest = nn.ModuleList(part for _, part in rows[MAX_SUMMARY_ROWS:])
        table.add_row(f"{len(rest)} more", "", *_parameter_counts(rest))
    table.add_row("Total", type(network).__name__, *_parameter_counts(module), style="bold")
    return table


def closing_table(results: Mapping[str, Any]) -> Table:
    config = results["config"]
    split = "Held-out" if config["val_split"] else "Test"
    table = new_table("Result", "Value", "Range of the nodes", numbers_from=1)
    stages = {"node_accuracy": "of the nodes", "node_accuracy_final": "after the final rounds"}
    for key, stage in stages.items():
        if (values := scored(results[key])) and (key == "node_accuracy" or config["final_rounds"]):
            spread = f"{min(values):.2%} to {max(values):.2%}"
            table.add_row(f"{split} accuracy {stage}", f"{statistics.fmean(values):.2%}", spread)
    if (scores := scored(results["node_accuracy"])) and (results["node_names"] or config["split_evaluation"]):
        node = results["node_accuracy"].index(worst := min(scores))
        name = results["node_names"][node] if results["node_names"] else node
        table.add_row(f"Worst site ({name})", f"{worst:.2%}", f"standard deviation {statistics.pstdev(scores):.2%}")
    if results["consensus_accuracy"] is not None:
        model = " of the average model" if results["node_accuracy"] else ""
        table.add_row(f"{split} accuracy{model}", f"{results['consensus_accuracy']:.2%}")
    if (sent := results["bytes_sent"]) and "site" not in results:
        spread = f"{decimal(min(sent))} to {decimal(max(sent))}"
        table.add_row("Sent per node", decimal(round(statistics.fmean(sent))), spread)
    if site := results.get("site"):
        table.add_row(f"All that {site['name']} has sent", decimal(sum(site["bytes_by_tag"].values())))
        table.add_row("Time on links, and waiting for others", f"{site['link_seconds']:,.1f} s")
    if results["bytes_sent_by_server"]:
        table.add_row("Sent by the server", decimal(results["bytes_sent_by_server"]))
    for row in _cost_rows(results):
        table.add_row(*row)
    if results["epoch_seconds"]:
        table.add_row("Training time per epoch (median)", f"{statistics.median(results['epoch_seconds']):.2f} s")
    joules = results["energy_joules"]
    table.add_row("Energy", "not measured" if joules is None else f"{joules:,.0f} J")
    if not sent:
        table.columns.pop()
    return table


def _cost_rows(results: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    costs = CostConfig.from_settings(results["config"])
    if costs.models_time:
        seconds = results["modelled_seconds"]
        yield f"Modelled time ({costs.describe()})", "no record of messages" if seconds is None else f"{seconds:,.1f} s"
    if costs.target_accuracy is not None:
        sent, seconds = results["bytes_to_target"], results["modelled_seconds_to_target"]
        target = f"{costs.target_accuracy:.1%}"
        yield f"Sent per node until {target}", "not reached" if sent is None else decimal(round(sent))
        if seconds is not None:
            yield f"Modelled time until {target}", f"{seconds:,.1f} s"


class TrainingProgress(Callback):
    """A line per epoch and, in a terminal, a bar. A step costs it one look at the clock."""

    def __init__(self, console: Console, config: RunConfig, history: History) -> None:
        self.console, self.config, self.history = console, config, history
        bar = config.job.trainer.get("enable_progress_bar") is not False
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
        )
        self._bar = Progress(*columns, console=console, auto_refresh=False, transient=True)
        self._has_bar = bar and console.is_terminal and not console.quiet
        self._task = self._bar.add_task("")
        self._next_refresh = 0.0

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.config.job.trainer.get("enable_model_summary") is not False:
            self.console.print(model_summary(pl_module))
        self.console.print(_headline(self.config, trainer))
        if (graph := self.config.gossip.graph) not in (None, "ring") and not uses_graph(trainer.strategy):
            warn(f"This command ignores --graph {graph} with --algorithm {self.config.gossip.algorithm}.")
        if self._has_bar:
            self._bar.update(self._task, total=_finite(trainer.estimated_stepping_batches))
            self._bar.start()

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._has_bar and time.monotonic() >= self._next_refresh:
            self._next_refresh = time.monotonic() + REFRESH_SECONDS
            self._show(trainer, "training")

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar.live.is_started:
            self._show(trainer, "validating")

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.console.print(_epoch_line(self.history.epochs[-1], self.config.job.epochs))

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.live.stop()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._bar.live.stop()

    def _show(self, trainer: Trainer, doing: str) -> None:
        description, shown = f"Epoch {trainer.current_epoch + 1}, {doing}", trainer.progress_bar_metrics
        if self.config.is_site and "sites" in shown:
            description += (
                f", sites {shown['sites']}, {shown['MB_sent']:,.1f} MB sent, {shown['link_s']:,.0f} s on links"
            )
        self._bar.update(self._task, description=description, completed=trainer.global_step, refresh=True)


def _headline(config: RunConfig, trainer: Trainer) -> str:
    processes = f"{trainer.world_size} {config.job.accelerator} process{'es' if trainer.world_size > 1 else ''}"
    arch, dataset, rule, graph_name = (
        without_secrets(config.settings()[name]) for name in ("arch", "dataset", "algorithm", "graph")
    )
    line = f"Training {arch} on {dataset} with {config.job.strategy}, in {processes}"
    strategy: Any = trainer.strategy
    if config.job.strategy == "gossip":
        skew = "" if config.split.alpha is None else f", α = {config.split.alpha:g}"
        graph = f", {graph_name or strategy.topology.name} (spectral gap {strategy.topology.spectral_gap:.3g})"
        rounds = f" every {config.gossip.local_steps} steps" if config.gossip.local_steps != 1 else ""
        who = f"{site_name(config)} of {strategy.nodes} sites" if config.is_site else f"{config.split.nodes} nodes"
        line += f": {who}, {rule}{rounds}{graph * uses_graph(strategy)}{skew}"
    elif config.is_pooled_baseline:
        line += f": the pooled data, at the global batch of {config.split.nodes} nodes"
    return f"{line}."


def _epoch_line(record: Mapping[str, Any], epochs: int | None) -> str:
    metrics = record["metrics"]
    parts = [f"Epoch {record['epoch']}" + (f"/{epochs}" if epochs else ""), f"{record['seconds']:.1f} s"]
    loss = metrics.get("train/loss_epoch", metrics.get("train/loss"))
    if loss is not None:
        parts.append(f"loss {loss:.4f}")
    nodes = scored(record["node_accuracy"])
    if nodes:
        parts.append(f"nodes {statistics.fmean(nodes):.2%} ({min(nodes):.2%} to {max(nodes):.2%})")
    if record["consensus_accuracy"] is not None:
        parts.append(f"{'average model' if nodes else 'accuracy'} {record['consensus_accuracy']:.2%}")
    if "sites/present" in metrics:
        sent, seconds = decimal(int(metrics["sites/bytes_sent"])), metrics["sites/link_seconds"]
        parts.append(f"{metrics['sites/present']:.0f} sites, {sent} sent, {seconds:.1f} s on links")
    return "  ".join(parts)


def _parameter_counts(module: nn.Module) -> tuple[str, str]:
    parameters = list(module.parameters())
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    return f"{sum(parameter.numel() for parameter in parameters):,}", f"{trained:,}"


def _finite(steps: float) -> float | None:
    return steps if 0 < steps < float("inf") else None
