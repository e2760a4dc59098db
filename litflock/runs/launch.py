"""Start a training run in as many processes as it asks for."""

from typing import Any

from litflock.launching.processes import RankError, run_on_ranks
from litflock.launching.world import current_world
from litflock.outputs.folder import check_free
from litflock.runs.config import RunConfig
from litflock.runs.folder import files_to_keep


def train(config: RunConfig) -> dict[str, Any]:
    """Train as `litflock train` does, and return what results.json holds.

    It starts `devices` processes. Under torchrun or srun it starts none, and this process is one rank.
    """
    config, world = config.checked(), current_world()
    if world.is_restart:
        config = config.replace(resume=True, overwrite=False)
    check_free(config.job.folder, files_to_keep(config.job, may_continue=config.may_continue))
    if config.job.devices == 1 or world.launcher:
        return _run(config)
    return run_on_ranks(_run, config.job.devices, config)


def _run(config: RunConfig) -> dict[str, Any]:
    from litflock.runs.training import run
    from litflock.strategies.gossip.errors import PeerError

    try:
        return run(config)
    except PeerError as error:
        raise RankError(str(error)) from error
