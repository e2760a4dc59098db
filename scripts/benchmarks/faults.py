"""What faults cost: the pause at a kill and a return, speed with stalling hosts, and accuracy with absent nodes."""

import itertools
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from litflock.config.parser import command_parser
from litflock.datamodules import DirichletDataModule, FashionMNISTDataModule
from litflock.lit_models import LitLeNet
from litflock.scripts.benchmarks.failing_hosts import HOSTS, Job, Mishap
from litflock.scripts.benchmarks.hosts import free_port
from litflock.scripts.benchmarks.timing import StepClock, bare_trainer, keep_to_one_thread, silence_process
from litflock.strategies import FaultSchedule, GossipStrategy

NODES, BATCH, AWAY = 16, 32, (4, 5, 6, 7)
STALL_STEPS, STALL_CHANCE = 10, 0.02


def pauses(rule: str) -> None:
    with tempfile.TemporaryDirectory() as folder, closing(Job(Path(folder), {"algorithm": rule}, epochs=8)) as job:
        for rank in range(HOSTS):
            job.start(rank, Mishap("kill", step=25) if rank == 2 else None)
        job.processes[2].join()
        job.start(2)
        for process in job.processes.values():
            process.join(120)
        result = job.result_of(0)
        assert result is not None, job.log_of(0)
        left, back = result["absences"][0]["from_step"], result["absences"][0]["to_step"]
        gaps = [(step, b - a) for rank in (0, 1, 3) for (_, a), (step, b) in itertools.pairwise(job.steps_of(rank))]
        usual = statistics.median(gap for _, gap in gaps)
        kill, back = (
            max(gap for step, gap in gaps if low <= step <= high) for low, high in ((25, left + 2), (back, back + 3))
        )
        print(
            f"{rule}: a step takes {usual:.3f} s, and at most {kill:.3f} s at the kill and {back:.3f} s at the return"
        )
        print(f"  exit codes {[each.exitcode for each in job.processes.values()]}, accuracy {result['accuracy']:.1%}")


def module() -> LightningModule:
    return LitLeNet(lr=0.05, momentum=0.9, schedule="cosine", schedule_interval="step", warmup=0.05)


def skewed(nodes: int, seed: int) -> DirichletDataModule:
    return DirichletDataModule(FashionMNISTDataModule(batch_size=BATCH), nodes=nodes, alpha=0.01, seed=seed)


class Stalls(Callback):
    """The hosts share few cores, so a step's computing is stretched by a sleep, as if each had a device of its own."""

    def __init__(self, step_seconds: float, chance: float, seed: int) -> None:
        self._seconds, self._chance, self._dice = step_seconds, chance, random.Random(seed)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        time.sleep(self._seconds * (1 + STALL_STEPS * (self._dice.random() < self._chance)))


def on_host(
    rank: int, port: int, steps: int, sleep: float, chance: float, options: dict[str, Any]
) -> tuple[float, float]:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(HOSTS), NODE_RANK=str(rank))
    silence_process()
    keep_to_one_thread()
    seed_everything(0)
    strategy, clock, data = GossipStrategy(HOSTS, "ring", "auto", **options), StepClock(), skewed(HOSTS, 0)
    callbacks = [clock, Stalls(sleep, chance, rank)]
    trainer = bare_trainer(strategy=strategy, num_nodes=HOSTS, max_epochs=-1, max_steps=steps, callbacks=callbacks)
    trainer.fit(network := module(), data)
    trainer.limit_val_batches = 1.0
    accuracy = trainer.validate(network, data, verbose=False)[0]["val/acc"] if chance else float("nan")
    return 1 / statistics.fmean(clock.seconds(10)), accuracy


def on_hosts(*arguments: Any) -> tuple[float, float]:
    """Steps per second of the slowest host, and the nodes' mean accuracy."""
    port = free_port()
    with ProcessPoolExecutor(HOSTS, multiprocessing.get_context("fork")) as pool:
        return min(each.result() for each in [pool.submit(on_host, rank, port, *arguments) for rank in range(HOSTS)])


