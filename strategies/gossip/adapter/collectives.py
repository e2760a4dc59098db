"""The part of the strategy that connects the processes, and answers Lightning's collectives."""

import os
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import LightningModule
from torch import Tensor
from typing_extensions import override

from litflock.common.lightning import PortableDDPStrategy
from litflock.common.registry import Registry
from litflock.strategies.gossip.adapter import internals, refusals
from litflock.strategies.gossip.adapter.rejoining import pass_on_first_rank
from litflock.strategies.gossip.adapter.run import Run
from litflock.strategies.gossip.graphs import Topology
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.group.end import GroupEnd
from litflock.strategies.gossip.net.living.end import LivingEnd, hosts_at
from litflock.strategies.gossip.net.placement import place_nodes
from litflock.strategies.gossip.options import Options

_REDUCTIONS: Registry[Any] = Registry(
    "reduce_op", {"sum": torch.sum, "avg": torch.mean, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
)


class ConnectedStrategy(PortableDDPStrategy):
    """Within a node's turn the world is that node, since processes hold unequal numbers of them."""

    _channel: Channel | None
    #: The current or latest run.
    _run: Run | None
    #: Whether all processes see the same files.
    _shares_disk: bool

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if (channel := self._talking_channel) and not self._module.trainer.interrupted:
            channel.barrier()

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if isinstance(obj, str | os.PathLike) and not self._shares_disk and internals.is_called_by_lightning():
            # Its folders for logs and checkpoints. A path stays at its site, where alone it has a meaning.
            return obj
        return channel.broadcast("user", obj, src or None) if (channel := self._talking_channel) else obj

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if not (self._talking_channel and isinstance(tensor, Tensor)):
            return tensor
        if group is not None:
            return super().reduce(tensor, group, reduce_op)
        name = str(reduce_op or "sum").lower().rpartition(".")[2]
        parts = self.all_gather(tensor)
        is_mean_of_integers = name in ("avg", "mean") and not parts.is_floating_point()
        return _REDUCTIONS[name](parts.double() if is_mean_of_integers else parts, 0).to(tensor.dtype)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        channel = self._talking_channel
        return (min if all else max)(channel.all_gather("control", bool(decision))) if channel else bool(decision)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if not (channel := self._talking_channel):
            return tensor[None]
        return channel.stack("user", tensor) if group is None else super().all_gather(tensor, group, sync_grads)

    def _connect(self, options: Options, graph: Topology) -> Channel:
        """Make the channel, with the end that suits the job."""
        has_faults, trainer = options.presence.has_faults, self._module.trainer
        if self.num_processes * self.num_nodes > 1:
            # A process group ends with its first lost member, and makes all wait for the slowest.
            self.set_world_ranks() if has_faults else self.setup_distributed()
        if self.world_size == 1:
            return Channel.alone(graph.nodes, self.root_device)
        ranks = place_nodes(graph, self.world_size)
        if not has_faults:
            return GroupEnd(self.global_rank, ranks, self.root_device)
        refusals.check_callbacks_without_group(trainer, options.presence.on_failure == "continue")
        reset_seed()
        environment, store = self.cluster_environment, options.process.store
        assert environment is not None
        host, port = store or (environment.main_address, environment.main_port)
        serves = self.global_rank == 0 and not store and os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True"
        timeout, folder = options.process.timeout, trainer.default_root_dir
        hosts = hosts_at(host, port, serves, self.global_rank, self.world_size, timeout, folder)
        pass_on_first_rank(hosts)
        least = options.presence.least_nodes(graph.nodes)
        return LivingEnd(hosts, ranks, self.root_device, least, partial(pass_on_first_rank, hosts))

    @property
    @override
    def is_global_zero(self) -> bool:
        return self._channel.is_first if self._channel else super().is_global_zero

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _talking_channel(self) -> Channel | None:
        """None where there is nobody to talk to."""
        if self._channel is None and self.world_size > 1 and dist.is_initialized():
            # Before the first run, in a group that the user has made.
            return GroupEnd(self.global_rank, np.arange(self.world_size), self.root_device)
        is_in_turn = self._run is not None and self._run.nodes.active is not None
        return self._channel if self._channel and self._channel.size > 1 and not is_in_turn else None
