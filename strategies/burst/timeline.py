"""The figure of a plan: who works when, beside data parallelism."""

from typing import TYPE_CHECKING

from litflock.common.figures import literal, new_figure
from litflock.strategies.burst.plan import Plan
from litflock.strategies.burst.planner import CostModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLOURS = {"compute": "#3b75af", "sync": "#ef8636", "transfer": "#519e3e", "idle": "#ececec"}
LABELS = {"compute": "forward, backward and update", "sync": "gradient sync", "transfer": "transfer", "idle": "idle"}


def draw_timeline(plan: Plan, costs: CostModel) -> "Figure":
    """Stages in the network's order, each with its forward and backward time together."""
    from matplotlib.patches import Patch

    figure = new_figure(9, 5)
    panels = figure.subplots(2, sharex=True, sharey=True)
    rows = [("Burst plan", plan.stage_devices), ("Data parallel", costs.data_parallel())]
    for axes, (title, stage_devices) in zip(panels, rows, strict=True):
        predicted = costs.predict(stage_devices)
        step_ms = predicted.step_seconds * 1e3
        axes.bar(0, plan.devices, step_ms, align="edge", color=COLOURS["idle"])
        start = 0.0
        for span in costs.spans(stage_devices):
            axes.bar(start, span.devices, span.seconds * 1e3, align="edge", color=COLOURS[span.kind], linewidth=0)
            start += span.seconds * 1e3
        device_ms = predicted.device_seconds * 1e3
        axes.set_title(f"{title}: {step_ms:,.1f} ms a step, {device_ms:,.1f} device-ms", loc="left", fontsize=10)
        axes.set_ylabel("devices")
        axes.set_yticks(sorted({0, plan.devices // 4, plan.devices // 2, plan.devices}))
    panels[1].set_xlabel("predicted milliseconds, stage by stage")
    figure.suptitle(literal(f"{plan.network} on {plan.devices} devices, global batch {plan.global_batch}"))
    handles = [Patch(color=COLOURS[kind], label=label) for kind, label in LABELS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    return figure
