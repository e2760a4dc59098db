"""The part of the strategy that connects the processes, and answers Lightning's collectives."""

import os
from functools import partial
from typing import Any

from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import LightningModule
from torch import Tensor
from typing_extensions import override

from litflock.common.lightning import PortableDDPStrategy
from litflock.strategies.gossip.adapter import internals, refusals
from litflock.strategies.gossip.adapter.rejoining import pass_on_first_rank
from litflock.strategies.gossip.adapter.run import EvaluationRun
from litflock.strategies.gossip.graphs import Topology
from litflock.strategies.gossip.net.group.end import Peers
from litflock.strategies.gossip.net.living.end import LivingPeers, hosts_at
from litflock.strategies.gossip.net.placement import place_nodes
from litflock.strategies.gossip.options import Settings


class ConnectedStrategy(PortableDDPStrategy):
    """Within a node's turn the world is that node, since processes hold unequal numbers of them."""

    _peers: Peers | None
    #: The current or latest run.
    _run: EvaluationRun | None
    #: Whether all processes see the same files.
    _shares_disk: bool

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._talks and not self._module.trainer.interrupted:
            self._peers.barrier() if self._peers else super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if not self._talks:
            return obj
        if isinstance(obj, str | os.PathLike) and not self._shares_disk and internals.is_called_by_lightning():
            # Its folders for logs and checkpoints. A path stays at its site, where alone it has a meaning.
            return obj
        return self._peers.broadcast(obj, src) if self._peers else super().broadcast(obj, src)

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if not self._talks:
            return tensor
        if isinstance(self._peers, LivingPeers):
            return self._peers.reduce(tensor, reduce_op) if isinstance(tensor, Tensor) else tensor
        reduce = partial(super().reduce, tensor, reduce_op=reduce_op)
        return self._peers.guarded(reduce) if self._peers and group is None else reduce(group=group)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if not (self._talks and isinstance(self._peers, LivingPeers)):
            return super().reduce_boolean_decision(decision, all)
        return (min if all else max)(self._peers.all_gather(bool(decision)))

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if not self._talks:
            return tensor[None]
        if isinstance(self._peers, LivingPeers):
            return self._peers.stacked(tensor)
        gather = partial(super().all_gather, tensor, sync_grads=sync_grads)
        return self._peers.guarded(gather) if self._peers and group is None else gather(group=group)

    def _connect(self, settings: Settings, graph: Topology) -> Peers:
        environment = self.cluster_environment
        if self.num_processes * self.num_nodes > 1:
            # A process group ends with its first lost member, and makes all wait for the slowest.
            self.set_world_ranks() if settings.has_faults else self.setup_distributed()
        ranks = place_nodes(graph, self.world_size)
        if not settings.has_faults or self.world_size == 1:
            return Peers(self.global_rank, ranks, self.root_device)
        assert environment is not None
        refusals.check_callbacks_without_group(self._module.trainer, settings.on_failure == "continue")
        reset_seed()
        host, port = settings.store or (environment.main_address, environment.main_port)
        serves = self.global_rank == 0 and not settings.store and os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True"
        folder = self._module.trainer.default_root_dir
        hosts = hosts_at(host, port, serves, self.global_rank, self.world_size, settings.timeout, folder)
        pass_on_first_rank(hosts)
        least = settings.least_nodes(graph.nodes)
        return LivingPeers(hosts, ranks, self.root_device, least, partial(pass_on_first_rank, hosts))

    @property
    @override
    def is_global_zero(self) -> bool:
        return self._peers.is_first if isinstance(self._peers, LivingPeers) else super().is_global_zero

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _talks(self) -> bool:
        return self.world_size > 1 and (self._run is None or self._run.nodes.active is None)
