"""The Lightning strategy: short hooks that hand over to the current run."""

import atexit
import os
import signal
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from litflock.common.errors import UsageError
from litflock.common.events import StrategyEvents
from litflock.common.lightning import is_instance, register_strategy
from litflock.common.options import checked_integer, option_names
from litflock.strategies.gossip import options
from litflock.strategies.gossip.adapter import handover, internals, personal_files, refusals
from litflock.strategies.gossip.adapter.agreement import (
    describe_model,
    describe_training,
    refuse_another_job,
    refuse_another_run,
    refuse_differences,
)
from litflock.strategies.gossip.adapter.disks import share_a_folder
from litflock.strategies.gossip.adapter.ending import show_average_at_the_end
from litflock.strategies.gossip.adapter.finders import SearchingStrategy
from litflock.strategies.gossip.adapter.hooks import install_hooks
from litflock.strategies.gossip.adapter.loaders import Readers, evaluation_loader, is_own_set, training_loader
from litflock.strategies.gossip.adapter.optimizer_modes import switch_modes_per_node
from litflock.strategies.gossip.adapter.own_collectives import hide_process_groups
from litflock.strategies.gossip.adapter.owners import layout_of
from litflock.strategies.gossip.adapter.presence import presence_for
from litflock.strategies.gossip.adapter.privacy.opacus_parts import is_private
from litflock.strategies.gossip.adapter.rejoining import Rejoining, SiteRejoining
from litflock.strategies.gossip.adapter.resuming import share_checkpoint
from litflock.strategies.gossip.adapter.run import Run
from litflock.strategies.gossip.adapter.sites import arrival
from litflock.strategies.gossip.adapter.sites.logs import agree_on_logging
from litflock.strategies.gossip.adapter.sites.records import for_these_sites
from litflock.strategies.gossip.adapter.sites.returning import ReturningLauncher
from litflock.strategies.gossip.adapter.sites.run import SiteRun, install_site
from litflock.strategies.gossip.adapter.sites.terms import describe_site
from litflock.strategies.gossip.adapter.special_layers import shape_lazy_layers
from litflock.strategies.gossip.adapter.training import Fit
from litflock.strategies.gossip.algorithms import ALGORITHMS, Algorithm, build_algorithm
from litflock.strategies.gossip.errors import PeerError
from litflock.strategies.gossip.fault_schedule import FaultSchedule
from litflock.strategies.gossip.graphs import GRAPHS, Topology, build_topology
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.living.end import LivingEnd
from litflock.strategies.gossip.net.living.hosts import HostsEnd, exit_if_missed
from litflock.strategies.gossip.net.living.sites import SiteEnd, roster_graph
from litflock.strategies.gossip.net.placement import place_nodes
from litflock.strategies.gossip.net.traffic import Traffic
from litflock.strategies.gossip.options import ExchangeOptions, Options, PresenceOptions, ProcessOptions
from litflock.strategies.gossip.site.outcome import Outcome
from litflock.strategies.gossip.site.personal import Pattern, Personal
from litflock.strategies.gossip.site.records import section as saved
from litflock.strategies.gossip.site.store import AVERAGE_NODE
from litflock.strategies.gossip.site.streams import Position
from litflock.strategies.gossip.site.switches import set_switches


