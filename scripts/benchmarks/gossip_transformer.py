"""A step of 16 nodes that each train a small transformer whole: fused, against node by node."""

import sys
from functools import partial
from statistics import median
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from litflock.config.parser import command_parser
from litflock.scripts.benchmarks.like_pooled.text import CONTEXT, NODE_BATCH, ByteModel
from litflock.scripts.benchmarks.race import StepLaps, Stopwatch, race
from litflock.scripts.benchmarks.timing import bare_trainer
from litflock.strategies import GossipStrategy


def train(config: Any, fuse: Any, stopwatch: Stopwatch) -> bool:
    torch.manual_seed(0)
    text = torch.randint(256, (config.nodes * NODE_BATCH * (config.steps + 1), CONTEXT + 1))
    strategy = GossipStrategy(config.nodes, "ring", config.algorithm, fuse=fuse)
    trainer = bare_trainer(accelerator=config.accelerator, strategy=strategy, callbacks=[StepLaps(stopwatch)])
    trainer.fit(ByteModel(), DataLoader(TensorDataset(text), NODE_BATCH))
    return strategy.fused


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark gossip_transformer", __doc__)
    parser.add_argument("--nodes", type=int, default=16)
    parser.add_argument("--steps", type=int, default=30, help="Timed steps, after one to warm up.")
    parser.add_argument("--algorithm", type=str, default="dsgd")
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    config = parser.parse_args(argv)
    auto, loop = race(
        {str(fuse): partial(train, config, fuse) for fuse in ("auto", False)}, config.steps, fresh=False
    ).values()
    seconds, baseline = median(auto.seconds), median(loop.seconds)
    print(f"Median step of {config.nodes} nodes, on {torch.get_num_threads()} threads")
    path = "fused" if auto.note else "loop"
    print(f"auto ({path}) {seconds * 1e3:.0f} ms   {seconds / baseline:.2f}x fuse=False ({baseline * 1e3:.0f} ms)")


if __name__ == "__main__":
    main(sys.argv[1:])
