"""Read an offline wandb run back from its files."""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path

BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4


@dataclass
class OfflineRun:
    folder: Path
    info: object = None
    exit_code: int | None = None
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    artifacts: list = field(default_factory=list)

    def values(self, key):
        return [row[key] for row in self.history if key in row]

    def file(self, key):
        """The file of a logged table or image."""
        return self.folder / "files" / self.values(f"{key}.path")[-1]

    def table(self, key):
        content = json.loads(self.file(key).read_text())
        return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]


def offline_runs(out):
    """The runs under a command's --out folder, oldest first."""
    return [_read(file) for file in sorted(Path(out).glob("wandb/offline-run-*/*.wandb"))]


def _read(file):
    from wandb.proto.wandb_internal_pb2 import Record

    run = OfflineRun(file.parent)
    for record in map(Record.FromString, _records(file.read_bytes())):
        kind = record.WhichOneof("record_type")
        if kind == "run":
            run.info = record.run
            run.config |= _items(record.run.config.update)
        elif kind in ("config", "summary"):
            getattr(run, kind).update(_items(getattr(record, kind).update))
        elif kind == "history":
            run.history.append(_items(record.history.item))
        elif kind == "artifact":
            run.artifacts.append(record.artifact)
        elif kind == "exit":
            run.exit_code = record.exit.exit_code
    return run


def _items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(data):
    """wandb uses LevelDB's log format: records are cut into chunks that never cross a block's end."""
    position, pending = HEADER, b""
    while position + HEADER <= len(data):
        if (left := BLOCK - position % BLOCK) < HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (WHOLE, LAST):
            yield pending
            pending = b""
