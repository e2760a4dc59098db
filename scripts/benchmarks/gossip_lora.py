"""A step of many LoRA nodes on a pretrained transformer, against one plain model at the same global batch.

It needs `pip install transformers peft`, and downloads the model.
"""

import sys
from functools import partial
from statistics import median
from typing import Any

import torch
from torch.utils.data import DataLoader

from litflock.config.parser import command_parser
from litflock.scripts.benchmarks.race import StepLaps, Stopwatch, race
from litflock.scripts.benchmarks.timing import bare_trainer
from litflock.scripts.examples.lora_sites import MINILM, TOPICS, TextClassifier, with_lora
from litflock.strategies import GossipStrategy


def train(config: Any, nodes: int, fuse: Any, stopwatch: Stopwatch) -> bool:
    """With `fuse=None`, plain Lightning."""
    torch.manual_seed(0)
    model = with_lora(config.model)
    texts = torch.randint(model.config.vocab_size, (nodes * config.batch_size * (config.steps + 1), config.tokens))
    samples: Any = [
        {"input_ids": text, "attention_mask": torch.ones_like(text), "labels": text[0] % len(TOPICS)} for text in texts
    ]
    strategy: Any = "auto" if fuse is None else GossipStrategy(nodes, "ring", config.algorithm, fuse=fuse)
    trainer = bare_trainer(accelerator="cpu", strategy=strategy, callbacks=[StepLaps(stopwatch)])
    trainer.fit(TextClassifier(model), DataLoader(samples, config.batch_size * (nodes if fuse is None else 1)))
    return fuse is not None and strategy.fused


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark gossip_lora", __doc__)
    parser.add_argument("--model", type=str, default=MINILM, help="A name on Hugging Face, or a folder.")
    parser.add_argument("--nodes", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--batch_size", type=int, default=4, help="Per node.")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--steps", type=int, default=7, help="Timed steps, after one to warm up.")
    parser.add_argument("--algorithm", type=str, default="auto:hops=1")
    parser.add_argument("--loop", type=bool, default=False, help="Also time gossip with fuse=False.")
    config = parser.parse_args(argv)
    print(f"Median step and peak memory of the process, on {torch.get_num_threads()} threads")
    for nodes in config.nodes:
        ways = {"one plain model": None, "gossip": "auto"} | ({"gossip, fuse=False": False} if config.loop else {})
        results = race(
            {name: partial(train, config, nodes, fuse) for name, fuse in ways.items()}, config.steps, fresh=True
        )
        plain = results["one plain model"]
        for name, result in results.items():
            seconds, label = median(result.seconds), f"{name} (fused)" if result.note else name
            print(
                f"{nodes:>3} nodes: {label:<20}{seconds:7.2f} s {seconds / median(plain.seconds):5.2f}x"
                f"{result.peak_bytes / 1e9:7.2f} GB {result.peak_bytes / plain.peak_bytes:5.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
