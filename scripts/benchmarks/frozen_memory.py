"""The memory that `fit` and a save add, and the checkpoint's size, for a large frozen base and for large nodes."""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from litflock.config.parser import command_parser
from litflock.lit_models import ImageClassifier
from litflock.scripts.benchmarks.hosts import free_port
from litflock.scripts.benchmarks.timing import bare_trainer, silence_process
from litflock.strategies import GossipStrategy

WIDTH, CLASSES = 5000, 10


def growth(action: Callable[[], Any]) -> int:
    """How far the process's memory rises during the call, at its peak. It needs Linux."""
    Path("/proc/self/clear_refs").write_text("5")
    before = psutil.Process().memory_info().rss
    action()
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(peak.split()[1]) * 1024 - before


def job(width: int, frozen: bool) -> tuple[ImageClassifier, DataLoader[Any]]:
    silence_process()
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(width, width).requires_grad_(not frozen), nn.ReLU(), nn.Linear(width, CLASSES))
    data = TensorDataset(torch.randn(144, width), torch.randint(CLASSES, [144]))
    return ImageClassifier(network, optimizer="adamw"), DataLoader(data, 4)


def frozen_base(nodes: int, path: Path) -> int:
    """With no nodes, plain Lightning."""
    module, data = job(WIDTH, frozen=True)
    strategy: Any = GossipStrategy(nodes, algorithm="dsgd") if nodes else "auto"
    trainer = bare_trainer(accelerator="cpu", strategy=strategy, max_steps=3)

    def fit_and_save() -> None:
        trainer.fit(module, data)
        trainer.save_checkpoint(path)

    return growth(fit_and_save)


def save_on_rank(rank: int, processes: int, port: int, sharded: bool | None, path: Path) -> float:
    """The growth during a save, as a multiple of this rank's nodes: weights and two moments each."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    module, data = job(WIDTH // 2, frozen=False)
    strategy = GossipStrategy(2 * processes, algorithm="dsgd", sharded_checkpoints=sharded)
    trainer = bare_trainer(accelerator="cpu", strategy=strategy, devices=processes, max_steps=2)
    trainer.fit(module, data)
    return growth(lambda: trainer.save_checkpoint(path)) / (2 * 3 * sum(each.nbytes for each in module.parameters()))


def in_processes(function: Callable[..., Any], calls: list[tuple[Any, ...]]) -> list[Any]:
    with ProcessPoolExecutor(len(calls), multiprocessing.get_context("fork")) as pool:
        return [future.result() for future in [pool.submit(function, *arguments) for arguments in calls]]


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark frozen_memory", __doc__)
    parser.add_argument("--nodes", type=int, default=12)
    parser.add_argument("--processes", type=int, default=4)
    config = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "last.ckpt"
        print("100 MB frozen and 0.2 MB trained:")
        for name, nodes in {"plain Lightning": 0, f"{config.nodes} nodes": config.nodes}.items():
            (added,) = in_processes(frozen_base, [(nodes, path)])
            print(
                f"  {name}: fit and a save add {added / 1e6:.0f} MB, for a file of {path.stat().st_size / 1e6:.0f} MB"
            )
        print(f"A save on {config.processes} processes of 150 MB each adds, as a multiple of the rank's own nodes:")
        for name, sharded in {"in one file": False, "by default": None}.items():
            port = free_port()
            calls = [(rank, config.processes, port, sharded, path) for rank in range(config.processes)]
            print(f"  {name}: " + ", ".join(f"{ratio:.2f}x" for ratio in in_processes(save_on_rank, calls)))


if __name__ == "__main__":
    main(sys.argv[1:])
