"""The measurements behind `litflock plan`."""

import dataclasses
import sys
from typing import Any

import torch
import torch.distributed as dist

from litflock.catalog import DataShape, build_module, named_network, usual_shape
from litflock.common.errors import UsageError
from litflock.config.secrets import without_secrets
from litflock.launching.group import device_of_rank, join_job
from litflock.launching.lightning import choose_accelerator
from litflock.launching.processes import run_on_ranks
from litflock.launching.world import count_cores, current_world
from litflock.lit_models.networks.registry import SMALL_IMAGE
from litflock.planning.config import PlanConfig, SubjectConfig
from litflock.strategies.burst.measure import measure_link, profile_network
from litflock.strategies.burst.profile import Link, Profile
from litflock.strategies.burst.requirements import check_module
from litflock.strategies.burst.stages import TracedNetwork


def measure(config: PlanConfig, *, with_link: bool) -> Profile:
    """Under torchrun or srun the link is the one among all ranks. Otherwise it is the one between two local devices."""
    subject = config.subject
    device, shape = device_of_rank(choose_accelerator(config.accelerator)), _shape(subject)
    shape.check_batch(min(config.global_batch, config.max_batch))
    module = build_module(subject.arch or "", shape, norm=subject.norm)
    check_module(module)
    if shape.channels is None or shape.image_size is None:
        raise UsageError(f"{subject.dataset} holds no images. Use `litflock train --strategy burst` without --plan.")
    network = module.get_submodule("network").to(device)
    TracedNetwork(network)
    link = _link(device.type) if with_link else None

    example = torch.zeros(1, shape.channels, shape.image_size, shape.image_size, device=device)
    arch = without_secrets(subject.arch)
    name = f"{arch} ({shape.channels}x{shape.image_size}x{shape.image_size}, {shape.classes} classes)"
    if current_world().rank == 0:
        print(f"Profiling {name}...", file=sys.stderr)
    threads = torch.get_num_threads()
    torch.set_num_threads(config.threads or max(1, min(threads, count_cores() // config.devices)))
    try:
        sizes: dict[str, Any] = {"global_batch": config.global_batch, "max_batch": config.max_batch}
        return dataclasses.replace(profile_network(network, example, name=name, **sizes), link=link)
    except torch.OutOfMemoryError:
        raise UsageError(f"A batch of up to {config.max_batch} does not fit the device. Lower --max_batch.") from None
    finally:
        torch.set_num_threads(threads)


def _shape(subject: SubjectConfig) -> DataShape:
    given = {key: value for key in ("channels", "image_size", "classes") if (value := getattr(subject, key))}
    if not subject.dataset and (entry := named_network(subject.arch)):
        classes = 10 if (subject.image_size or entry.image_size) <= SMALL_IMAGE else 1000
        usual = DataShape(channels=entry.in_channels, image_size=entry.image_size, classes=classes)
    else:
        usual = usual_shape(subject.dataset or "fmnist")
    return dataclasses.replace(usual, **given)


def _link(accelerator: str) -> Link:
    if current_world().size > 1:
        return _link_on_this_rank(accelerator)
    if accelerator == "cuda" and torch.cuda.device_count() < 2:
        raise UsageError("One GPU has no link to measure. Give --bandwidth_gbps and --latency_us.")
    return run_on_ranks(_link_on_this_rank, 2, accelerator)


def _link_on_this_rank(accelerator: str) -> Link:
    device = device_of_rank(accelerator)
    join_job(device, dist.default_pg_timeout)
    return measure_link(device)
