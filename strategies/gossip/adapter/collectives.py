"""The part of the strategy that connects the processes, and answers Lightning's collectives."""

import os
from datetime import timedelta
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
from litflock.strategies.gossip.net.living.hosts import Cluster, HostsEnd
from litflock.strategies.gossip.net.living.sites import SiteEnd
from litflock.strategies.gossip.net.placement import place_nodes
from litflock.strategies.gossip.options import Options, SiteOptions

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
        if options.site is not None:
            return self._connect_site(options, options.site)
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
        cluster = Cluster(
            host=host,
            port=port,
            has_store=store is not None,
            least_nodes=options.presence.least_nodes(graph.nodes),
            admits=options.presence.on_failure == "continue",
            timeout=options.process.timeout,
            folder=trainer.default_root_dir,
        )
        channel = HostsEnd(cluster, self.global_rank, ranks, self.root_device)
        channel.on_change = partial(pass_on_first_rank, channel)
        channel.on_change()
        return channel

    def _connect_site(self, options: Options, site: SiteOptions) -> Channel:
        timeout, inside = options.process.timeout, Channel.alone(1, self.root_device)
        if self.num_processes * self.num_nodes > 1:
            # The other processes wait for as long as the first waits for other sites.
            self._timeout = 3 * timeout + timedelta(minutes=5)
            self.setup_distributed()
            inside = GroupEnd(self.global_rank, np.arange(self.world_size), self.root_device)
        if self._module.trainer.state.fn == "predict":
            return inside
        return SiteEnd(site, options.presence.graph_may_change, timeout, inside, self._module.trainer.state.fn == "fit")

    @property
    @override
    def is_global_zero(self) -> bool:
        return self._trainers_channel.is_first if self._trainers_channel else super().is_global_zero

    @property
    def _trainers_channel(self) -> Channel | None:
        """To its Trainer, a site of a roster is the whole world."""
        return self._channel.inside if isinstance(self._channel, SiteEnd) else self._channel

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
        channel = self._trainers_channel
        return channel if channel and channel.size > 1 and not is_in_turn else None
