"""The `gossip` section of a checkpoint: one record for each node, and what they have in common."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from litflock.common.errors import UsageError
from litflock.common.formats import check_version
from litflock.strategies.gossip.errors import CheckpointMismatchError, DivergedError
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.site.averaging import agree_on_shared
from litflock.strategies.gossip.site.nodes import Nodes
from litflock.strategies.gossip.site.records.collecting import collect_records
from litflock.strategies.gossip.site.records.old_layouts import with_records
from litflock.strategies.gossip.site.records.repeats import with_repeats, without_repeats
from litflock.strategies.gossip.site.store import NOT_LENT, Extent, NodeState, NodeStore
from litflock.strategies.gossip.site.switches import set_switches, switches_of

SECTION = "gossip"
FORMAT_VERSION = 3
_OWN_PARTS = frozenset({"bytes_sent", "logged", "personal", "privacy"})
_PARTS = ("identity", "position", "node_metrics")


def section_of(checkpoint: Any) -> dict[str, Any] | None:
    """As it is stored. None for a checkpoint of another strategy."""
    section = checkpoint.get(SECTION)
    if section is not None:
        check_version(section, "checkpoint's gossip section", version=FORMAT_VERSION)
        nodes = ("nodes", "common") if section["format_version"] == FORMAT_VERSION else ("tensors", "bytes_sent")
        if missing := [part for part in (*_PARTS, *nodes) if part not in section]:
            raise UsageError(f"The checkpoint's gossip section lacks {missing[0]!r}. Use an earlier checkpoint.")
    return section


def in_latest_format(section: dict[str, Any], file: Path) -> dict[str, Any]:
    if section["format_version"] == FORMAT_VERSION:
        return section
    return {**with_records(section, file), "format_version": FORMAT_VERSION}


def check_identity(section: dict[str, Any], identity: dict[str, Any]) -> None:
    """Refuse to resume another kind of run. `identity` may hold only some of the keys."""
    saved = section["identity"]
    for key, value in identity.items():
        if key != "graph" and saved.get(key) != value:
            label = "graph" if key == "graph_fingerprint" else key
            old, new = saved.get(label), identity[label]
            difference = "with other links or weights" if old == new else f"but this run has {new!r}"
            raise CheckpointMismatchError(
                f"The checkpoint was written for {label.replace('_', ' ')} {old!r}, {difference}. "
                "Resume with the same settings, or start from its average with load_from_checkpoint."
            )


def copy_of_average(state_dict: dict[str, Any], store: NodeStore) -> dict[str, Any]:
    """The module's memory will soon hold another node. What all nodes share may not fit on a GPU twice."""
    tensors, copies = store.tensors, {}
    for name, value in state_dict.items():
        if isinstance(value, Tensor):
            # Tied weights stay tied.
            if (first := tensors.layout.aliases.get(name, name)) not in copies:
                copies[first] = value.to("cpu" if first in tensors.shared else value.device, copy=True)
            state_dict[name] = copies[first]
    return state_dict


def gather_records(
    store: NodeStore, extent: Extent, folder: Path | None, through_file: bool | None
) -> dict[int, NodeState]:
    """See `collect_records`. Every process must call it."""
    channel = store.channel
    agree_on_shared(store.tensors, channel)
    own = store.export_held(extent)
    if channel.size > 1:
        personal = {node: record["personal"] for node, record in own.items() if "personal" in record}
        own = {node: for_others(record, store.tensors.layout.personal) for node, record in own.items()}
        for node in personal if store.personal.is_one_machine else ():
            own[node]["personal"] = personal[node]
    _refuse_divergence(store, channel)
    if store.tensors.is_one_model:
        own = without_repeats(own, store.tensors.layout.exchanged)
    return with_repeats(collect_records(own, channel, folder, through_file))


def for_others(record: NodeState, personal: Collection[str]) -> NodeState:
    """Without what may hold a value from a batch: personal tensors, and the text of an error."""
    record = {part: each for part, each in record.items() if part != "personal"}
    if "tensors" in record:
        record["tensors"] = {name: tensor for name, tensor in record["tensors"].items() if name not in personal}
    if "not_fused" in record:
        record["not_fused"] = dict.fromkeys(record["not_fused"], "it was not fused before the checkpoint")
    return record


