"""`check`: a few steps of gossip on a copy of a module, and a report of what they showed."""

import copy
import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from rich.filesize import decimal
from torch import Tensor
from torch.utils.data import Dataset
from typing_extensions import override

from litflock.common.errors import UsageError
from litflock.common.lightning import PortableCallback, is_instance
from litflock.common.options import checked_integer
from litflock.common.protocols import SplitByNode
from litflock.strategies.gossip.adapter.internals import trainer_class_for
from litflock.strategies.gossip.adapter.run import Run
from litflock.strategies.gossip.adapter.training import Fit
from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.site.attributes.arrays import size_in_bytes
from litflock.strategies.gossip.site.attributes.copies import contents
from litflock.strategies.gossip.site.attributes.sharing import Kind, is_marked, shared
from litflock.strategies.gossip.site.nodes import Nodes
from litflock.strategies.gossip.site.streams import borrowed_generators
from litflock.strategies.gossip.strategy import GossipStrategy

_TRIAL_NODES, _TRIAL_STEPS, _USUAL_NODES = 4, 3, 16
_NAMES_SHOWN = 12


@dataclass(kw_only=True)
class Report:
    """What `check` has found. It prints as text."""

    module: str
    nodes: int
    #: Why gossip cannot train the module, if it cannot.
    refusal: str | None = None
    #: The attributes that changed, of which each node has its own, beside its weights and optimizer state.
    per_node: list[str] = field(default_factory=list)
    #: What all nodes of a process have in common, and why.
    shared: dict[str, str] = field(default_factory=dict)
    fused: bool = False
    why_not_fused: str | None = None
    #: Bytes by what they hold: for each node, and once for each process.
    bytes_per_node: dict[str, int] = field(default_factory=dict)
    bytes_once: int = 0
    warnings: list[str] = field(default_factory=list)

    @property
    def total_bytes(self) -> int:
        """What one process needs to hold all the nodes, without activations and data."""
        return self.nodes * sum(self.bytes_per_node.values()) + self.bytes_once

    def __str__(self) -> str:
        if self.refusal is not None:
            return f"{self.module} is refused under gossip. {self.refusal}"
        parts = ", ".join(f"{name} {decimal(size)}" for name, size in self.bytes_per_node.items() if size)
        lines = [
            f"{self.module} under gossip, on {self.nodes} nodes",
            f"Per node: {_listed(['weights', 'buffers', 'optimizer state', *_grouped(self.per_node)])}",
            f"Shared: {_listed([f'{name} ({why})' for name, why in self.shared.items()]) or 'nothing'}",
            "Fused: yes" if self.fused else f"Fused: no, because {self.why_not_fused}",
            f"Memory: {decimal(self.total_bytes)} in one process, without activations and data",
            f"  each node: {parts}",
            f"  once: {decimal(self.bytes_once)}, for the average model and for what no node changes",
        ]
        return "\n".join([*lines, *(f"Warning: {each}" for each in self.warnings)])


