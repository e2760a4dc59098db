"""Update rules: where the gradient is taken, how it is rewritten, what is sent and how it is mixed."""

from litflock.strategies.gossip.algorithms.all_reduce import AllReduce
from litflock.strategies.gossip.algorithms.auto import Auto
from litflock.strategies.gossip.algorithms.base import Algorithm, LocalOptimizer, Setup, Step, Suits
from litflock.strategies.gossip.algorithms.choco import Choco
from litflock.strategies.gossip.algorithms.d2 import D2
from litflock.strategies.gossip.algorithms.dpa import DPA
from litflock.strategies.gossip.algorithms.dpa_1g import DPA1G
from litflock.strategies.gossip.algorithms.dsgd import DSGD
from litflock.strategies.gossip.algorithms.federated import (
    DiLoCo,
    FedAvg,
    FedOpt,
    FedProx,
    Local,
    NoLoCo,
    Scaffold,
    ServerRule,
)
from litflock.strategies.gossip.algorithms.gradient_all_reduce import GradientAllReduce
from litflock.strategies.gossip.algorithms.gradient_tracking import GradientTracking
from litflock.strategies.gossip.algorithms.gut import GUT, QGGUTm
from litflock.strategies.gossip.algorithms.links import Links, UnderWay
from litflock.strategies.gossip.algorithms.momentum_tracking import MomentumTracking
from litflock.strategies.gossip.algorithms.push_sum import PushSum
from litflock.strategies.gossip.algorithms.qg_dsgdm import QGDSGDm
from litflock.strategies.gossip.algorithms.registry import ALGORITHMS, AlgorithmEntry, algorithm_entry, build_algorithm
from litflock.strategies.gossip.algorithms.relay import Relay

__all__ = [
    "ALGORITHMS",
    "D2",
    "DPA",
    "DPA1G",
    "DSGD",
    "GUT",
    "Algorithm",
    "AlgorithmEntry",
    "AllReduce",
    "Auto",
    "Choco",
    "DiLoCo",
    "FedAvg",
    "FedOpt",
    "FedProx",
    "GradientAllReduce",
    "GradientTracking",
    "Links",
    "Local",
    "LocalOptimizer",
    "MomentumTracking",
    "NoLoCo",
    "PushSum",
    "QGDSGDm",
    "QGGUTm",
    "Relay",
    "Scaffold",
    "ServerRule",
    "Setup",
    "Step",
    "Suits",
    "UnderWay",
    "algorithm_entry",
    "build_algorithm",
]