def common_part(store: NodeStore, average: Mapping[str, Any], extent: Extent) -> dict[str, Any]:
    """What belongs to no one node. `average` is the checkpoint's `state_dict`."""
    exchanged = list(store.tensors.layout.exchanged)
    part = {"format_version": FORMAT_VERSION, "exchanged": exchanged, "common": _missing_from(average, store)}
    part["first_exchanged"] = store.at_start["exchanged"]
    names = {entry.tensor: name for name, entry in store.tensors.layout.entries.items()}
    part["groups"] = [
        [[names.get(each, "") for each in group["params"]] for group in optimizer.param_groups]
        for optimizer in store.optimizers.optimizers
    ]
    part["keeps_exchanging"] = store.keeps_exchanging
    part["switches"] = dict(sorted(switches_of(store.module).items() - store.at_start["switches"].items()))
    part["personal"] = sorted(store.tensors.layout.personal_aliases)
    return part | ({"rule": store.rule.common_part(), "traffic": asdict(store.traffic)} if extent == "all" else {})


def seated_nodes(section: Mapping[str, Any]) -> list[int]:
    """Those that had a model of their own. The others were away."""
    return [node for node, record in enumerate(section["nodes"]) if "tensors" in record]


def with_stand_ins(section: dict[str, Any]) -> dict[str, Any]:
    """For a run that has all nodes: each that was away gets the state of the neighbour that its record names."""
    records = section["nodes"]
    if not any("stand_in" in record for record in records):
        return section

    def filled(record: NodeState) -> NodeState:
        if "stand_in" not in record:
            return record
        borrowed = {k: v for k, v in records[record["stand_in"]].items() if k not in NOT_LENT}
        return {**borrowed, "logged": [], **{k: record[k] for k in record.keys() & _OWN_PARTS}}

    # The links' state belongs to a graph without those nodes.
    return {**section, "nodes": [{**filled(record), "link_state": {}} for record in records], "graph_changed": True}


def adopt_layout(nodes: Nodes, section: Mapping[str, Any]) -> None:
    """Freeze and unfreeze as the stored run did, if it began as this one. Any other difference is refused later."""
    layout, names = nodes.tensors.layout, section.get("exchanged", [])
    if not (began_alike(nodes, section) and layout.entries.keys() >= set(names)):
        return
    set_switches(nodes.module, section["switches"])
    nodes.keeps_exchanging = section["keeps_exchanging"]
    personal = (set(section["personal"]) & layout.aliases.keys()) - layout.personal_aliases
    if personal or names != list(layout.exchanged):
        nodes.change_layout((layout.entries[name].tensor for name in names), personal)


def began_alike(nodes: Nodes, section: Mapping[str, Any]) -> bool:
    return section.get("first_exchanged") == nodes.at_start["exchanged"]


def add_stored_groups(nodes: Nodes, section: Mapping[str, Any]) -> None:
    """Give the optimizers the parameter groups that were added during the stored run, where no hook has done so."""
    entries = nodes.tensors.layout.entries
    for optimizer, groups in zip(nodes.optimizers.optimizers, section.get("groups", ()), strict=False):
        for names in groups[len(optimizer.param_groups) :]:
            if entries.keys() >= set(names):
                optimizer.add_param_group({"params": [entries[name].tensor for name in names]})


def adopt_nodes(store: NodeStore, section: Mapping[str, Any], extent: Extent) -> None:
    store.tensors.load_for_all(section["common"])
    records = {node: section["nodes"][node] for node in store.channel.held}
    if extent == "weights":
        parts = {"tensors", "personal"}
        records = {node: {part: each[part] for part in each.keys() & parts} for node, each in records.items()}
    store.adopt_held(records)
    if extent != "weights":
        vars(store.traffic).update(section.get("traffic", {}))
        store.rule.adopt_common_part(section["rule"], store.count, store.tensors.x.device)


def _refuse_divergence(store: NodeStore, channel: Channel) -> None:
    # The largest magnitude needs no scratch memory, and is NaN or infinite if any weight is.
    largest = torch.linalg.vector_norm(store.tensors.x, math.inf, dim=1).tolist()
    diverged = [node for node, value in zip(store.numbers, largest, strict=False) if not math.isfinite(value)]
    if diverged := sorted(node for part in channel.all_gather("checkpoint", diverged) for node in part):
        raise DivergedError(f"Node {diverged[0]} has NaN or infinite weights, so no checkpoint is written.")


def _missing_from(average: Mapping[str, Any], store: NodeStore) -> dict[str, Tensor]:
    """The tensors that are held once and that the `state_dict` does not bring back."""
    missing = {}
    for name, tensor in store.tensors.shared.items():
        stored, value = average.get(name), tensor.detach().cpu()
        # A module may leave its frozen weights out of its checkpoints.
        is_left_out = stored is None and name in store.tensors.layout.frozen
        if not (is_left_out or (isinstance(stored, Tensor) and stored.is_cpu and torch.equal(stored, value))):
            missing[name] = value.clone()
    return missing
