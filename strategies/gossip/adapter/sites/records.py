"""A site's checkpoint. It holds that site's node alone, and is written with no word to the others."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from litflock.common.checkpoints import on_cpu
from litflock.common.lightning import is_instance
from litflock.strategies.gossip.adapter import handover
from litflock.strategies.gossip.adapter.run import Run
from litflock.strategies.gossip.adapter.sections import extent_of, with_records
from litflock.strategies.gossip.adapter.training import Fit
from litflock.strategies.gossip.errors import CheckpointMismatchError, DivergedError
from litflock.strategies.gossip.net.living.checks import is_finite
from litflock.strategies.gossip.net.living.end import LivingEnd
from litflock.strategies.gossip.net.living.sites import SiteEnd
from litflock.strategies.gossip.site.records.section import SECTION, seated_nodes
from litflock.strategies.gossip.site.rule import Rule

#: The checkpoint's key for the sites' names, and for what tells whether two sites have saved at the same point.
SITE = "gossip_site"
_OF_THE_ROSTER = ("nodes", "graph", "graph_fingerprint", "has_faults")


@contextmanager
def on_its_own(run: Run) -> Iterator[None]:
    """Within the block, the average model is the latest that all have made or, if that is outdated, this process's."""
    assert isinstance(run.channel, LivingEnd)
    was_fresh = run.nodes.has_fresh_average
    try:
        with run.channel.on_its_own():
            yield
    finally:
        if not was_fresh:
            run.nodes.invalidate_average()


def with_own_node(saved: dict[str, Any], fit: Fit, channel: SiteEnd) -> dict[str, Any]:
    """It is stored as a run in which the other nodes were away."""
    nodes = fit.run.nodes
    nodes.refuse_edits()
    nodes.checks.read()
    nodes.tensors.synchronize()
    if not is_finite(nodes.tensors.x):
        raise DivergedError(f"{channel.title} has NaN or infinite weights, so no checkpoint is written.")
    records = [{"bytes_sent": sent, "stand_in": channel.rank} for sent in fit.run.outcome.bytes_sent]
    records[channel.rank] = on_cpu(nodes.export_held(extent_of(saved))[channel.rank])
    saved = with_records(saved, fit, records)
    return {**saved, SITE: {"name": channel.name, "sites": list(channel.names), "stamp": channel.stamp()}}


def progress_of(checkpoint: Mapping[str, Any]) -> list[int]:
    """It is greater for a later checkpoint of a run."""
    position = checkpoint.get(SECTION, {}).get("position", {})
    return [checkpoint.get("global_step", 0), position.get("batches", 0), int(position.get("epoch_is_over", 0))]


def parcel_from(trainer: Trainer, checkpoint: Mapping[str, Any], node: int) -> dict[str, Any]:
    """What another site needs to go on from here, with no tensor twice."""
    if section := checkpoint.get(SECTION):
        record = {**_own_record(section, node), "link_state": {}, "logged": [], "bytes_sent": 0}
        checkpoint = {**checkpoint, SECTION: {**section, "nodes": [record]}}
    parcel = handover.parcel_for([0], trainer, checkpoint)
    # The others hold a site's own files, scores and times.
    alike = [each.state_key for each in trainer.callbacks if _decides_for_all(each)]  # type: ignore[attr-defined]
    parcel["callbacks"] = {key: state for key, state in parcel["callbacks"].items() if key in alike}
    if section and "optimizers" in (record := parcel[SECTION]["nodes"][0]):
        parcel["optimizer_states"] = []
        parcel["state_dict"] = {
            name: each for name, each in parcel["state_dict"].items() if name not in record["tensors"]
        }
    return parcel


def for_these_sites(section: dict[str, Any], channel: SiteEnd, rule: Rule, is_exact: bool) -> dict[str, Any]:
    """The section as one of the present roster, whatever the sites were when it was written.

    Args:
        is_exact: Whether every site goes on from its own checkpoint of the same moment.
    """
    record, identity = _own_record(section, channel.rank), {key: rule.identity[key] for key in _OF_THE_ROSTER}
    has_same_graph = section["identity"]["graph_fingerprint"] == rule.graph.fingerprint
    is_exact = is_exact and has_same_graph and section.get("living") == rule.living
    if not (is_exact or rule.setup.graph_may_change):
        raise CheckpointMismatchError(
            f"The rule {rule.algorithm.name!r} resumes only if all the same sites have their checkpoints of one step."
        )
    own = record if is_exact else {**record, "link_state": {}}
    records = [own if node == channel.rank else {"bytes_sent": 0} for node in range(channel.size)]
    changes = {"nodes": records, "identity": section["identity"] | identity}
    return section | changes | ({} if is_exact else {"graph_changed": True})


def _decides_for_all(callback: Callback) -> bool:
    is_lightnings = type(callback).state_dict.__module__.startswith(("lightning.", "pytorch_lightning."))
    return is_lightnings and not is_instance(callback, ModelCheckpoint)


def _own_record(section: Mapping[str, Any], node: int) -> dict[str, Any]:
    seated = seated_nodes(section)
    return section["nodes"][node if node in seated else seated[0]]