def check(
    module: LightningModule,
    data: Any = None,
    nodes: int | None = None,
    *,
    val_data: Any = None,
    callbacks: Sequence[Callback] = (),
    accelerator: str = "auto",
    precision: Any = None,
    **options: Any,
) -> Report:
    """Train a copy of `module` for three steps on a few nodes, and print what gossip will do with it.

    The report says what is per node and what is shared, whether the nodes are fused and why not, and the memory that
    `nodes` nodes will need. It is also returned. The module, the callbacks and the random state stay as they were.

    Args:
        module: Any LightningModule.
        data: A data module or a training loader. By default the module's own loaders.
        nodes: By default as many as the data is split among, or else 16.
        val_data: A validation loader, where `data` is a loader.
        callbacks: As for the Trainer.
        accelerator: As for the Trainer.
        precision: As for the Trainer.
        **options: For `GossipStrategy`, such as `algorithm` and `fuse`.
    """
    plain = getattr(module, "_orig_mod", module)  # inside torch.compile's wrapper
    if not is_instance(plain, LightningModule):
        raise UsageError(f"check takes a LightningModule, not a {type(module).__name__}.")
    if nodes is not None:
        checked_integer("nodes", nodes, 1)
    report = Report(module=type(plain).__name__, nodes=nodes or _USUAL_NODES)
    # A graph is made for its number of nodes. All that bears on the report is whether there is one.
    options["graph"] = None if options.get("graph") is None else "ring"
    strategy = _TrialStrategy(min(report.nodes, _TRIAL_NODES), **options)
    twin, twin_callbacks = _copy_of((module, list(callbacks)))
    with _quietly() as caught, borrowed_generators():
        trainer = trainer_class_for(plain)(
            strategy=strategy,
            callbacks=[*twin_callbacks, _Observer(report, strategy)],
            accelerator=accelerator,
            precision=precision,
            devices=1,
            max_epochs=1,
            limit_val_batches=2,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            trainer.fit(twin, copy.copy(data) if is_instance(data, LightningDataModule) else data, val_data)
        except UnsupportedError as error:
            report.refusal = str(error)
    report.nodes = nodes or strategy.shards or _USUAL_NODES
    ours = (each for each in caught if Path(each.filename).is_relative_to(Path(__file__).parent))
    report.warnings = list(dict.fromkeys(str(each.message) for each in ours))
    print(report)
    return report


class _TrialStrategy(GossipStrategy):
    """Of data that is split by node, it takes the first few shards."""

    #: Among how many nodes the data is split, if it is.
    shards: int | None = None

    @property
    def run(self) -> Run:
        return self._latest_run()

    @property
    def fit(self) -> Fit:
        return self._training

    @override
    def process_dataloader(self, dataloader: Any) -> object:
        if isinstance(dataset := getattr(dataloader, "dataset", None), SplitByNode):
            self.shards, dataloader = len(dataset.node_datasets), copy.copy(dataloader)
            # A DataLoader refuses a new data set by assignment.
            vars(dataloader)["dataset"] = _FirstShards(dataset, self.nodes)
        return super().process_dataloader(dataloader)


class _FirstShards(Dataset[Any]):
    def __init__(self, dataset: Any, count: int) -> None:
        self._dataset = dataset
        self.node_datasets = list(islice(cycle(dataset.node_datasets), count))

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __len__(self) -> int:
        return len(self._dataset)


class _Observer(PortableCallback):
    """Looks after every batch, since a meter is empty again by the end of an epoch."""

    def __init__(self, report: Report, strategy: _TrialStrategy) -> None:
        self._report, self._strategy = report, strategy

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        run, report = self._strategy.run, self._report
        self._note_attributes()
        _measure(run.nodes, report)
        report.fused = self._strategy.fused
        alone = "there is only one node" if run.nodes.count == 1 and run.options.process.fuse is None else "fuse is off"
        report.why_not_fused = None if report.fused else self._strategy.fit.why_not_fused or alone
        trainer.should_stop |= run.position.batches >= _TRIAL_STEPS

    def _note_attributes(self, *_: Any) -> None:
        attributes = self._strategy.run.nodes.attributes
        self._report.per_node = list(dict.fromkeys([*self._report.per_node, *attributes.changed_names()]))
        self._report.shared = attributes.shared_names()

    on_validation_batch_end = on_train_end = _note_attributes  # type: ignore[assignment]


def _measure(nodes: Nodes, report: Report) -> None:
    state, tensors = nodes.export(0), nodes.tensors
    weights = size_in_bytes(tensors.x[0])
    buffers = _bytes_in([each for name, each in state["tensors"].items() if name not in tensors.shared]) - weights
    report.bytes_per_node = {
        "weights": weights,
        "gradients": weights,
        "messages": weights,
        "optimizer": _bytes_in(state["optimizers"]),
        "update rule": _bytes_in([nodes.rule.per_node, nodes.rule.per_link]) // nodes.count,
        "buffers": buffers,
        "attributes": _bytes_in(list(nodes.attributes.held_by(0))),
    }
    # The module's own memory, and the average model.
    report.bytes_once = 2 * (weights + buffers) + _bytes_in([tensors.shared, nodes.rule.shared])


def _bytes_in(value: Any) -> int:
    return sum(size_in_bytes(each) for each, kind in contents(value, lambda _: False) if kind is Kind.ARRAY)


def _copy_of(value: Any) -> Any:
    """A deep copy, but for data sets, files and the like. What is marked as shared is copied, and marked again."""
    memo: dict[int, Any] = {}
    marked = []
    for thing, kind in contents(value, lambda _: False):
        if isinstance(thing, Tensor) and not thing.is_leaf:
            memo[id(thing)] = thing.detach().clone()
        elif is_instance(thing, Callback) and not is_marked(thing):
            continue
        elif is_marked(thing) or kind is Kind.OPAQUE:
            marked += [thing] * is_marked(thing)
            try:
                copy.deepcopy(thing, dict(memo))
            except Exception:
                memo[id(thing)] = thing
        elif kind is Kind.SHARED:
            memo[id(thing)] = thing
    twin = copy.deepcopy(value, memo)
    for thing in marked:
        shared(memo.get(id(thing), thing))
    return twin


@contextmanager
def _quietly() -> Iterator[list[warnings.WarningMessage]]:
    """Keep the trial's Trainer from talking, and collect the warnings."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.INFO))
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield caught
    finally:
        logging.disable(level)


def _grouped(names: Sequence[str]) -> list[str]:
    """Many names within one attribute, such as the weights of a teacher, become that attribute's."""
    heads = [re.split(r"[.\[]", name)[0] for name in names]
    counts = Counter(heads)
    return list(dict.fromkeys(head if counts[head] > 3 else name for head, name in zip(heads, names, strict=True)))


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
