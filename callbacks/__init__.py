"""Callbacks for energy, latency and idle time. Each loads on first use, so that the mathematics needs no torch."""

from typing import TYPE_CHECKING

from litflock.common.lazy import lazy_names

if TYPE_CHECKING:
    from litflock.callbacks.energy.monitor import EnergyMonitor
    from litflock.callbacks.energy.optimizer import PowerLimitOptimizer
    from litflock.callbacks.harvest.callback import IdleHarvester
    from litflock.callbacks.latency.profiler import LatencyProfiler
    from litflock.callbacks.latency.window import ProfilerWindow

__all__ = ["EnergyMonitor", "IdleHarvester", "LatencyProfiler", "PowerLimitOptimizer", "ProfilerWindow"]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "EnergyMonitor": "energy.monitor",
        "PowerLimitOptimizer": "energy.optimizer",
        "IdleHarvester": "harvest.callback",
        "LatencyProfiler": "latency.profiler",
        "ProfilerWindow": "latency.window",
    },
)
