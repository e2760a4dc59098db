"""The switch that forbids downloads."""

import os


def is_offline() -> bool:
    """Whether `LITFLOCK_OFFLINE` is set, as on a cluster whose hosts would wait in vain for the internet."""
    return os.environ.get("LITFLOCK_OFFLINE", "").strip().lower() not in ("", "0", "false", "no")
