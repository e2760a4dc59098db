"""Data parallelism for devices of unequal speed."""

from litflock.strategies.balanced.strategy import BalancedDDPStrategy

__all__ = ["BalancedDDPStrategy"]
