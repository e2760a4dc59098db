"""What the ranks of a job settle among themselves before Lightning starts."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import SLURMEnvironment

from litflock.common.errors import UsageError
from litflock.common.messages import all_gather_values
from litflock.common.rendezvous import join_group
from litflock.launching.world import World, current_world


def device_of_rank(accelerator: str) -> torch.device:
    """This process's device. A host with fewer GPUs than processes is refused."""
    if accelerator != "cuda":
        return torch.device("cpu")
    world = current_world()
    if (count := torch.cuda.device_count()) >= world.local_size:
        return torch.device("cuda", world.local_rank)
    if world.has_own_gpu:
        return torch.device("cuda", 0)
    fix = {"slurm": "Give srun --gpus-per-task=1", "torchrun": "Lower --devices or --nproc-per-node"}
    raise UsageError(
        f"This host has {count} GPUs for {world.local_size} processes. "
        f"{fix.get(world.launcher or '', 'Lower --devices')}, or pass --accelerator cpu."
    )


def join_job(device: torch.device, timeout: timedelta, *, with_group: bool = True) -> None:
    """Make the process group of a job with several ranks. From here on, srun's job looks like one of torchrun."""
    world = current_world()
    if world.launcher == "slurm" or (world.launcher == "hosts" and with_group):
        os.environ.update(_as_torchrun(world))
    if world.size > 1 and with_group:
        join_group(device if device.type == "cuda" else None, timeout)


def _as_torchrun(world: World) -> dict[str, str]:
    env = os.environ
    hosts = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST")
    is_alone = world.local_size == world.size or not hosts
    address = "127.0.0.1" if is_alone else SLURMEnvironment.resolve_root_node_address(hosts or "")
    # Every task must come to the same port without talking, and two steps on one host to different ones.
    port = 15000 + (int(env.get("SLURM_JOB_ID", 0)) * 101 + int(env.get("SLURM_STEP_ID", 0))) % 10000
    numbers = {"RANK": world.rank, "WORLD_SIZE": world.size, "GROUP_RANK": env.get("SLURM_NODEID", world.rank)}
    numbers |= {"LOCAL_RANK": world.local_rank, "LOCAL_WORLD_SIZE": world.local_size}
    meeting = {"MASTER_ADDR": env.get("MASTER_ADDR", address), "MASTER_PORT": env.get("MASTER_PORT", port)}
    return {name: str(value) for name, value in {**numbers, **meeting}.items()}


def from_every_rank(value: Any) -> list[Any]:
    """`value` is made of plain values. Without a process group, a rank hears only itself."""
    return all_gather_values(value) if dist.is_initialized() and current_world().size > 1 else [value]


@contextlib.contextmanager
def entered_by_first_rank(context: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    """The other ranks wait until rank 0 has entered `context`, and get its refusal if it cannot."""
    with contextlib.ExitStack() as stack:
        world, refusal = current_world(), None
        try:
            if world.rank == 0:
                stack.enter_context(context)
        except UsageError as error:
            refusal = error
        # The reason names a path, which other hosts are not told.
        reason = str(refusal) if world.local_size == world.size else "Rank 0 cannot take its folder, and says why."
        if reason := from_every_rank(reason if refusal else "")[0]:
            raise refusal or UsageError(reason)
        yield
