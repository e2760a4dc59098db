"""ResNet-18's step on three hosts: under a budget with and without a throttle, and under DDP. Needs root."""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import TensorDataset

from litflock.config.parser import command_parser
from litflock.lit_models import ImageClassifier
from litflock.scripts.benchmarks.hosts import run_module
from litflock.scripts.benchmarks.slow_links.contenders import SITES, Contender, Meter, fit
from litflock.scripts.benchmarks.timing import silence_process
from litflock.strategies.gossip.algorithms.auto.budget.rule import BudgetedGradient

BUDGET, WARM_UP, DDP_STEPS = "auto:budget=0.02", 3, 6


class Coding(Meter):
    """Also this thread's CPU time after each step: in all, and inside the rule, whose waiting costs none."""

    def __init__(self) -> None:
        super().__init__()
        self.cpu: list[tuple[float, float]] = []
        self._inside = 0.0

    def timed(self, method: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            began = time.thread_time()
            method(*args)
            self._inside += time.thread_time() - began

        return call

    def on_train_start(self, trainer: Any, *_: Any) -> None:
        for name in ("pool_early", "pool_gradients"):
            setattr(BudgetedGradient, name, self.timed(getattr(BudgetedGradient, name)))
        super().on_train_start(trainer)

    def on_train_batch_end(self, *_: Any) -> None:
        super().on_train_batch_end()
        self.cpu.append((time.thread_time(), self._inside))


def measure(config: Any) -> None:
    """On every rank."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    samples = config.batch_size * config.steps
    sites: list[Any] = [TensorDataset(torch.randn(samples, 3, 32, 32), torch.full([samples], k)) for k in range(SITES)]
    results: dict[str, Any] = {}
    for contender in [Contender(BUDGET, config.steps), *[Contender("ddp", DDP_STEPS)] * config.with_ddp]:
        module, meter = ImageClassifier("resnet18", 10, image_size=32, lr=0.01, momentum=0.9), Coding()
        strategy = fit(contender, module, sites, config.batch_size, meter)
        seconds = (meter.seconds[-1] - meter.seconds[WARM_UP - 1]) / (contender.steps - WARM_UP)
        results[contender.rule] = {"seconds": seconds}
        if contender.rule == BUDGET:
            spent = torch.tensor(meter.cpu[WARM_UP - 1 :], dtype=torch.float64).diff(dim=0)
            results[BUDGET] |= {
                "coding": float(spent[:, 1].sum() / spent[:, 0].sum()),
                "median_coding": statistics.median((spent[:, 1] / spent[:, 0]).tolist()),
                "counted": strategy.bytes_sent[0],
                # The first weights go before the first step.
                "on_wire": (meter.on_wire[-1] - meter.on_wire[0]) * contender.steps / (contender.steps - 1),
                "plain": contender.steps * 2 * (SITES - 1) / SITES * sum(each.nbytes for each in module.parameters()),
            }
    if dist.get_rank() == 0:
        config.result.write_text(json.dumps(results))
    dist.destroy_process_group()


def report(slow: dict[str, Any]) -> None:
    ours = slow[BUDGET]
    print(f"A step takes {ours['seconds']:.2f} s.")
    if ddp := slow.get("ddp"):
        print(f"DDP's takes {ddp['seconds']:.2f} s, which is {ddp['seconds'] / ours['seconds']:.1f}x as long.")
    print(f"Coding takes {ours['coding']:.1%} of the CPU time, and {ours['median_coding']:.1%} of the median step's.")
    counted, on_wire = ours["counted"], ours["on_wire"]
    print(f"{counted / ours['plain']:.3%} of the bytes are counted. The wire has seen {on_wire / counted:.3f}x those.")


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark slow_links.step", __doc__)
    parser.add_argument("--batch_size", type=int, default=16, help="At each site, of 32 pixels.")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--mbps", type=float, default=100)
    parser.add_argument("--delay_ms", type=float, default=20, help="One way.")
    parser.add_argument("--with_ddp", type=bool, default=True)
    parser.add_argument("--result", type=Path | None, help="Where a rank leaves its figures.")
    config = parser.parse_args(argv)
    silence_process()
    if "RANK" in os.environ:
        measure(config)
        return
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "slow"), Path(folder, "fast")
        run_module(__spec__.name, [*argv, f"--result={files[0]}"], SITES, delay_ms=config.delay_ms, mbps=config.mbps)
        report(slow := json.loads(files[0].read_text()))
        run_module(__spec__.name, [*argv, f"--result={files[1]}", "--with_ddp=false"], SITES)
        unthrottled = json.loads(files[1].read_text())[BUDGET]["seconds"]
    print(f"The throttled step takes {slow[BUDGET]['seconds'] / unthrottled:.2f}x its time unthrottled.")


if __name__ == "__main__":
    main(sys.argv[1:])
