"""Steps per second with one LeNet-5 per process: gossip beside Lightning's DDP and the decent-dp package."""

import importlib.util
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from litflock.config.parser import command_parser
from litflock.lit_models import LitLeNet
from litflock.scripts.benchmarks.hosts import run_module
from litflock.scripts.benchmarks.timing import StepClock, bare_trainer, silence_process
from litflock.strategies import GossipStrategy

WARMUP = 10
# Every host needs the same set, which gossip deals out.
BATCH = torch.randn(32, 1, 28, 28, generator=torch.Generator().manual_seed(0)), torch.arange(32) % 10


def seconds_in_lightning(strategy: Callable[[], Any], steps: int) -> float:
    clock, processes = StepClock(), dist.get_world_size()
    trainer = bare_trainer(accelerator="cpu", num_nodes=processes, strategy=strategy(), callbacks=[clock])
    trainer.fit(LitLeNet(lr=0.01), DataLoader([BATCH] * (WARMUP + steps) * processes, batch_size=None))  # type: ignore[arg-type]
    return sum(clock.seconds(WARMUP))


def seconds_in_decent_dp(steps: int) -> float:
    """Its own bare loop, with no Trainer and no logging. Its ring averages with one neighbour per step."""
    from decent_dp.ddp import DecentralizedDataParallel
    from loguru import logger

    logger.remove()
    model = DecentralizedDataParallel(
        LitLeNet().network, lambda named: torch.optim.SGD([p for _, p in named], 0.01, 0.9), topology="ring"
    )
    for step in range(WARMUP + steps):
        if step == WARMUP:
            start = time.perf_counter()
        torch.nn.functional.cross_entropy(model(BATCH[0]), BATCH[1]).backward()
    seconds = time.perf_counter() - start
    model.global_avg()
    return seconds


def measure(steps: int, repeats: int) -> None:
    """On every rank. The contenders take turns, and each one's median counts."""
    silence_process()
    dist.init_process_group("gloo")
    contenders: dict[str, Callable[[int], float]] = {
        "Lightning DDP": partial(seconds_in_lightning, lambda: "ddp"),
        "gossip, dsgd": partial(seconds_in_lightning, lambda: GossipStrategy(algorithm="dsgd")),
        "gossip, dsgd with overlap": partial(
            seconds_in_lightning, lambda: GossipStrategy(algorithm="dsgd:overlap=true")
        ),
        # The same traffic as decent-dp's ring.
        "gossip, one neighbour a step": partial(
            seconds_in_lightning, lambda: GossipStrategy(graph="base-k", algorithm="dsgd:overlap=true")
        ),
        "gossip, auto": partial(seconds_in_lightning, lambda: GossipStrategy(graph="ring")),
    }
    if importlib.util.find_spec("decent_dp"):
        contenders["decent-dp, bare loop"] = seconds_in_decent_dp
    runs = [{name: run(steps) for name, run in contenders.items()} for _ in range(repeats)]
    if dist.get_rank() == 0:
        rates = {name: steps / statistics.median(run[name] for run in runs) for name in contenders}
        for name, rate in rates.items():
            print(f"{name:<30}{rate:7.1f} steps/s {rate / rates['Lightning DDP']:6.2f}x DDP")
    dist.destroy_process_group()


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark gossip_hosts", __doc__)
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--delay_ms", type=float, default=0, help="One way, between any two hosts. 0 is loopback.")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--repeats", type=int, default=3)
    config = parser.parse_args(argv)
    if "RANK" in os.environ:
        measure(config.steps, config.repeats)
    else:
        run_module(__spec__.name, argv, config.processes, delay_ms=config.delay_ms)


if __name__ == "__main__":
    main(sys.argv[1:])
