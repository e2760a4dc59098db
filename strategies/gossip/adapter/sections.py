"""Lightning's checkpoint of a `fit`, with the gossip section added."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from litflock.common.checkpoints import on_cpu
from litflock.strategies.gossip.adapter.training import Fit
from litflock.strategies.gossip.graphs.living import nearest_living
from litflock.strategies.gossip.site.records.section import SECTION, common_part, gather_records
from litflock.strategies.gossip.site.store import Extent, NodeState


def with_all_nodes(saved: dict[str, Any], fit: Fit, folder: Path | None) -> dict[str, Any]:
    """Every process must call it, and the first's result is whole. `folder` is for a scratch file."""
    run = fit.run
    run.nodes.refuse_edits()
    run.nodes.checks.read()
    records = gather_records(run.nodes, extent_of(saved), folder, run.options.process.sharded_checkpoints)
    if not run.channel.is_first:
        return saved
    if fit.rule.setup.has_faults:
        living = [node for node, record in records.items() if "tensors" in record]
        for node, neighbour in nearest_living(fit.rule.graph, living).items():
            records.setdefault(node, {"bytes_sent": run.outcome.bytes_sent[node]})["stand_in"] = neighbour
    return with_records(saved, fit, [records[node] for node in sorted(records)])


def with_records(saved: dict[str, Any], fit: Fit, records: list[NodeState]) -> dict[str, Any]:
    run = fit.run
    section = {
        **common_part(run.nodes, saved["state_dict"], extent_of(saved)),
        "nodes": records,
        "identity": fit.rule.identity,
        "position": asdict(run.position),
        "node_metrics": run.outcome.node_metrics,
        "absences": run.outcome.absences,
        "living": fit.rule.living,
        "graph_changed": fit.attendance.needs_restart,
    }
    if "optimizer_states" in saved:
        logged = run.trainer.callback_metrics
        monitors = [config.monitor for config in run.trainer.lr_scheduler_configs]
        section["monitored"] = on_cpu({key: logged[key] for key in monitors if key in logged})
        saved["optimizer_states"] = on_cpu(saved["optimizer_states"])
    return {**saved, SECTION: section}


def extent_of(saved: dict[str, Any]) -> Extent:
    return "all" if "optimizer_states" in saved else "weights"
