"""The `gossip` section of a checkpoint: every node's state, in an order that does not depend on the processes."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from litflock.common.errors import UsageError
from litflock.common.formats import check_version
from litflock.strategies.gossip.update import DivergedError

if TYPE_CHECKING:
    from litflock.strategies.gossip.training import TrainingRun

SECTION = "gossip"
FORMAT_VERSION = 1
_PARTS = ("identity", "position", "tensors", "node_metrics", "bytes_sent")


def section_of(checkpoint: Any) -> dict[str, Any] | None:
    """None for a checkpoint of another strategy."""
    section = checkpoint.get(SECTION)
    if section is not None:
        check_version(section, "checkpoint's gossip section", version=FORMAT_VERSION)
        if missing := [part for part in _PARTS if part not in section]:
            raise UsageError(f"The checkpoint's gossip section lacks {missing[0]!r}. Use an earlier checkpoint.")
    return section


def check_identity(section: dict[str, Any], identity: dict[str, Any]) -> None:
    """Refuse to resume another kind of run. `identity` may hold only some of the keys."""
    saved = section["identity"]
    for key, value in identity.items():
        if key != "graph" and saved.get(key) != value:
            label = "graph" if key == "graph_fingerprint" else key
            old, new = saved.get(label), identity[label]
            difference = "with other links or weights" if old == new else f"but this run has {new!r}"
            raise UsageError(
                f"The checkpoint was written for {label.replace('_', ' ')} {old!r}, {difference}. "
                "Resume with the same settings, or start from its average with load_from_checkpoint."
            )


def with_section(checkpoint: dict[str, Any], run: "TrainingRun") -> dict[str, Any]:
    """Every process must call it. Only rank 0's result holds the nodes."""
    run.nodes.tensors.show(0)
    if "optimizer_states" in checkpoint:
        checkpoint["optimizer_states"] = _detached(checkpoint["optimizer_states"])
    return {**checkpoint, SECTION: _gather(run, weights_only="optimizer_states" not in checkpoint)}


def _gather(run: "TrainingRun", weights_only: bool) -> dict[str, Any] | None:
    tensors, updater, peers = run.nodes.tensors, run.updater, run.peers
    finite = peers.by_node(tensors.x.isfinite().all(dim=1).tolist())
    if not all(finite):
        raise DivergedError(f"Node {finite.index(False)} has NaN or infinite weights, so no checkpoint is written.")
    own: dict[str, Any] = {
        "nodes": torch.tensor(peers.held),
        "tensors": {name: stack[:-1] for name, stack in tensors.stacks.items()},
        "bytes_sent": run.own_bytes_sent(),
    }
    if not weights_only:
        own["rule_state"], own["link_state"] = updater.state, updater.link_state
        own["link_owners"] = updater.links.nodes[updater.links.owner] if updater.link_state else torch.zeros(0).long()
        own["per_node"] = run.nodes.each(lambda slot: _detached(_state_of(run, slot)), "checkpoint")
    parts = peers.gather(_detached(own) if peers.size > 1 else own)
    if not parts:
        return None

    order = torch.cat([part["nodes"] for part in parts]).argsort()
    section = {
        "format_version": FORMAT_VERSION,
        "identity": run.identity,
        "position": asdict(run.position),
        "node_metrics": run.outcome.node_metrics,
        "tensors": _merged(parts, "tensors", order),
        "bytes_sent": _listed(parts, "bytes_sent", order),
    }
    if not weights_only:
        owners, link_order = torch.cat([part["link_owners"].cpu() for part in parts]).sort(stable=True)
        section["rule"] = {
            "has_started": updater.has_started,
            "state": _merged(parts, "rule_state", order),
            "link_state": _merged(parts, "link_state", link_order),
            "link_owners": owners,
        }
        logged = run.trainer.callback_metrics
        monitors = [config.monitor for config in run.trainer.lr_scheduler_configs]
        section["monitored"] = _detached({key: logged[key] for key in monitors if key in logged})
        section["per_node"] = _listed(parts, "per_node", order)
    return section


def load_rule(run: "TrainingRun", rule: dict[str, Any]) -> None:
    held, device = torch.tensor(run.peers.held), run.peers.device
    links = torch.isin(rule["link_owners"], held)
    run.updater.state = {name: rows[held].to(device) for name, rows in rule["state"].items()}
    run.updater.link_state = {name: rows[links].to(device) for name, rows in rule["link_state"].items()}
    run.updater.has_started = rule["has_started"]


def load_node(run: "TrainingRun", slot: int, state: dict[str, Any]) -> None:
    """The rest of a node's state, in its turn. Its optimizer state was loaded when Lightning asked."""
    trainer, tensors = run.trainer, run.nodes.tensors
    trainer.precision_plugin.load_state_dict(state["precision"])
    run.logs.training.load_state_of(slot, state["logged"])
    run.steps.reasons.update(state["not_fused"])
    if "schedulers" in state:
        for config, saved in zip(trainer.lr_scheduler_configs, state["schedulers"], strict=True):
            config.scheduler.load_state_dict(saved)
        for optimizer, saved in zip(trainer.optimizers, state["optimizers"], strict=True):
            for group, settings in zip(optimizer.param_groups, saved["param_groups"], strict=True):
                group.update({key: value for key, value in settings.items() if key != "params"})
    if "grad" in state:
        tensors.grad[slot], tensors.has_grad[slot] = state["grad"], state["has_grad"]


def _state_of(run: "TrainingRun", slot: int) -> dict[str, Any]:
    trainer, tensors = run.trainer, run.nodes.tensors
    state: dict[str, Any] = {
        "optimizers": [optimizer.state_dict() for optimizer in run.nodes.optimizers.optimizers],
        "precision": trainer.precision_plugin.state_dict(),
        "logged": run.logs.training.state_of(slot),
        # The two paths round differently, so a resumed run must take the one that this run took.
        "not_fused": run.steps.reasons,
    }
    if not trainer.lightning_module.automatic_optimization:
        state["schedulers"] = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
    if any(tensors.has_grad[slot]):
        state["grad"], state["has_grad"] = tensors.grad[slot], tensors.has_grad[slot]
    return state


def _detached(content: Any) -> Any:
    """Copies on the CPU. A view would take its whole buffer along."""
    return apply_to_collection(content, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))


def _merged(parts: list[dict[str, Any]], key: str, order: Tensor) -> dict[str, Tensor]:
    return {name: torch.cat([part[key][name].cpu() for part in parts])[order] for name in parts[0][key]}


def _listed(parts: list[dict[str, Any]], key: str, order: Tensor) -> list[Any]:
    values = [value for part in parts for value in part[key]]
    return [values[index] for index in order.tolist()]
