"""A `litflock train` configuration as a job: what is stored of it, and how many workers it gets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from litflock.common.errors import UsageError
from litflock.launching.world import World
from litflock.outputs.folder import check_free
from litflock.outputs.terminal import warn
from litflock.runs.flags import run_config
from litflock.runs.folder import files_to_keep
from litflock.runs.parts import DEFAULT_RULE, UNRECORDED_DEFAULT_RULE, gossip_defaults


def new_job(given: Mapping[str, Any]) -> dict[str, Any]:
    """What the queue stores of these settings. Where they name no folder or devices, the pool chooses."""
    config = run_config(given)
    for message in config.replace(measure_idle=True).unused():
        warn(message)
    settings = config.settings() | {"devices": given.get("devices")}
    if given.get("out") or config.job.resume:
        check_free(config.job.folder, files_to_keep(config.job))
    else:
        settings["out"] = None
    settings = {name: value for name, value in settings.items() if value is not None}
    # A resume takes its checkpoint's rule.
    rule = None if config.job.resume else DEFAULT_RULE
    return {"directory": str(Path.cwd()), "settings": settings, "default_algorithm": rule}


def job_settings(content: Mapping[str, Any]) -> dict[str, Any]:
    """A stored job's settings, with the rule that was the default when it was submitted."""
    rule, settings = content.get("default_algorithm", UNRECORDED_DEFAULT_RULE), content["settings"]
    return {**gossip_defaults(rule), **settings} if rule and settings.get("strategy") == "gossip" else dict(settings)


def job_size(settings: dict[str, Any], pool: World) -> int:
    """How many of the pool's workers run the job: the first so many."""
    devices = settings.get("devices")
    if settings.get("strategy") == "single":
        return 1
    if devices is None or devices == pool.local_size:
        nodes = settings.get("nodes") if settings.get("strategy") == "gossip" else None
        return nodes if devices is None and isinstance(nodes, int) and 0 < nodes < pool.size else pool.size
    if not isinstance(devices, int) or not 1 <= devices <= pool.local_size:
        raise UsageError(
            f"The job asks for {devices} devices, but the pool has {pool.local_size} on a host. "
            "Leave out --devices to use the whole pool."
        )
    return devices
