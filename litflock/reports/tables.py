"""The report's figures as rows."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from matplotlib.ticker import EngFormatter

from litflock.reports.runs import FinishedRun, Group
from litflock.runs.costs import TARGET_KEYS, CostConfig, scored

#: Of a run. Its figure shows them all.
MAX_ABSENCES = 50
_Format = Callable[[float], str]
_BYTES = EngFormatter("B", places=1), EngFormatter("B", places=1)
#: Result, heading, the mean's format and the deviation's.
_COLUMNS: tuple[tuple[str, str, _Format, _Format], ...] = (
    ("node_accuracy", "Node accuracy", "{:.2%}".format, lambda value: f"{100 * value:.2f}"),
    ("node_accuracy_final", "After the final rounds", "{:.2%}".format, lambda value: f"{100 * value:.2f}"),
    ("consensus_accuracy", "Average or only model", "{:.2%}".format, lambda value: f"{100 * value:.2f}"),
    ("bytes_sent", "Sent per node", *_BYTES),
    ("bytes_sent_by_server", "Sent by the server", *_BYTES),
    ("bytes_to_target", "Sent until the target", *_BYTES),
    ("modelled_seconds", "Modelled time", "{:,.1f} s".format, "{:,.1f}".format),
    ("modelled_seconds_to_target", "Modelled time to the target", "{:,.1f} s".format, "{:,.1f}".format),
    ("epoch_seconds", "Time per epoch", "{:.2f} s".format, "{:.2f}".format),
    ("energy_joules", "Energy", EngFormatter("J", places=1), EngFormatter("J", places=1)),
)


def summary_table(groups: Sequence[Group], costs: CostConfig) -> tuple[list[str], list[list[str]]]:
    """Headings, and a row of text per group. A column that no run has a value for is left out."""
    known = {key for key, *_ in _COLUMNS for run in _all_runs(groups) if run.mean(key) is not None}
    known |= {"bytes_to_target"} if costs.target_accuracy else set()
    columns = [column for column in _COLUMNS if column[0] in known]
    rows = [[group.label, str(len(group.runs)), *(_cell(group, *column) for column in columns)] for group in groups]
    return ["Settings", "Runs", *(column[1] for column in columns)], rows


def runs_table(groups: Sequence[Group], costs: CostConfig) -> tuple[list[str], list[list[str]]]:
    """As `summary_table`, with a row per run."""
    pairs = [(group, run) for group in groups for run in group.runs]
    headings, rows = summary_table([Group(group.label, [run]) for group, run in pairs], costs)
    named = [
        [run.name, row[0], str(run.settings.get("seed")), *row[2:]] for (_, run), row in zip(pairs, rows, strict=True)
    ]
    return ["Run", headings[0], "Seed", *headings[2:]], named


def absences_table(runs: Sequence[FinishedRun]) -> tuple[list[str], list[list[str]]]:
    rows = [
        [run.name, _named(run, each["nodes"]), str(each["from_step"]), str(each["to_step"] or "the end")]
        for run in runs
        for each in (run.results.get("absences") or [])[:MAX_ABSENCES]
    ]
    return ["Run", "Nodes", "From step", "Until step"], rows


def sites_table(runs: Sequence[FinishedRun]) -> tuple[list[str], list[list[str]]]:
    """A row for each run at a site of a roster."""
    rows = []
    for run, site in ((run, site) for run in runs if (site := run.results.get("site"))):
        away = {node for each in run.results["absences"] if each["to_step"] is None for node in each["nodes"]}
        present = _named(run, [node for node in range(len(run.results["node_names"])) if node not in away])
        sent = _BYTES[0](sum(site["bytes_by_tag"].values()))
        rows.append([run.name, site["name"], present, sent, f"{site['link_seconds']:,.1f} s"])
    return ["Run", "Site", "Present at the end", "Sent", "Time on links"], rows


def _named(run: FinishedRun, nodes: Sequence[int]) -> str:
    names = run.results.get("node_names")
    return ", ".join(str(names[node] if names else node) for node in nodes)


def csv_rows(groups: Sequence[Group]) -> list[dict[str, Any]]:
    return [_csv_row(group, run) for group in groups for run in group.runs]


def _all_runs(groups: Sequence[Group]) -> list[FinishedRun]:
    return [run for group in groups for run in group.runs]


def _cell(group: Group, key: str, _heading: str, mean_format: _Format, deviation_format: _Format) -> str:
    reached = sum(run.mean(key) is not None for run in group.runs)
    if key in TARGET_KEYS and reached < len(group.runs):  # A mean of the lucky seeds alone would flatter.
        return f"{reached} of {len(group.runs)} reached it" if reached else "–"
    spread = group.spread(lambda run: run.mean(key))
    if spread is None:
        return "–"
    mean, deviation = spread
    return mean_format(mean) + (f" ± {deviation_format(deviation)}" if deviation else "")


def _csv_row(group: Group, run: FinishedRun) -> dict[str, Any]:
    nodes = scored(run.results.get("node_accuracy"))
    settings = {
        name: json.dumps(value) if isinstance(value, list | dict) else value for name, value in run.settings.items()
    }
    return {
        "run": run.name,
        "group": group.label,
        **{column[0]: run.mean(column[0]) for column in _COLUMNS},
        "node_accuracy_min": min(nodes, default=None),
        "node_accuracy_max": max(nodes, default=None),
        "steps": run.results.get("steps"),
        **{f"config.{name}": value for name, value in settings.items()},
    }
