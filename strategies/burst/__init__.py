"""Burst-parallel training: each stage of a network runs on its own number of devices.

After DeepPool (Park, Fried, Kim, Alizadeh and Belay, MLSys 2022).
"""

from litflock.strategies.burst.measure import profile_network
from litflock.strategies.burst.plan import Plan
from litflock.strategies.burst.planner import make_plan
from litflock.strategies.burst.profile import Link, Profile
from litflock.strategies.burst.strategy import BurstParallelStrategy

__all__ = ["BurstParallelStrategy", "Link", "Plan", "Profile", "make_plan", "profile_network"]
