"""The back ends that run the user's own step for many nodes at once."""

from litflock.strategies.gossip.execution.backend import Backend
from litflock.strategies.gossip.execution.fused_forward import FusedForward
from litflock.strategies.gossip.execution.network import Network
from litflock.strategies.gossip.simulation.fusion.interleaved import Interleaved
from litflock.strategies.gossip.simulation.fusion.joint.backend import Joint
from litflock.strategies.gossip.simulation.fusion.vmap.method import VmapMethod


def for_many_nodes(network: Network, insists: bool, needs_turns: bool) -> tuple[FusedForward, list[Backend]]:
    """`needs_turns` says that each node must run the backward pass of its own loss."""
    forward = FusedForward(network, insists, [VmapMethod(network)])
    return forward, [Interleaved(forward)] if needs_turns else [Joint(forward), Interleaved(forward)]
