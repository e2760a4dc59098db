"""The back ends that run the user's own step for many nodes at once."""

from litflock.strategies.gossip.execution.backend import Backend
from litflock.strategies.gossip.execution.fused_forward import FusedForward, Method
from litflock.strategies.gossip.execution.fx.method import FxMethod
from litflock.strategies.gossip.execution.network import Network
from litflock.strategies.gossip.simulation.fusion.interleaved import Interleaved
from litflock.strategies.gossip.simulation.fusion.joined import Joined
from litflock.strategies.gossip.simulation.fusion.joint.backend import Joint
from litflock.strategies.gossip.simulation.fusion.repeated import Repeated
from litflock.strategies.gossip.simulation.fusion.vmap.method import VmapMethod


def for_many_nodes(network: Network, insists: bool, needs_turns: bool) -> tuple[FusedForward, list[Backend]]:
    """`needs_turns` says that each node must run the backward pass of its own loss."""
    methods: list[Method] = [Repeated(network), Joined(network), FxMethod(network), VmapMethod(network)]
    forward = FusedForward(network, insists, methods)
    return forward, [Interleaved(forward)] if needs_turns else [Joint(forward), Interleaved(forward)]
