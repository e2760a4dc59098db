"""Strategies for unequal machines. The import registers their names, as in `Trainer(strategy="gossip")`."""

from litflock.strategies.balanced import BalancedDDPStrategy
from litflock.strategies.burst import BurstParallelStrategy
from litflock.strategies.gossip.algorithms import GUT, Relay
from litflock.strategies.gossip.check import check
from litflock.strategies.gossip.errors import DivergedError, PeerError
from litflock.strategies.gossip.fault_schedule import FaultSchedule
from litflock.strategies.gossip.site.attributes.sharing import shared
from litflock.strategies.gossip.strategy import GossipStrategy

__all__ = [
    "GUT",
    "BalancedDDPStrategy",
    "BurstParallelStrategy",
    "DivergedError",
    "FaultSchedule",
    "GossipStrategy",
    "PeerError",
    "Relay",
    "check",
    "shared",
]
