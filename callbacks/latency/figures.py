"""Figures of latency reports."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from litflock.callbacks.latency.records import PHASES
from litflock.callbacks.latency.report import Report, headline_curve
from litflock.common.figures import literal, new_figure, save_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

PHASE_COLORS = {
    "data": "#E69F00",
    "copy": "#F0E442",
    "forward": "#56B4E9",
    "backward": "#0072B2",
    "optimizer": "#009E73",
    "compute": "#0072B2",  # those three together
    "communication": "#D55E00",
    "other": "#BBBBBB",
}


def distribution_figure(curves: Mapping[str, Sequence[Sequence[float]]], title: str = "Latency") -> "Figure":
    """Milliseconds against percentile for each named curve, with the tail stretched."""
    figure = new_figure()
    axes = figure.subplots()
    for name, curve in curves.items():
        points = [(100 / (100 - level), ms) for level, ms in curve if level <= 99.9]
        axes.plot(*zip(*points, strict=True), label=literal(name))
    axes.set(xscale="log", xlabel="Percentile", ylabel="Milliseconds", title=literal(title), xlim=(1, 1000))
    axes.set_xticks([1, 2, 10, 20, 100, 1000], ["0", "50", "90", "95", "99", "99.9"])
    axes.set_xticks([], minor=True)
    scale_durations(axes, [ms for curve in curves.values() for _, ms in curve])
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def phases_figure(bars: Mapping[str, Mapping[str, float]], unit: str = "Mean milliseconds a step") -> "Figure":
    """One bar per name, split into its phases."""
    figure = new_figure(7.5, 1.7 + 0.35 * len(bars))
    axes = figure.subplots()
    left = [0.0] * len(bars)
    for phase, color in PHASE_COLORS.items():
        widths = [bar.get(phase, 0.0) for bar in bars.values()]
        if any(widths):
            axes.barh(range(len(bars)), widths, left=left, color=color, label=phase)
            left = [start + width for start, width in zip(left, widths, strict=True)]
    axes.set_yticks(range(len(bars)), [literal(name) for name in bars])
    axes.set(xlabel=unit, title="Time per phase", xlim=(0, 1.02 * max(left, default=0) or 1))
    axes.invert_yaxis()
    if any(left):
        figure.legend(loc="outside lower center", ncols=len(PHASES), fontsize="small", frameon=False, columnspacing=1)
    return figure


def mean_phases(report: Report) -> dict[str, float]:
    return {phase: figures["mean_ms"] for phase, figures in report["phases"].items()}


def profile_figures(reports: Mapping[str, Report]) -> dict[str, "Figure"]:
    """The distribution of each stage, and its phases on each rank."""
    bars = {
        f"{stage}, rank {rank['rank']}" if len(report["ranks"]) > 1 else stage: mean_phases(rank)
        for stage, report in reports.items()
        for rank in report["ranks"]
    }
    curves = {stage: headline_curve(report) for stage, report in reports.items()}
    return {"latency": distribution_figure(curves), "phases": phases_figure(bars)}


def save_profile_figures(reports: Mapping[str, Report], folder: Path) -> None:
    for name, figure in profile_figures(reports).items():
        save_figure(figure, folder / f"{name}.png")


def scale_durations(axes: "Axes", durations: Sequence[float]) -> None:
    """Start the vertical axis at 0, or make it logarithmic where that would flatten the short durations."""
    if min(durations) > 0 and max(durations) > 20 * min(durations):
        axes.set_yscale("log")
        plain_numbers(axes.yaxis)
    else:
        axes.set_ylim(0, 1.08 * max(durations) or 1)


def plain_numbers(axis: "Axis") -> None:
    """Label a logarithmic axis 1, 2, 5, 10 rather than with powers."""
    from matplotlib.ticker import LogLocator, NullFormatter

    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())
