"""Text files as people really save them."""

import codecs
import os
from pathlib import Path

from litflock.common.errors import UsageError

MAX_TEXT_BYTES = 256 * 2**20


def read_text(path: str | os.PathLike[str], what: str, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read UTF-8, UTF-16 or Windows-1252, with any line ends. `what` names the file in errors: "edge list"."""
    file = Path(path).expanduser()
    try:
        with file.open("rb") as stream:
            data = stream.read(min(max_bytes, file.stat().st_size or max_bytes) + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {file}: {error.strerror}. Check the path.") from None
    if len(data) > max_bytes:
        raise UsageError(f"The {what} {file} is over the limit of {max_bytes:,} bytes. Is it the right file?")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise UsageError(f"The {what} {file} is not a text file. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
