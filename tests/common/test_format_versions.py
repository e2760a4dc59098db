from pathlib import Path

import pytest

from litflock.common.errors import UsageError
from litflock.common.formats import read_json
from litflock.config.parser import CommandParser
from litflock.datamodules.partitioners import load_partition
from litflock.serving.clients import read_clients

READERS = {
    "json": ('{"format_version": VERSION}', lambda path: read_json(path, "file", version=1)["format_version"] == 1),
    "partition": (
        '{"format_version": VERSION, "indices": [[2.0]]}',
        lambda path: load_partition(path)[0].tolist() == [2],
    ),
    "settings": ("format_version: VERSION", lambda path: CommandParser().settings_in(path, "file") == {}),
    "clients": ("format_version: VERSION\nclients:\n- arch: lenet5", lambda path: len(read_clients(path)) == 1),
}


def read(kind, version):
    text, reader = READERS[kind]
    Path("file").write_text(text.replace("VERSION", version))
    return reader("file")


@pytest.mark.parametrize("kind", READERS)
def test_a_version_is_a_whole_number_however_it_is_written(kind):
    assert all(read(kind, version) for version in ("1", "1.0", '"1"', '"1.0"'))
    for version, message in ("2.0", "has format 2"), ("1.5", "Write a whole number"), ("true", "Write a whole number"):
        with pytest.raises(UsageError, match=message):
            read(kind, version)
