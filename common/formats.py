"""Stored JSON and CSV: versioned, atomic, and safe to open in a spreadsheet."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from litflock.common.atomic import write_text
from litflock.common.errors import UsageError
from litflock.common.text import read_text


def write_json(path: str | os.PathLike[str], content: Mapping[str, Any], *, version: int) -> None:
    """Write `content` with its `format_version`. NaN and infinity, which JSON lacks, become null."""
    document = _finite({"format_version": version, **content})
    write_text(path, json.dumps(document, indent=1, ensure_ascii=False, default=os.fspath) + "\n")


def parse_json(path: str | os.PathLike[str], what: str) -> Any:
    """Read any JSON file. `what` names it in errors."""
    try:
        return json.loads(read_text(path, what))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"The {what} {path} is not valid JSON ({error}). Repair it or make it again.") from None


def read_json(path: str | os.PathLike[str], what: str, *, version: int) -> dict[str, Any]:
    """Read a file of `write_json` whose format is `version` or older."""
    content = parse_json(path, what)
    content["format_version"] = check_version(content, f"{what} {path}", version=version)
    return content


def check_version(content: Any, what: str, *, version: int) -> int:
    """The `format_version` of stored content. Refuses content that has none, or one newer than `version`."""
    found = content.get("format_version") if isinstance(content, Mapping) else None
    if found is None:
        raise UsageError(f"The {what} has no format_version, so litflock did not write it. Check the path.")
    # People and other tools write 1 as 1.0 or "1".
    if not (whole := re.fullmatch(r"(\d{1,9})(\.0*)?", str(found).strip())):
        raise UsageError(f"The {what} has the format_version {found!r:.40}. Write a whole number, such as {version}.")
    if (found := int(whole[1])) > version:
        raise UsageError(f"The {what} has format {found}, but this litflock reads up to {version}. Upgrade litflock.")
    return found


def write_csv(path: str | os.PathLike[str], rows: Sequence[Mapping[str, Any]]) -> None:
    """Write one line per row, under every key that any row has."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    buffer = io.StringIO()
    lines: list[list[Any]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    csv.writer(buffer).writerows([_inert(cell) for cell in line] for line in lines)
    write_text(path, buffer.getvalue())


def _inert(cell: Any) -> Any:
    # A spreadsheet would run such text as a formula.
    if isinstance(cell, str) and (cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))):
        return "'" + cell
    return cell


def _finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value
