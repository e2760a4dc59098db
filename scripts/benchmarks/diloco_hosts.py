"""DiLoCo beside DDP on hosts with a delay between them, and the modelled times beside the measured ones."""

import os
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import seed_everything
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from litflock.common.messages import broadcast_value
from litflock.config.parser import command_parser
from litflock.scripts.benchmarks.hosts import run_module
from litflock.scripts.benchmarks.like_pooled.text import NODE_BATCH, ByteModel, read_windows
from litflock.scripts.benchmarks.timing import StepClock, bare_trainer, silence_process
from litflock.strategies import GossipStrategy
from litflock.strategies.gossip.net.traffic import Traffic
from litflock.strategies.gossip.transport.link_model import LinkModel

TEST_WINDOWS, SHORT_RUN, PROBE_BYTES = 1024, 12, 2**22


@dataclass(frozen=True)
class Run:
    steps: int
    seconds: float
    loss: float
    traffic: Traffic


def train(windows: Tensor, steps: int, strategy: Any, *, hosts: int, batch_size: int = NODE_BATCH) -> Run:
    """Each host reads its even share of the same text. The loss is the average model's, on text that is held back."""
    seed_everything(0, verbose=False)
    module, clock = ByteModel(), StepClock()
    trainer = bare_trainer(
        accelerator="cpu", num_nodes=hosts, strategy=strategy, max_steps=steps, max_epochs=-1, callbacks=[clock]
    )
    trainer.fit(module, DataLoader(TensorDataset(windows[TEST_WINDOWS:]), batch_size, shuffle=True, drop_last=True))
    traffic = getattr(strategy, "traffic", Traffic())
    if strategy == "ddp":
        traffic.add_all_reduce(hosts, sum(each.nbytes for each in module.parameters()), times=steps)
    with torch.no_grad():
        loss = module.training_step([windows[:TEST_WINDOWS]], 0).item()
    # The first step also sets the run up, so a typical one stands in for it.
    later = clock.seconds()
    return Run(steps, sum(later) + statistics.median(later), loss, traffic)


def measure_bandwidth_mbps(delay_ms: float) -> float:
    """While every host sends to the next. The first message opens TCP's window."""
    rank, hosts = dist.get_rank(), dist.get_world_size()
    sent, received = torch.zeros(2, PROBE_BYTES, dtype=torch.uint8)
    for _ in range(2):
        dist.barrier()
        start = time.perf_counter()
        for work in [dist.irecv(received, (rank - 1) % hosts), dist.isend(sent, (rank + 1) % hosts)]:
            work.wait()  # type: ignore[union-attr]
    return 8e-6 * PROBE_BYTES / (time.perf_counter() - start - 2e-3 * delay_ms)


def measure(config: Any) -> None:
    """On every rank."""
    dist.init_process_group("gloo")
    windows, hosts = read_windows(config.fortunes), config.processes
    links = LinkModel(bandwidth_mbps=measure_bandwidth_mbps(config.delay_ms), delay_ms=config.delay_ms)
    # The model's computing time comes from a run that sends nothing.
    alone = train(windows, 2 * config.local_steps, GossipStrategy(algorithm="local"), hosts=hosts)
    diloco = GossipStrategy(algorithm=config.algorithm, local_steps=config.local_steps)
    runs = {config.algorithm: train(windows, config.steps, diloco, hosts=hosts)}
    # DDP's schedule spans the steps that it has time for.
    equal_time = SHORT_RUN * runs[config.algorithm].seconds / train(windows, SHORT_RUN, "ddp", hosts=hosts).seconds
    runs["DDP"] = train(windows, max(2, round(broadcast_value(equal_time))), "ddp", hosts=hosts)
    runs["dsgd"] = train(windows, 4 * SHORT_RUN, GossipStrategy(algorithm="dsgd"), hosts=hosts)
    if dist.get_rank() == 0:
        step_seconds, ddp_rate = alone.seconds / alone.steps, runs["DDP"].steps / runs["DDP"].seconds
        print(f"{links.bandwidth_mbps:.0f} Mbit/s, {config.delay_ms:g} ms, {1e3 * step_seconds:.1f} ms a step alone")
        print(f"{'':<16}{'steps':>6}{'steps/s':>9}{'to DDP':>8}{'loss':>7}{'seconds':>9}{'modelled':>10}{'error':>7}")
        for name, run in runs.items():
            rate, modelled = run.steps / run.seconds, links.seconds(run.traffic, run.steps * step_seconds)
            speed = f"{name:<16}{run.steps:6}{rate:9.1f}{rate / ddp_rate:7.1f}x{run.loss:7.3f}"
            print(f"{speed}{run.seconds:9.1f}{modelled:10.1f}{modelled / run.seconds - 1:+7.0%}")
    dist.destroy_process_group()


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark diloco_hosts", __doc__)
    parser.add_argument("--fortunes", type=Path, default=Path("data/fortunes/fortunes"), help="The unpacked package.")
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--delay_ms", type=float, default=20, help="One way, between any two hosts. 0 is loopback.")
    parser.add_argument("--algorithm", default="diloco")
    parser.add_argument("--local_steps", type=int, default=100)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--equal_steps", type=bool, default=True, help="Also find DDP's loss after as many steps.")
    config = parser.parse_args(argv)
    silence_process()
    if "RANK" in os.environ:
        measure(config)
        return
    windows = read_windows(config.fortunes)
    run_module(__spec__.name, argv, config.processes, delay_ms=config.delay_ms)
    if config.equal_steps:
        # DDP computes what one process does at the global batch, which need not wait for the links.
        pooled = train(windows, config.steps, "auto", hosts=1, batch_size=NODE_BATCH * config.processes)
        print(f"DDP's loss after {config.steps} steps, by one process at the global batch: {pooled.loss:.3f}")


if __name__ == "__main__":
    main(sys.argv[1:])
