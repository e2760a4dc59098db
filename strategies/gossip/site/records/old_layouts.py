"""Reads the gossip sections of format versions 1 and 2, which held the nodes in rows, in a list or in other files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from litflock.common.checkpoints import load_checkpoint
from litflock.common.errors import UsageError
from litflock.strategies.gossip.site.store import NodeState

_REPLACED = ("tensors", "per_node", "shards", "bytes_sent")


def with_records(section: Mapping[str, Any], file: Path) -> dict[str, Any]:
    """The section with one record for each node. `file` is the checkpoint's."""
    # A tensor that all nodes had in common was one row that repeats.
    common = {name: rows[0] for name, rows in section["tensors"].items() if not rows.stride(0)}
    if "shards" in section:
        records = _from_files(section["shards"], file)
    elif "nodes" in section:
        records = section["nodes"]
    else:
        records = [_from_rows(section, node, common) for node in range(len(section["bytes_sent"]))]
    return {**{key: part for key, part in section.items() if key not in _REPLACED}, "nodes": records, "common": common}


def _from_rows(section: Mapping[str, Any], node: int, common: Mapping[str, Tensor]) -> NodeState:
    tensors = {name: rows[node] for name, rows in section["tensors"].items() if name not in common}
    record = {"tensors": tensors, "bytes_sent": section["bytes_sent"][node]}
    if (rule := section.get("rule")) is None:
        return record
    return {
        **record,
        **section["per_node"][node],
        "rule_state": {name: rows[node] for name, rows in rule["state"].items()},
        "link_state": {name: rows[rule["link_owners"] == node] for name, rows in rule["link_state"].items()},
    }


def _from_files(index: Mapping[str, Any], checkpoint: Path) -> list[NodeState]:
    """The checkpoint may have been renamed, with its folder or without."""
    checkpoint = checkpoint.expanduser().resolve()
    places = [checkpoint.parent / home / index["folder"] for home in (f"{checkpoint.name}.nodes", index["home"])]
    folder = next((place for place in places if place.is_dir()), places[0])
    files = {rank: folder / f"rank{rank}.pt" for rank in sorted(set(index["ranks"]))}
    if missing := [file for file in files.values() if not file.is_file()]:
        raise UsageError(
            f"The checkpoint keeps its nodes in {folder}, where {missing[0].name} is missing. "
            "Copy that folder along with the checkpoint, or start from its average with load_from_checkpoint."
        )
    by_rank = {rank: load_checkpoint(file, mmap=True)["nodes"] for rank, file in files.items()}
    return [by_rank[rank][node] for node, rank in enumerate(index["ranks"])]
