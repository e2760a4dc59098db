"""Where litflock keeps what it can make again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    # `Path.home()` raises for a user with no home.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "litflock", name)  # noqa: PTH111
