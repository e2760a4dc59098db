"""Between logging steps, a fused gossip step makes the host wait once at most, however many nodes there are."""

from collections import Counter
from contextlib import ExitStack

import pytest
import torch
from cuda_devices import normed
from cuda_stand_in import StepTallies, cuda_stand_in
from lightning.pytorch import Callback
from plain_gossip import BATCH, Classifier, gossip
from torch.utils.data import DataLoader, TensorDataset

STEPS, WARM_UP = 9, 4


def train(nodes, callback, optimizer=torch.optim.AdamW, strategy=None, **options):
    """A user's own module with BatchNorm, which logs its loss."""
    generator, samples = torch.Generator().manual_seed(0), nodes * BATCH * STEPS
    data = TensorDataset(torch.randn(samples, 1, 6, 6, generator=generator), torch.arange(samples) % 3)
    module = Classifier(normed, lambda parameters: optimizer(parameters, lr=0.01)).float()
    options |= {"accelerator": "cuda", "max_epochs": 1, "callbacks": [callback], "log_every_n_steps": 50}
    fitted = gossip(module, DataLoader(data, BATCH), strategy={"nodes": nodes, **(strategy or {})}, **options)
    assert fitted.strategy.fused


class CountingSyncs(Callback):
    """Over the steps after the warm-up, but for the epoch's last."""

    def __init__(self, cards):
        stack, found = ExitStack(), []
        self.begin, self.end = lambda: found.append(stack.enter_context(cards.counting_syncs())), stack.close
        self.syncs = lambda: sum(found, Counter())

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == WARM_UP:
            self.begin()
        elif batch_idx == STEPS - 1:
            self.end()


CASES = {
    "the defaults": {},
    "16-mixed": {"precision": "16-mixed"},
    "clipping": {"gradient_clip_val": 0.5},
    "auto": {"strategy": {"algorithm": "auto"}},
    "relay": {"strategy": {"algorithm": "relay"}, "optimizer": torch.optim.SGD},
}


@pytest.mark.parametrize("case", CASES)
def test_a_step_makes_the_host_wait_once_at_most(cuda, case):
    counting = CountingSyncs(cuda)
    train(4, counting, **CASES[case])
    syncs = counting.syncs()
    assert syncs.total() <= STEPS - 1 - WARM_UP, syncs


@pytest.mark.slow
@pytest.mark.parametrize("case", ["the defaults", "16-mixed", "clipping"])
def test_syncs_copies_and_the_optimizers_operations_do_not_grow_with_the_nodes(case):
    def step_of(nodes):
        with cuda_stand_in() as card:
            train(nodes, tallies := StepTallies(card), **CASES[case])
        return tallies.steps[-1]

    few, many = step_of(4), step_of(8)
    more = many - few
    assert not more.syncs and not more.copies
    assert many.copies.total() == 1 and not many.unpinned_copies
    stepping = [
        sum(n for line, n in step.operations.items() if ".simulation.optimizers:" in line) for step in (few, many)
    ]
    assert 0 < stepping[0] == stepping[1] <= 15
