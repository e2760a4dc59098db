"""The first host writes a job's checkpoint, so each host keeps its nodes' personal layers in files beside it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from litflock.common.checkpoints import is_remote, on_cpu
from litflock.common.errors import UsageError
from litflock.strategies.gossip.site.layout import Layout
from litflock.strategies.gossip.site.records.section import SECTION
from litflock.strategies.gossip.site.store import Extent, NodeStore


def write(nodes: NodeStore, extent: Extent, checkpoint_path: Any, io: Any) -> None:
    if _needs_files(nodes):
        for node, record in nodes.export_held(extent).items():
            io.save_checkpoint(on_cpu(record["personal"]), _path_for(node, checkpoint_path))


def remove(nodes: NodeStore, checkpoint_path: Any, io: Any) -> None:
    for node in nodes.channel.held if _needs_files(nodes) else ():
        io.remove_checkpoint(_path_for(node, checkpoint_path))


def with_own_layers(
    checkpoint: Mapping[str, Any], module: nn.Module, held: Sequence[int], checkpoint_path: Any, io: Any
) -> Mapping[str, Any]:
    """The checkpoint with these nodes' personal layers in place of the writer's. With no path, the module's stay."""
    section = checkpoint[SECTION]
    if not section.get("personal") or any("personal" in record for record in section["nodes"]):
        return checkpoint
    records, own = list(section["nodes"]), module.state_dict()
    has_parameters = not dict(module.named_parameters()).keys().isdisjoint(section["personal"])
    for node in held if checkpoint_path and held[-1] < len(records) else ():
        path = _path_for(node, checkpoint_path)
        if is_remote(path) or Path(path).exists():
            records[node] = {**records[node], "personal": io.load_checkpoint(path, weights_only=True)}
        elif has_parameters:
            raise UsageError(
                f"Node {node}'s personal layers are in {path}, which this host does not have. Bring that file here, or "
                "start from the shared layers with load_from_checkpoint."
            )
    first = records[held[0]].get("personal", {}).get("tensors", {}) if held[0] < len(records) else {}
    aliases = Layout({"": module}).aliases
    layers = {name: first.get(aliases.get(name), own[name]) for name in own.keys() & section["personal"]}
    return {**checkpoint, "state_dict": {**checkpoint["state_dict"], **layers}, SECTION: {**section, "nodes": records}}


def _needs_files(nodes: NodeStore) -> bool:
    return bool(nodes.tensors.layout.personal_model) and not nodes.personal.is_one_machine


def _path_for(node: int, checkpoint_path: Any) -> str:
    """`last.ckpt` may be a link."""
    path = checkpoint_path if is_remote(checkpoint_path) else Path(checkpoint_path).expanduser().resolve()
    return f"{path}.node{node}"
