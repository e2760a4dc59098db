"""Time and memory per step as one process holds more and more LeNet-5 nodes."""

import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader

from litflock.config.parser import command_parser
from litflock.lit_models import LitLeNet
from litflock.scripts.benchmarks.timing import StepClock, bare_trainer, peak_bytes, silence_process
from litflock.strategies import GossipStrategy

WARMUP = 2


def measure(nodes: int, steps: int, algorithm: str) -> tuple[float, float]:
    """The median step in seconds, and the bytes that the run adds to the process at its peak."""
    batches = [(torch.randn(32, 1, 28, 28), torch.randint(10, [32])) for _ in range(16)]
    data: Any = DataLoader(batches * -(-nodes * (WARMUP + steps) // 16), batch_size=None)  # type: ignore[arg-type]
    clock, before = StepClock(), psutil.Process().memory_info().rss
    silence_process()
    bare_trainer(strategy=GossipStrategy(nodes, "ring", algorithm), callbacks=[clock]).fit(LitLeNet(lr=0.01), data)
    return statistics.median(clock.seconds(WARMUP)), peak_bytes() - before


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark gossip_nodes", __doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[16, 160, 1024])
    parser.add_argument("--algorithm", default="qg-gutm")
    parser.add_argument("--node_steps", type=int, default=6000, help="Nodes times steps, for each size.")
    config = parser.parse_args(argv)
    print(f"{'nodes':>6}{'ms/step':>10}{'MB':>8}{'time per node':>16}{'memory per node':>18}")
    first = None
    for nodes in config.nodes:
        # A fresh process each, since a peak never falls.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, memory = pool.submit(measure, nodes, max(3, config.node_steps // nodes), config.algorithm).result()
        first = first or (seconds / nodes, memory / nodes)
        ratios = f"{seconds / nodes / first[0]:15.2f}x{memory / nodes / first[1]:17.2f}x"
        print(f"{nodes:6}{1000 * seconds:10.1f}{memory / 1e6:8.0f}{ratios}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
