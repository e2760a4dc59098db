"""Pictures of one run, from its results alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import networkx as nx
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from litflock.common.figures import literal, new_figure

WIDTH, HEIGHT = 6.0, 3.7
MAX_NAMED_CLASSES = 20
MAX_NUMBERED_NODES = 64


def new_axes(title: str, x_label: str = "", y_label: str = "", height: float = HEIGHT) -> tuple[Figure, Axes]:
    figure = new_figure(WIDTH, height)
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    set_title(figure, title)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def set_title(figure: Figure, title: str) -> None:
    figure.suptitle(title, x=0.01, ha="left", fontweight="bold", fontsize=11)


def whole_numbers() -> MaxNLocator:
    return MaxNLocator(integer=True, min_n_ticks=1)


_MOST_NAMED_NODES = 20


def run_figures(results: Mapping[str, Any]) -> dict[str, Figure]:
    """The figures that this run has the data for, by name."""
    figures = {}
    if any(record["node_accuracy"] for record in results["history"]):
        figures["node_accuracy"] = node_curves_figure(results["history"])
    if results.get("partition"):
        figures["partition"] = partition_figure(results["partition"]["class_counts"], results["partition"]["classes"])
    if results.get("class_accuracy"):
        figures["class_accuracy"] = class_accuracy_figure(results["class_accuracy"], results.get("classes"))
    if results.get("graph") and results["graph"]["links"]:
        figures["graph"] = graph_figure(results["graph"])
    if results.get("absences"):
        figures["absences"] = absences_figure(
            results["absences"], results["graph"]["nodes"], results["steps"], results.get("node_names")
        )
    return figures


def absences_figure(
    absences: Sequence[Mapping[str, Any]], nodes: int, steps: int, names: Sequence[str] | None = None
) -> Figure:
    figure, axes = new_axes("When nodes were away", "Step", "Node")
    for absence in absences:
        end = steps if absence["to_step"] is None else absence["to_step"]
        axes.barh(absence["nodes"], end - absence["from_step"], 0.8, absence["from_step"], color="C3")
    axes.set(xlim=(0, steps), ylim=(nodes - 0.5, -0.5))
    axes.xaxis.set_major_locator(whole_numbers())
    axes.yaxis.set_major_locator(whole_numbers())
    if names and len(names) == nodes <= _MOST_NAMED_NODES:
        axes.set_yticks(range(nodes), names, parse_math=False)
    return figure


def node_curves_figure(history: Sequence[Mapping[str, Any]]) -> Figure:
    validated = [record for record in history if record["node_accuracy"]]
    epochs = [record["epoch"] for record in validated]
    nodes = np.array([record["node_accuracy"] for record in validated], dtype=float)
    figure, axes = new_axes("Each node's accuracy", "Epoch", "Accuracy")
    marker = "o" if len(epochs) < 12 else ""
    lines = axes.plot(epochs, nodes, color="C0", alpha=0.35, linewidth=0.8, marker=marker, markersize=3)
    lines[0].set_label("A node")
    average = np.array([record["consensus_accuracy"] for record in validated], dtype=float)
    axes.plot(epochs, average, color="black", linestyle="--", marker=marker, markersize=4, label="The average model")
    axes.xaxis.set_major_locator(whole_numbers())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    return figure


def partition_figure(class_counts: Sequence[Sequence[int]], classes: Sequence[str]) -> Figure:
    counts = np.array(class_counts)
    figure, axes = new_axes("Classes per node", "Node", "Training samples")
    if len(classes) > MAX_NAMED_CLASSES or len(counts) > MAX_NUMBERED_NODES:
        image = axes.imshow(counts.T, aspect="auto", cmap="Blues", interpolation="auto")
        figure.colorbar(image, label="Training samples")
        _name_classes(axes, classes)
    else:
        colours = colormaps["tab10" if len(classes) <= 10 else "tab20"]
        below = counts.cumsum(axis=1) - counts
        bars = [
            axes.bar(range(len(counts)), counts[:, index], bottom=below[:, index], color=colours(index), width=0.85)
            for index in range(len(classes))
        ]
        names = [literal(name) for name in classes]
        handles: Any = bars[::-1]
        figure.legend(handles, names[::-1], loc="outside right center", frameon=False, fontsize=8)
        axes.margins(x=0.01)
    axes.xaxis.set_major_locator(whole_numbers())
    return figure


def class_accuracy_figure(accuracy: Sequence[Sequence[float | None]], classes: Sequence[str] | None) -> Figure:
    values = np.array(accuracy, dtype=float)
    names = classes or [str(index) for index in range(values.shape[1])]
    if len(values) == 1:
        figure, axes = new_axes("Accuracy by class", "Accuracy")
        axes.barh(range(len(names)), values[0])
        axes.set(xlim=(0, 1), ylim=(len(names) - 0.5, -0.5))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    else:
        figure, axes = new_axes("Accuracy by node and class", "Node")
        image = axes.imshow(values.T, aspect="auto", vmin=0, vmax=1, cmap="viridis")
        figure.colorbar(image, format=PercentFormatter(1))
        axes.xaxis.set_major_locator(whole_numbers())
    _name_classes(axes, names)
    return figure


def graph_figure(graph: Mapping[str, Any]) -> Figure:
    changing = "" if graph["period"] == 1 else ", all rounds' links"
    figure, axes = new_axes(literal(f"The graph: {graph['name']}{changing} (spectral gap {graph['spectral_gap']:.3g})"))
    links = {(sender, receiver) for sender, receiver in graph["links"]}
    places = _layout(graph["nodes"], links)
    is_small = graph["nodes"] <= MAX_NUMBERED_NODES
    arrows = {link for link in links if link[::-1] not in links} if is_small else set()
    axes.add_collection(LineCollection([places[list(link)] for link in links - arrows], colors="0.65", linewidths=0.8))
    size = 15 if graph["nodes"] <= 32 else 10 if is_small else 2
    for sender, receiver in arrows:
        style = {"arrowstyle": "-|>", "color": "0.55", "linewidth": 0.8, "shrinkA": size / 2, "shrinkB": size / 2}
        axes.annotate("", places[receiver], places[sender], arrowprops=style, zorder=1)
    axes.scatter(places[:, 0], places[:, 1], s=size**2, color="C0", zorder=2)
    for node, (x, y) in enumerate(places if is_small else []):
        axes.text(x, y, str(node), color="white", fontsize=size / 2, ha="center", va="center_baseline")
    axes.set_aspect("equal", adjustable="datalim")
    axes.margins(0.07)
    axes.set_axis_off()
    return figure


def _layout(nodes: int, links: set[tuple[int, int]]) -> np.ndarray:
    graph = nx.empty_graph(nodes)
    graph.add_edges_from(links)
    along_a_ring = all(graph.has_edge(node, node + 1) for node in range(nodes - 1))
    layout = nx.circular_layout if along_a_ring or nodes > MAX_NUMBERED_NODES else nx.kamada_kawai_layout
    places = layout(graph)
    return np.array([places[node] for node in range(nodes)])


def _name_classes(axes: Axes, names: Sequence[str]) -> None:
    if len(names) <= MAX_NAMED_CLASSES:
        axes.set_yticks(range(len(names)), [literal(name) for name in names], fontsize=8)
    axes.set_ylabel("" if len(names) <= MAX_NAMED_CLASSES else "Class")