def stalls(steps: int, sleep: float) -> None:
    results = {most: on_hosts(steps, sleep, STALL_CHANCE, {"max_staleness": most}) for most in (0, 16)}
    for most, (speed, accuracy) in results.items():
        print(f"max_staleness={most}: {speed:.1f} steps/s ({speed / results[0][0]:.2f}x), accuracy {accuracy:.1%}")


def overhead(steps: int, repeats: int) -> None:
    rounds = [[on_hosts(steps, 0, 0, {"on_failure": mode})[0] for mode in ("stop", "continue")] for _ in range(repeats)]
    stop, go_on = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(f"No fault: {stop:.1f} steps/s under 'stop' and {go_on:.1f} under 'continue' ({stop / go_on:.2f}x the time)")


class WithoutAbsent(IterableDataset[Any]):
    """Pooled training's batches: each site's next one, joined, but for the sites that are away at that step."""

    def __init__(self, sites: list[Any], steps: int, faults: FaultSchedule) -> None:
        self._sites = [TensorDataset(*next(iter(DataLoader(site, len(site))))) for site in sites]
        self._steps, self._faults = steps, faults

    def __iter__(self) -> Iterator[Any]:
        faults, per_epoch = self._faults, -(-len(self._sites[0]) // BATCH)
        for step in range(self._steps):
            if step % per_epoch == 0:
                orders = [torch.randperm(len(site)).split(BATCH) for site in self._sites]
            is_gap = round(faults.start * self._steps) <= step < round((faults.end or 1) * self._steps)
            present = [node for node in range(NODES) if not (is_gap and node in faults.nodes)]
            parts = [self._sites[node][orders[node][step % per_epoch]] for node in present]
            yield [torch.cat(column) for column in zip(*parts, strict=True)]


def absence(epochs: int, seed: int, contenders: list[str]) -> None:
    silence_process()
    faults = FaultSchedule(nodes=AWAY, start=0.3, end=0.6)
    for name in contenders:
        seed_everything(seed)
        network, data = module(), skewed(NODES, seed)
        data.prepare_data()
        data.setup("fit")
        sites = list(data.train_dataloader().dataset.node_datasets)  # type: ignore[attr-defined]
        steps = epochs * -(-len(sites[0]) // BATCH)
        strategy = GossipStrategy(NODES, "ring", "auto", faults=faults) if name == "auto" else "auto"
        trainer: Trainer = bare_trainer(strategy=strategy, max_epochs=-1, max_steps=steps)
        trainer.fit(network, data if name == "auto" else DataLoader(WithoutAbsent(sites, steps, faults), None))
        trainer.limit_val_batches = 1.0
        print(f"{name}: {trainer.validate(network, data, verbose=False)[0]['val/acc']:.2%}", flush=True)


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark faults", __doc__)
    parser.add_argument("part", choices=["pauses", "stalls", "overhead", "absence"])
    parser.add_argument("--steps", type=int, default=800, help="For stalls and overhead.")
    parser.add_argument("--sleep", type=float, default=0.02, help="Seconds of a step, for stalls.")
    parser.add_argument("--repeats", type=int, default=5, help="For overhead.")
    parser.add_argument("--epochs", type=int, default=20, help="For absence.")
    parser.add_argument("--seed", type=int, default=0, help="For absence.")
    parser.add_argument("--contenders", nargs="+", default=["pooled", "auto"], help="For absence.")
    config = parser.parse_args(argv)
    if config.part == "pauses":
        for rule in ("auto", "dsgd"):
            pauses(rule)
    elif config.part == "stalls":
        stalls(config.steps, config.sleep)
    elif config.part == "overhead":
        overhead(config.steps, config.repeats)
    else:
        absence(config.epochs, config.seed, config.contenders)


if __name__ == "__main__":
    main(sys.argv[1:])
