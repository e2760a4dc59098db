"""What each update rule costs: a step of 16 fused LeNet-5 nodes on a ring, as a ratio to dsgd's in the same run."""

import statistics
import sys
from functools import partial

from litflock.config.parser import command_parser
from litflock.datamodules import SyntheticDataModule
from litflock.lit_models import LitLeNet
from litflock.scripts.benchmarks.race import StepLaps, Stopwatch, race
from litflock.scripts.benchmarks.timing import bare_trainer
from litflock.strategies import GossipStrategy
from litflock.strategies.gossip.algorithms import ALGORITHMS, algorithm_entry

NODES, BATCH = 16, 32
RULES = (*ALGORITHMS, "relay:group=8")


def train(rule: str, adam: bool, steps: int, stopwatch: Stopwatch) -> None:
    """Each rule gets the momentum that `litflock train` gives it, so the optimizer's share of the time counts too."""
    entry = algorithm_entry(rule)
    strategy = GossipStrategy(NODES, "ring", rule, fuse=True, local_steps=entry.local_steps)
    trainer = bare_trainer(strategy=strategy, callbacks=[StepLaps(stopwatch)])
    data = SyntheticDataModule(batch_size=BATCH, train_size=NODES * BATCH * (steps + 1))
    momentum = 0.0 if entry.momentum_option else entry.momentum
    trainer.fit(LitLeNet(optimizer="adam") if adam else LitLeNet(lr=0.01, momentum=momentum), data)


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark rules", __doc__)
    parser.add_argument("--rules", type=str, nargs="+", default=list(RULES))
    parser.add_argument("--steps", type=int, default=40, help="The rules take turns at each, so noise hits all alike.")
    parser.add_argument("--adam", type=bool, default=False, help="Use Adam in place of SGD, for rules that take it.")
    config = parser.parse_args(argv)
    contenders = {rule: partial(train, rule, config.adam, config.steps) for rule in ["dsgd", *config.rules]}
    results = race(contenders, config.steps, fresh=False)
    print(f"{'rule':<20}{'ms a step':>10}{'to dsgd':>9}")
    for rule, result in results.items():
        step = statistics.fmean(result.seconds)
        print(f"{rule:<20}{1000 * step:>10.1f}{step / statistics.fmean(results['dsgd'].seconds):>8.2f}x")


if __name__ == "__main__":
    main(sys.argv[1:])
