"""A partition as a file."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from litflock.common.errors import UsageError
from litflock.common.formats import read_json, write_json
from litflock.datamodules.partitioners.inputs import Indices
from litflock.datamodules.partitioners.targets import label_ranks

FORMAT_VERSION = 1


def save_partition(
    path: str | os.PathLike[str], shards: Sequence[Any], labels: Any, settings: Mapping[str, Any] | None = None
) -> None:
    """Write each node's indices, with a digest of the labels that ties them to this data."""
    content = {
        "settings": dict(settings or {}),
        "samples": len(labels),
        "labels_sha256": _digest(labels),
        "indices": [np.asarray(shard).tolist() for shard in shards],
    }
    write_json(path, content, version=FORMAT_VERSION)


def load_partition(path: str | os.PathLike[str], labels: Any = None) -> list[Indices]:
    """Read each node's indices. With `labels`, refuse a file that was made for other data."""
    content = read_json(path, "partition", version=FORMAT_VERSION)
    rows = content.get("indices")
    if not isinstance(rows, list) or not rows or not all(_is_shard(row) for row in rows):
        raise UsageError(f"The partition {path} needs `indices`: a list of sample numbers per node, none empty.")
    shards = [np.array(row, dtype=np.int64) for row in rows]
    if labels is None:
        return shards
    in_range = max(shard.max() for shard in shards) < len(labels)
    if not in_range or content.get("labels_sha256") not in (None, _digest(labels)):
        raise UsageError(
            f"The partition {path} was made for other data than these {len(labels):,} samples. "
            "Use the data set, validation split and seed that it was made with, or make it again."
        )
    return shards


def _is_shard(row: Any) -> bool:
    return isinstance(row, list) and bool(row) and all(map(_is_index, row))


def _is_index(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**53 and value % 1 == 0


def _digest(labels: Any) -> str:
    return hashlib.sha256(label_ranks(labels).astype("<i8").tobytes()).hexdigest()
