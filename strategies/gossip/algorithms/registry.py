"""The update rules by name, with the settings that `litflock train` gives each."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from litflock.common.errors import UsageError
from litflock.common.options import option_names, refuse_unknown_options, split_options
from litflock.common.registry import Registry, import_object
from litflock.strategies.gossip.algorithms.all_reduce import AllReduce
from litflock.strategies.gossip.algorithms.auto import Auto
from litflock.strategies.gossip.algorithms.base import Algorithm
from litflock.strategies.gossip.algorithms.choco import Choco
from litflock.strategies.gossip.algorithms.d2 import D2
from litflock.strategies.gossip.algorithms.dpa import DPA
from litflock.strategies.gossip.algorithms.dpa_1g import DPA1G
from litflock.strategies.gossip.algorithms.dsgd import DSGD
from litflock.strategies.gossip.algorithms.federated import DiLoCo, FedAvg, FedOpt, FedProx, Local, NoLoCo, Scaffold
from litflock.strategies.gossip.algorithms.gradient_all_reduce import GradientAllReduce
from litflock.strategies.gossip.algorithms.gradient_tracking import GradientTracking
from litflock.strategies.gossip.algorithms.gut import GUT, QGGUTm
from litflock.strategies.gossip.algorithms.momentum_tracking import MomentumTracking
from litflock.strategies.gossip.algorithms.push_sum import PushSum
from litflock.strategies.gossip.algorithms.qg_dsgdm import QGDSGDm
from litflock.strategies.gossip.algorithms.relay import Relay


@dataclass(frozen=True)
class AlgorithmEntry:
    """A rule, and the SGD settings that it trains well with."""

    rule: type[Algorithm]
    summary: str = ""
    #: Models sent per link and step.
    traffic: str = "1"
    lr: float = 0.1
    momentum: float = 0.0
    #: The rule's option that takes the momentum, where the optimizer must have none.
    momentum_option: str | None = None
    #: "steps" cuts the learning rate to a tenth at 50% and 75% of the run.
    schedule: Literal["steps", "constant", "cosine"] = "steps"
    #: The share of the run's steps over which the learning rate first rises linearly.
    warmup: float = 0.0
    #: The length of a round under `litflock train`.
    local_steps: int = 1
    #: Whether it takes the optimizer, rate and schedule of pooled training, and so none of the settings above.
    like_pooled: bool = False


_HELD_AFTER_WARM_UP: dict[str, Any] = {"schedule": "constant", "warmup": 0.25}


def _in_rounds(
    rule: type[Algorithm], summary: str, local_steps: int, lr: float, traffic: str = "1 a round"
) -> AlgorithmEntry:
    return AlgorithmEntry(
        rule, summary, traffic, lr, momentum=0.9, schedule="cosine", warmup=0.05, local_steps=local_steps
    )


ALGORITHMS: Registry[AlgorithmEntry] = Registry(
    "algorithm",
    {
        "auto": AlgorithmEntry(Auto, "Train as pooled data would", traffic="1 to 1.3", momentum=0.9, like_pooled=True),
        "dsgd": AlgorithmEntry(DSGD, "Step, then average with the neighbours"),
        "gut": AlgorithmEntry(GUT, "Track the neighbours' updates"),
        "qg-gutm": AlgorithmEntry(QGGUTm, "`gut` with momentum", momentum=0.9),
        "qg-dsgdm": AlgorithmEntry(QGDSGDm, "Quasi-global momentum", momentum=0.9, momentum_option="beta"),
        "gradient-tracking": AlgorithmEntry(GradientTracking, "Track the mean gradient", traffic="2", lr=0.01),
        "momentum-tracking": AlgorithmEntry(
            MomentumTracking, "Track the mean momentum", traffic="2", lr=0.05, momentum=0.9, momentum_option="beta"
        ),
        "d2": AlgorithmEntry(D2, "Cancel each node's steady drift", lr=0.05),
        "relay": AlgorithmEntry(
            Relay, "Relay sums of models along a tree", lr=0.04, momentum=0.9, schedule="cosine", warmup=0.05
        ),
        "dpa": AlgorithmEntry(
            DPA, "Average a fast sequence", traffic="2", momentum=0.95, momentum_option="beta1", **_HELD_AFTER_WARM_UP
        ),
        "dpa-1g": AlgorithmEntry(
            DPA1G, "`dpa` with one exchange a step", momentum=0.95, momentum_option="beta1", **_HELD_AFTER_WARM_UP
        ),
        "push-sum": AlgorithmEntry(PushSum, "`dsgd` for any directed graph"),
        "choco": AlgorithmEntry(Choco, "Gossip with compressed messages", traffic="under 1"),
        "all-reduce": AlgorithmEntry(
            AllReduce, "The exact average of the models", traffic="2(N−1)/N per node", momentum=0.9
        ),
        "gradient-all-reduce": AlgorithmEntry(
            GradientAllReduce,
            "The pooled gradient, by any route",
            traffic="2(N−1)/N per node",
            momentum=0.9,
            like_pooled=True,
        ),
        "local": _in_rounds(Local, "Train alone", 1, lr=0.02, traffic="0"),
        "fedavg": _in_rounds(FedAvg, "A server averages the clients' models", 20, lr=0.03),
        "fedprox": _in_rounds(FedProx, "`fedavg` with a pull towards the server's model", 20, lr=0.03),
        # Plain SGD, as in the paper. With momentum or at twice this rate, some runs on skewed data diverge.
        "scaffold": replace(
            _in_rounds(Scaffold, "`fedavg` without the clients' drift", 20, lr=0.05, traffic="2 a round"), momentum=0.0
        ),
        "fedopt": _in_rounds(FedOpt, "`fedavg` with an optimizer on the server", 20, lr=0.03),
        "diloco": _in_rounds(DiLoCo, "Long rounds with outer Nesterov momentum", 100, lr=0.02),
        "noloco": _in_rounds(NoLoCo, "`diloco` in random pairs, with no server", 50, lr=0.02),
    },
    aliases={"allreduce": "all-reduce", "relaysgd": "relay"},
)


def algorithm_entry(algorithm: str) -> AlgorithmEntry:
    """The entry for a name, or a plain one for an import path. Options after a colon are skipped."""
    name, _ = split_options(algorithm)
    if name in ALGORITHMS or not ("." in name or ":" in name):
        return ALGORITHMS[name]
    rule = import_object(name, "algorithm")
    if not (isinstance(rule, type) and issubclass(rule, Algorithm)):
        raise UsageError(f"{name} is not an update rule. Derive it from {__package__}.Algorithm.")
    return next((entry for entry in ALGORITHMS.values() if entry.rule is rule), AlgorithmEntry(rule))


def build_algorithm(algorithm: str | Algorithm, **options: Any) -> Algorithm:
    """Build a rule from a name or an import path, or pass a built one through. Options that are None are skipped.

    Options may also follow the name after a colon, and those win:

    >>> build_algorithm("dsgd:overlap=true").overlap
    True
    """
    options = {key: value for key, value in options.items() if value is not None}
    if isinstance(algorithm, Algorithm):
        if options:
            raise UsageError(f"The rule {algorithm.name!r} is already built. Pass {', '.join(options)} to its class.")
        return algorithm
    if not isinstance(algorithm, str):
        raise UsageError(f"algorithm must be a name such as 'dsgd' or an instance such as GUT(), not {algorithm!r}.")
    name, inline = split_options(algorithm)
    rule = algorithm_entry(name).rule
    options |= inline
    refuse_unknown_options(options, option_names(rule), f"The rule {name!r}")
    try:
        return rule(**options)
    except TypeError as error:
        raise UsageError(f"Cannot build the rule {name!r}: {error}. Give options as {name}:key=value.") from None
