"""What `EnergyMonitor` and `PowerLimitOptimizer` add to a 10 ms step, once the search has ended.

python -m litflock.scripts.benchmarks.energy

It needs a GPU whose limit may be set. After the search, the callbacks are taken out for every other step of the same
run. A step is a small model's, made up to its length by spinning on the clock, so that all of their time shows.
"""

import argparse
import itertools
import statistics
import time
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from litflock.callbacks import EnergyMonitor, PowerLimitOptimizer
from litflock.common.errors import UsageError
from litflock.launching.lightning import quiet_lightning


class TimedSteps(LightningModule):
    """Notes when each step ends, from the end of the search on."""

    def __init__(self, flags: argparse.Namespace) -> None:
        super().__init__()
        self.layer = nn.Linear(8, 2)
        self.flags = flags
        self.search = PowerLimitOptimizer(strict=True, gpu_indices=[0])
        self.monitor = EnergyMonitor(gpu_indices=[0])
        self.ends: list[float] = []

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        started = time.perf_counter()
        loss = nn.functional.cross_entropy(self.layer(batch[0]), batch[1])
        while time.perf_counter() - started < self.flags.step_ms / 1000:
            pass
        return loss

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if not self.search.searching:
            self.ends.append(time.perf_counter())
            trainer: Any = self.trainer
            trainer.callbacks = [self.search, self.monitor] if len(self.ends) % 2 else []
            trainer.should_stop = len(self.ends) > 2 * self.flags.pairs

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step_ms", type=float, default=10.0)
    parser.add_argument("--pairs", type=int, default=500, help="Of one step with the callbacks and one without.")
    module = TimedSteps(parser.parse_args())
    batches = itertools.repeat([torch.randn(32, 8), torch.randint(2, (32,))])
    try:
        with quiet_lightning():
            trainer = Trainer(devices=1, max_epochs=1, barebones=True, callbacks=[module.search, module.monitor])
            trainer.fit(module, batches)
    except UsageError as error:
        raise SystemExit(f"{error} This benchmark needs a GPU whose limit may be set; see docs/energy.md.") from None
    if not module.search.chosen:
        raise SystemExit("The search stopped without a result.")
    steps = [later - earlier for earlier, later in itertools.pairwise(module.ends)]
    added = statistics.median(on - off for on, off in zip(steps[::2], steps[1::2], strict=True))
    print(
        f"A step takes {1e3 * statistics.median(steps[1::2]):.2f} ms without the callbacks. They add {1e6 * added:.0f} "
        f"microseconds: {1e3 * added / module.flags.step_ms:.2%} of {module.flags.step_ms:g} ms"
    )


if __name__ == "__main__":
    main()
