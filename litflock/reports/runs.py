"""Finished runs, grouped by all their settings but the seed."""

import json
import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from litflock.common.errors import UsageError
from litflock.config.secrets import name_without_secrets
from litflock.runs.config import RunConfig
from litflock.runs.costs import scored
from litflock.runs.folder import RunFolder

#: Settings that change neither what a run learns nor what it costs.
_INCIDENTAL = {"seed", "nesterov", *(name for name, flag in RunConfig.flags().items() if flag.affects == "nothing")}
#: In a label, these go first and need no name.
_LEADING = ("algorithm", "strategy", "dataset", "arch", "graph")


@dataclass(frozen=True)
class FinishedRun:
    name: str
    results: dict[str, Any]

    @property
    def history(self) -> list[dict[str, Any]]:
        return self.results["history"]

    @property
    def settings(self) -> dict[str, Any]:
        """The flags, with the Trainer's arguments as `trainer.NAME`."""
        config = dict(self.results["config"])
        trainer = config.pop("trainer", None) or {}
        return config | {f"trainer.{name}": value for name, value in trainer.items()}

    def mean(self, key: str) -> float | None:
        """A result, as the mean over nodes or epochs where it is a list."""
        return mean_of(self.results.get(key))


@dataclass(frozen=True)
class Group:
    """Runs that differ in their seed alone."""

    label: str
    runs: list[FinishedRun]

    def spread(self, value_of: Callable[[FinishedRun], float | None]) -> tuple[float, float | None] | None:
        """The mean and the sample standard deviation, of the runs that have a value."""
        values = [value for run in self.runs if (value := value_of(run)) is not None]
        if not values:
            return None
        return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


def mean_of(value: Any) -> float | None:
    if not isinstance(value, list):
        return None if value is None else float(value)
    return statistics.fmean(known) if (known := scored(value)) else None


def find_runs(paths: Sequence[str]) -> list[FinishedRun]:
    """The runs in or below each folder, each once."""
    folders: dict[Path, None] = {}
    for given in paths:
        path = Path(given).expanduser()
        path = path.parent if path.name == "results.json" else path
        if not path.is_dir():
            raise UsageError(f"There is no folder {path}. Pass the --out folder of a run, or a folder of such.")
        own = RunFolder(path)
        found = [path] if own.results.exists() else sorted(file.parent for file in path.rglob(own.results.name))
        if not found:
            fix = "Finish it with `litflock train --resume`." if own.checkpoint.exists() else "Check the path."
            raise UsageError(f"There is no finished run in {path}: it has no results.json. {fix}")
        folders |= dict.fromkeys(folder.resolve() for folder in found)
    shared = os.path.commonpath([folder.parent for folder in folders])
    return [_finished_run(folder, shared) for folder in folders]


def _finished_run(folder: Path, shared: str) -> FinishedRun:
    results = _checked_results(folder)
    return FinishedRun(name_without_secrets(str(folder.relative_to(shared))), results)


def _checked_results(folder: Path) -> dict[str, Any]:
    results = RunFolder(folder).read_results()
    if not isinstance(results.get("config"), dict) or not isinstance(results.get("history"), list):
        raise UsageError(f"{folder / 'results.json'} is not from `litflock train`. Leave that folder out.")
    return results


def group_runs(runs: Sequence[FinishedRun]) -> list[Group]:
    by_settings: dict[str, list[FinishedRun]] = {}
    for run in runs:
        by_settings.setdefault(json.dumps(_defining(run), sort_keys=True), []).append(run)
    members = list(by_settings.values())
    names = _telling_settings([_defining(group[0]) for group in members])
    return [Group(_label(group[0], names), group) for group in members]


def _defining(run: FinishedRun) -> dict[str, Any]:
    return {name: value for name, value in run.settings.items() if name not in _INCIDENTAL and value is not None}


def _telling_settings(groups: Sequence[dict[str, Any]]) -> list[str]:
    """The main settings that differ, and just enough others: many, such as a rule's momentum, follow from the main."""

    def kinds(names: list[str]) -> int:
        return len({json.dumps([group.get(name) for name in names]) for group in groups})

    main = (*_LEADING, "alpha", "nodes")
    chosen = [name for name in main if len({str(group[name]) for group in groups if name in group}) > 1]
    for name in dict.fromkeys(name for group in groups for name in group):
        if kinds([*chosen, name]) > kinds(chosen):
            chosen.append(name)
    return chosen


def _label(run: FinishedRun, names: Sequence[str]) -> str:
    settings = run.settings
    method = settings.get("algorithm") or settings.get("strategy")
    values = {name: method if name in ("algorithm", "strategy") else settings.get(name) for name in names}
    words = [
        str(value) if name in _LEADING else f"{name} {value}" for name, value in values.items() if value is not None
    ]
    return ", ".join(dict.fromkeys(words)) or str(method)
