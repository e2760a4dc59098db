"""Request arrivals: when each batch is due, and a loader that hands batches out at those times."""

from litflock.datamodules.arrivals.pacing import PacedLoader
from litflock.datamodules.arrivals.schedule import Arrivals
from litflock.datamodules.arrivals.trace import read_trace

__all__ = ["Arrivals", "PacedLoader", "read_trace"]