class GossipStrategy(SearchingStrategy):
    """Trains N nodes on P processes. Each node has its own model and data, and talks only to its neighbours.

    >>> trainer = Trainer(strategy=GossipStrategy(nodes=16, graph="ring"), devices=1)

    The LightningModule needs no change. After `fit` it holds the average of the nodes.

    Args:
        nodes: N. By default one per process. A batch size is per node.
        graph: A name, a networkx graph, a mixing matrix, an edge list or the path of one. By default the graph of the
            checkpoint that is resumed. With none, `"auto"` shares one gradient, and the other rules use a ring.
        algorithm: The update rule: a name, an import path or an `Algorithm`. By default the rule of the checkpoint
            that is resumed, or else `"auto"`.
        final_rounds: Gossip-only rounds after training, validation and the last checkpoint.
        fuse: Run a process's nodes as one network: `"auto"` where that is exact and faster, True or False.
        averaging_rate: γ, which means `W ← I + γ(W − I)`.
        local_steps: Optimizer steps per exchange.
        message_dtype: `"float16"` or `"bfloat16"` halves the traffic.
        mix_buffers: Mix float buffers, such as BatchNorm's statistics, along with the weights.
        log_per_node: Log each node's value too, as `KEY_node0` and so on.
        seed: For the nodes' data order and random numbers. By default that of `seed_everything`, or torch's.
        timeout: Seconds that a process waits for another before the job ends.
        start_method: How Lightning starts the processes. By default `"fork"` in a notebook, else `"popen"`.
        process_group_backend: By default NCCL on GPUs, and gloo on CPUs.
        cluster_environment: By default the one that Lightning detects.
        sharded_checkpoints: Whether the nodes reach the checkpoint one at a time, through a scratch file, so that no
            process needs the memory for all. By default those of several processes do once they exceed 64 MiB.
        participation: The share of the nodes that trains in each round of a federated rule.
        on_failure: With `"continue"`, the job goes on when a host is lost, and the host can rejoin.
        min_nodes: With fewer living nodes than this, such a job stops. By default half of them. The sites of a
            roster wait instead, and by default need a majority.
        max_staleness: How many rounds old a neighbour's message may be before a node waits for a newer one.
        store: `HOST:PORT` of a `litflock store`, at which the hosts meet in place of rank 0.
        faults: A `FaultSchedule` of simulated absences and delays, or its options in one string.
        roster: A folder with the card of every site. This process is then one site, with data and files of its own.
        key: This site's key, as `litflock keygen` wrote it.
        listen: `HOST:PORT` at which to listen, where that is not the card's port, as behind port forwarding.
        personal: Layers that train on their own site's gradient, and never leave it: names, globs or classes.
    """

    strategy_name = "gossip"
    #: Lightning refuses all of DDP's family on Apple silicon, but one process of ours needs no process group.
    runs_on_mps = True

    def __init__(
        self,
        nodes: int | None = None,
        graph: Any = None,
        algorithm: str | Algorithm | None = None,
        final_rounds: int = 0,
        fuse: bool | str = "auto",
        *,
        averaging_rate: float = 1.0,
        local_steps: int = 1,
        message_dtype: str | None = None,
        mix_buffers: bool = False,
        log_per_node: bool = False,
        seed: int | None = None,
        timeout: float | timedelta = 1800.0,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] | None = None,
        process_group_backend: str | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        sharded_checkpoints: bool | None = None,
        participation: float = 1.0,
        on_failure: str = "stop",
        min_nodes: int | None = None,
        max_staleness: int = 0,
        store: str | None = None,
        faults: FaultSchedule | str | None = None,
        roster: str | os.PathLike[str] | None = None,
        key: str | os.PathLike[str] | None = None,
        listen: str | None = None,
        personal: Iterable[Pattern] | Pattern | None = None,
    ) -> None:
        super().__init__(
            start_method=start_method or ("fork" if internals.is_interactive() else "popen"),
            process_group_backend=process_group_backend,
            cluster_environment=cluster_environment,
        )
        self.algorithm = self._given_algorithm = build_algorithm("auto" if algorithm is None else algorithm)
        others = {"nodes": nodes, "graph": graph is not None, "store": store, "faults": faults}
        site = options.site_of(roster, key, listen, min_nodes, others | {"participation": participation != 1})
        if site is not None:
            on_failure, min_nodes = ("continue", 1) if self.algorithm.suits.changing_graph else ("stop", None)
        self._options = Options(
            site=site,
            exchange=ExchangeOptions(
                averaging_rate=averaging_rate,
                local_steps=local_steps,
                message_dtype=options.dtype_of(message_dtype),
                mix_buffers=mix_buffers,
                final_rounds=final_rounds,
            ),
            presence=PresenceOptions(
                participation=participation,
                on_failure=options.on_failure_of(on_failure),
                min_nodes=min_nodes,
                max_staleness=max_staleness,
                faults=FaultSchedule.of(faults),
            ),
            process=ProcessOptions(
                fuse=options.fuse_of(fuse),
                log_per_node=log_per_node,
                seed=seed,
                timeout=options.timeout_of(timeout),
                store=options.address_of(store),
                sharded_checkpoints=sharded_checkpoints,
            ),
        )
        #: The user's choice, and during a run also what its checkpoint or an earlier run has kept personal.
        self._personal = Personal.of(personal)
        self.events = StrategyEvents()
        self.outcome = Outcome()
        self._names_rule, self._names_graph = algorithm is not None, graph is not None
        self._graph = graph if self._names_graph else "ring"
        self._topology = None if nodes is None else build_topology(self._graph, checked_integer("nodes", nodes, 1))
        self._topology = roster_graph(site) if site else self._topology
        #: The checkpoint that this run starts from, until the nodes are set up, or the path at which there was none.
        self._loaded: dict[str, Any] | None = None
        self._missing_checkpoint: Any = None
        self._shares_disk = True
        #: The current or latest run, and the latest `fit`.
        self._run: Run | None = None
        self._fit: Fit | None = None
        self._channel: Channel | None = None
        self._rejoining: Rejoining | None = None
        self._readers: Readers | None = None
        self._patches = ExitStack()
        self._outer_patches = ExitStack()

    # What users read

    @property
    def nodes(self) -> int:
        return self._given_topology().nodes

    @property
    def topology(self) -> Topology:
        """The graph. Once `fit` has begun, it is the one that the rule really talks over."""
        return self._fit.rule.topology if self._fit else self._given_topology()

    @property
    def site_names(self) -> list[str] | None:
        """At a site of a roster, each node's name, once a run has begun."""
        return list(self._channel.names) if isinstance(self._channel, SiteEnd) else None

    @property
    def link_seconds(self) -> float:
        """How long this site's latest run has waited for its links and for other sites."""
        return self._channel.seconds_waited if self._channel else 0.0

    @property
    def shares_gradient(self) -> bool:
        """Whether the latest `fit` summed the gradients, so that all nodes are one model."""
        return self._fit is not None and self._fit.rule.algorithm.pools_gradients

    @property
    def current_node(self) -> int | None:
        """The node whose step or hook is running: -1 for the average model, and None between turns."""
        nodes = self._run.nodes if self._run else None
        return None if nodes is None or nodes.active is None else nodes.numbers[nodes.active]

    @property
    def node_metrics(self) -> dict[str, list[float]]:
        """For each logged key, every node's latest value."""
        return self.outcome.node_metrics

    @property
    def bytes_sent(self) -> list[int]:
        """Per node, over training: what would cross the graph's edges if each node were a machine."""
        return self.outcome.bytes_sent

    @property
    def bytes_sent_final(self) -> list[int]:
        """The same for the final rounds."""
        return self.outcome.bytes_sent_final

    @property
    def bytes_by_tag(self) -> dict[str, int]:
        """All that this process really sent to others in its latest run, by what it was for."""
        return self.outcome.bytes_by_tag

    @property
    def traffic(self) -> Traffic:
        """A record of the messages of training, from which a `LinkModel` works out how long they would take."""
        return Traffic(**self.outcome.traffic)

    @property
    def bytes_sent_by_server(self) -> int:
        """What a server would have sent, under a federated rule."""
        return self.traffic.server_bytes_sent

    @property
    def absences(self) -> list[dict[str, Any]]:
        """Who was away and when, as dicts of `nodes`, `from_step` and `to_step`, which is None until they are back."""
        return self.outcome.absences

    @property
    def fused(self) -> bool:
        """Whether this process's latest training step took the fused path."""
        return self.outcome.fused

    def node_state_dict(self, node: int) -> dict[str, Tensor]:
        """One node's own weights. During a run, or where all nodes together exceed 1 GiB, every rank must call it.

        Another site's come without its personal layers.
        """
        if not (isinstance(node, int) and 0 <= node < self.nodes):
            raise UsageError(f"There is no node {node!r}. The nodes are 0 to {self.nodes - 1}.")
        if not (self._run and self._run.is_attached) and self.outcome.is_whole:
            return self.outcome.state_dict_of(node, self._module)
        run = self._latest_run()
        own = [node] if node in run.channel.held else []
        at_home = () if self._personal.is_one_machine else run.nodes.tensors.layout.personal_aliases
        with run.breaks.taken("node_state_dict"):
            state = run.map(lambda module: {k: v.to("cpu", copy=True) for k, v in module.state_dict().items()}, own)
            sent = [{name: tensor for name, tensor in each.items() if name not in at_home} for each in state]
            found = [*state, *(each for part in run.channel.all_gather("user", sent) for each in part)]
        if not found:
            raise PeerError(f"Node {node} has no weights to give, because its host is away.")
        return found[0]

    def map_nodes(self, function: Callable[[LightningModule], Any]) -> list[Any]:
        """`function(module)` as each of the N nodes, with its weights and attributes. Every rank must call it."""
        run = self._latest_run()
        with run.breaks.taken("map_nodes"):
            return run.channel.by_node("user", run.map(function, run.channel.held))

    def map_average(self, function: Callable[[LightningModule], Any]) -> Any:
        """`function(module)` as the average model. Every rank must call it."""
        run = self._latest_run()
        with run.breaks.taken("map_average"):
            if run.is_attached:
                run.nodes.refresh_average()
            return run.map(function, [AVERAGE_NODE])[0]

    # Set-up

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name, method in {"gossip": None, "gossip_spawn": "spawn", "gossip_notebook": "fork"}.items():
            strategy_registry.register(name, cls, "Training with no server", override=True, start_method=method)

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """Every node evaluates on the whole set, and `process_dataloader` splits the training data."""
        if self._readers is not None and self._readers.trainer.predicting:
            return {"num_replicas": self.world_size, "rank": self.global_rank}
        return {"num_replicas": 1, "rank": 0}

    @override
    def _configure_launcher(self) -> None:
        environment: Any = self.cluster_environment
        # Under torchrun, hosts may run unequal numbers of processes.
        is_elastic = is_instance(environment, TorchElasticEnvironment)
        processes = environment.world_size() if is_elastic else self.num_processes * self.num_nodes
        self._topology = self._topology or build_topology(self._graph, processes)
        self._launcher = internals.launcher_for(self, self._start_method) if processes > 1 else None
        if self._options.site is None:
            self._options.presence.check_job(self.nodes, processes)
        else:
            can_return = self._options.presence.graph_may_change
            self._launcher = ReturningLauncher(self._launcher, can_return)  # type: ignore[assignment]

    @override
    def setup_environment(self) -> None:
        trainer = self._module.trainer
        is_one_machine = self._options.site is None and self.num_nodes == 1
        Strategy.setup_environment(self)
        self._channel = channel = self._connect(self._options, self._given_topology())
        self._personal = Personal(
            self._personal.patterns, is_one_machine=is_one_machine and channel.size == self.num_processes
        )
        self._serve_searches(trainer)
        is_split_by_process = internals.disable_data_parallelism(trainer, self._patches)
        self._loaded = self._missing_checkpoint = None
        if channel.size > 1 and not (self._options.site and trainer.state.fn == "predict"):
            internals.skip_missing_checkpoint(trainer, partial(setattr, self, "_missing_checkpoint"), self._patches)
        if self.num_nodes > 1 and (own := self._trainers_channel):
            self._shares_disk = share_a_folder(trainer.default_root_dir, own) and own.is_admitted
        seed = self._options.process.seed
        seed = channel.broadcast(
            "setup", int(os.getenv("PL_GLOBAL_SEED", torch.initial_seed())) if seed is None else seed
        )
        position = Position(seed=seed)
        if self._fit is not None and trainer.state.fn == "fit":
            # A second fit goes on counting, so that it does not repeat the first one's data order.
            position = replace(self._fit.run.position, epoch_is_over=True)
        self._readers = Readers(
            trainer=trainer,
            channel=channel,
            position=position,
            presence=presence_for(self._options, trainer, channel, position),
            is_split_by_process=is_split_by_process,
        )

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self._channel is not None and self._readers is not None
        refusals.check_module(trainer)
        Strategy.setup(self, trainer)
        channel, self._run = self._channel, None
        channel.open(self._options.process.timeout)
        if trainer.state.fn != "predict":
            shape_lazy_layers(trainer)
        self._personal.check(self._module)
        if self.outcome.personal and self.outcome.belongs_to(self._module):
            self._personal = self._personal.with_names(next(iter(self.outcome.personal.values())))
        if isinstance(channel, LivingEnd):
            channel.allows_overflow = getattr(self.precision_plugin, "scaler", None) is not None
        if isinstance(channel, SiteEnd):
            self._set_up_site(trainer, self._readers, channel)
            return
        if channel.size > 1 and channel.is_admitted:
            refuse_differences(describe_model(trainer), channel)
            share_checkpoint(trainer, channel, self._loaded, self._missing_checkpoint)
        section = self._take_section()
        if trainer.state.fn == "predict":
            self._begin_prediction(self._readers)
            return
        if trainer.state.fn == "fit":
            refusals.check_training(trainer, self.algorithm)
        self._outer_patches = self._patches.pop_all()
        self._begin_run(section)

    def _begin_prediction(self, readers: Readers) -> None:
        if (channel := readers.channel).size == 1:
            return
        layout = layout_of(readers.trainer)
        for name in (name for name in layout.entries if name not in layout.personal):
            channel.copy_from_first("average", layout.entries[name].tensor.data)
        if self._shares_disk and not (readers.is_split_by_process or layout.personal_model):
            internals.split_predictions(readers.trainer, lambda loader: not is_own_set(loader, readers), self._patches)

    @override
    def _begin_run(self, section: dict[str, Any] | None) -> None:
        assert self._readers is not None
        self._run = run = Run(self._readers, self._options, self.outcome, self._patches)
        if run.trainer.state.fn == "fit":
            self._begin_fit(run, section)
        else:
            run.take_nodes(section)
            install_hooks(run, None, self._patches)
        hide_process_groups(lambda: self.current_node is not None, self._patches)

    def _begin_fit(self, run: Run, section: dict[str, Any] | None) -> None:
        previous, self._fit = self._fit, None
        is_private_by_hand = is_private(run.trainer) and not self._module.automatic_optimization
        if not (self._names_graph or section) and self.algorithm.name == "auto" and is_private_by_hand:
            # Its gradient cannot be shared, and a relay's delay would change the length of a step.
            self._topology = build_topology("full", self.nodes)
        fit = Fit(run, self.algorithm, self._given_topology(), self._names_graph, section, self.events)
        rejoining = None
        if isinstance(channel := run.channel, HostsEnd):
            refuse_another_job(fit, channel)
            channel.standing.has_trained, members = True, None
            if not channel.is_admitted:
                members, parcel = channel.join({})
                handover.take_over(run.trainer, parcel)
                section = self._take_section()
            rejoining = Rejoining(fit, channel, members)
        elif channel.size > 1:
            refuse_differences(describe_training(fit), channel)
        self._start(fit, section, previous, rejoining)

    def _set_up_site(self, trainer: Trainer, readers: Readers, channel: SiteEnd) -> None:
        trains, members, is_exact = trainer.state.fn == "fit", None, False
        if trains:
            refusals.check_training(trainer, self.algorithm)
        arrival.prepare(trainer, channel)
        refuse_another_run(describe_site(trainer, self._options, self._given_algorithm), channel)
        if trains:
            agree_on_logging(trainer, channel)
        if channel.is_admitted:
            is_exact = arrival.resume_from_newest(trainer, channel, self._loaded, self._missing_checkpoint)
        elif trains:
            members = arrival.join_run(readers, channel, self._loaded)
        else:
            rank_zero_warn(f"The other sites have begun without {channel.name}, whose scores cover only its own data.")
        section = self._take_section()
        self._run = run = SiteRun(readers, self._options, self.outcome, self._patches)
        if trains:
            previous, self._fit = self._fit, None
            fit = Fit(run, self.algorithm, channel.graph(), False, section, self.events)
            section = section and for_these_sites(section, channel, fit.rule, is_exact)
            self._start(fit, section, previous, SiteRejoining(fit, channel, members))
            install_site(fit, channel, self._patches)
        else:
            run.take_nodes(None)
            install_hooks(run, None, self._patches)
        hide_process_groups(lambda: self.current_node is not None, self._patches)

    def _start(
        self, fit: Fit, section: dict[str, Any] | None, previous: Fit | None, rejoining: Rejoining | None
    ) -> None:
        fit.start_from(section, previous)
        self._fit, self._rejoining = fit, rejoining
        switch_modes_per_node(fit.run.nodes, self._patches)
        show_average_at_the_end(fit, self._patches)
        install_hooks(fit.run, fit, self._patches)
        if rejoining is not None:
            rejoining.install(self._patches)

    @override
    def _setup_model(self, model: Any) -> Any:
        return model

    @override
    def process_dataloader(self, dataloader: object) -> object:
        assert self._readers is not None
        if self._module.trainer.predicting:
            return dataloader
        return (training_loader if self._module.trainer.training else evaluation_loader)(dataloader, self._readers)

    # Steps

    @override
    def on_train_start(self) -> None:
        self._training.begin_training()

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        move = partial(super().batch_to_device, device=device, dataloader_idx=dataloader_idx)
        if (run := self._run) is not None and run.is_attached and self.current_node is None and run.is_per_node(batch):
            if run.trainer.training:
                # This is the first that the strategy hears of a batch.
                if self._rejoining:
                    self._rejoining.begin_batch()
                self._training.round.begin_batch()
            return run.transfer(batch, dataloader_idx, move)
        return move(batch)

    @override
    def training_step(self, batch: Any, *args: Any) -> Any:
        return self._training.training_step(batch, args)

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        if self.current_node is not None:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        if not self._module.automatic_optimization:
            raise UsageError("Under gossip, step the optimizers in training_step or in a batch or epoch hook.")
        loss = closure()
        self._training.round.update(optimizer, closure, **kwargs)
        return loss

    @override
    def validation_step(self, batch: Any, *args: Any) -> Any:
        return self._latest_run().evaluation_step("validation_step", batch, args)

    @override
    def test_step(self, batch: Any, *args: Any) -> Any:
        return self._latest_run().evaluation_step("test_step", batch, args)

    @override
    def on_validation_end(self) -> None:
        self._latest_run().end_evaluation()
        trainer = self._module.trainer
        if isinstance(self._rejoining, SiteRejoining) and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._rejoining.agree_on_stopping()

    on_test_end = on_validation_end

    # Resuming

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        # This comes before `setup`, so the nodes have to wait.
        trainer, section = self._module.trainer, saved.section_of(checkpoint)
        self._loaded = {key: part for key, part in checkpoint.items() if key != saved.SECTION}
        is_site = self._options.site is not None
        if section is not None and trainer.state.fn == "fit":
            saved.check_identity(section, {} if is_site else {"nodes": self.nodes})
            self._follow(section["identity"])
            assert self._readers is not None
            vars(self._readers.position).update(section["position"])
            self._readers.saved_states[:] = checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", [])
            internals.prepare_resume(trainer, checkpoint, self._readers.position.epoch_is_over, self._patches)
        if section is not None and section.get("personal"):
            self._personal = self._personal.with_names(section["personal"])
            if not is_site:
                assert self._channel is not None
                path, held = self._missing_checkpoint or trainer.ckpt_path, self._channel.held
                checkpoint = personal_files.with_own_layers(checkpoint, self._module, held, path, self.checkpoint_io)
                section = checkpoint[saved.SECTION]
        # Otherwise the average is all that is of use.
        suits = trainer.state.fn == "fit" if is_site else section and section["identity"]["nodes"] == self.nodes
        if section is not None and trainer.state.fn != "predict" and suits:
            self._loaded[saved.SECTION] = saved.in_latest_format(section, Path(trainer.ckpt_path or ""))
        super().load_model_state_dict(checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._fit is None:
            super().load_optimizer_state_dict(checkpoint)
        else:
            self._fit.load_optimizers(checkpoint["optimizer_states"])

    def _take_section(self) -> dict[str, Any] | None:
        loaded, self._loaded = self._loaded, None
        return loaded.get(saved.SECTION) if loaded else None

    def _follow(self, identity: Mapping[str, Any]) -> None:
        """Take a checkpoint's rule and graph where the user names none. What cannot be built is refused later."""
        assert self._channel is not None
        if not self._names_rule and identity["algorithm"] in ALGORITHMS:
            name, settings = identity["algorithm"], identity["algorithm_settings"]
            options = option_names(ALGORITHMS[name].rule) or ()
            self.algorithm = build_algorithm(name, **{key: settings[key] for key in options if key in settings})
        if not self._names_graph and identity["graph"] in GRAPHS and self._options.site is None:
            self._topology = build_topology(identity["graph"], self.nodes)
            self._channel.ranks = place_nodes(self._topology, self.world_size)

    # The end

    @override
    def on_train_end(self) -> None:
        self._training.finish(whole_outcome=self._start_method != "popen")

    @override
    def on_exception(self, exception: BaseException) -> None:
        if self._channel is not None:
            self._channel.report_failure(exception)
        if isinstance(self._channel, HostsEnd):
            exit_if_missed(exception)
        if isinstance(exception, PeerError) and self.launcher is not None and self.world_size > 1:
            # A stopped process cannot end itself.
            atexit.register(self.launcher.kill, getattr(signal, "SIGKILL", signal.SIGTERM))

    def leave_run(self, error: BaseException) -> bool:
        """For a site that is about to begin its `fit` again. Returns whether that had got as far as training."""
        if self._channel is not None:
            self._channel.report_failure(error)
        fit, self._fit = self._fit, None
        if fit is not None:
            # It must look as it did when the sites were first compared. The run then tells what has changed since.
            set_switches(self._module, fit.run.nodes.at_start["switches"])
        return fit is not None

    @override
    def teardown(self) -> None:
        try:
            # The parent of forked or spawned workers has no run, and its module has no trainer.
            if (run := self._run) is not None and run.is_attached:
                interrupted = run.trainer.interrupted
                # Only an interrupted run can come here without the other ranks.
                if not interrupted:
                    ending = self._fit if self._fit and self._fit.run is run else run
                    ending.finish(whole_outcome=self._start_method != "popen")
                run.release(interrupted)
        finally:
            self._patches.close()
            self._outer_patches.close()
            if self._channel is not None:
                self._channel.close()
        super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            "_run": None,
            "_fit": None,
            "_channel": None,
            "_rejoining": None,
            "_readers": None,
            "_patches": ExitStack(),
            "_outer_patches": ExitStack(),
        }

    @property
    def _training(self) -> Fit:
        assert self._fit is not None
        return self._fit

    def _given_topology(self) -> Topology:
        if isinstance(self._channel, SiteEnd):
            return self._channel.graph()
        if self._topology is None:
            raise UsageError("The number of nodes is not known yet. Pass `nodes`, or give the strategy to a Trainer.")
        return self._topology

    def _latest_run(self) -> Run:
        if self._run is None:
            raise UsageError("This process holds no nodes. Call fit, validate or test first, and not through spawn.")
        return self._run


register_strategy(GossipStrategy)
