"""All the settings of a training run, and what can be said of them without torch or the data."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from typing_extensions import override

from litflock.common.errors import UsageError
from litflock.common.options import split_options
from litflock.common.registry import Registry
from litflock.config.fields import Config, part
from litflock.config.secrets import remember_secrets, without_secrets
from litflock.launching.world import current_world
from litflock.outputs.tracking import TrackingConfig, tracking_part
from litflock.runs import parts
from litflock.runs.burst import BurstConfig, HarvestConfig
from litflock.runs.costs import CostConfig
from litflock.runs.energy import EnergyConfig, PowerSearchConfig
from litflock.runs.folder import RunFolder
from litflock.runs.latency import ProfilingConfig


@dataclass(frozen=True, kw_only=True)
class RunConfig(Config):
    """What `litflock train` is told. `RunConfig().replace(nodes=16, lr=0.05)` sets flags of any part by name."""

    job: parts.JobConfig = part(parts.JobConfig, "The run")
    data: parts.DataConfig = part(parts.DataConfig, "Data")
    loader: parts.LoaderConfig = part(parts.LoaderConfig, "Data")
    split: parts.SplitConfig = part(parts.SplitConfig, "Nodes and their shards", needs="strategy=gossip")
    network: parts.NetworkConfig = part(parts.NetworkConfig, "Network")
    optimization: parts.OptimizerConfig = part(parts.OptimizerConfig, "Optimization")
    gossip: parts.GossipConfig = part(parts.GossipConfig, "Gossip", needs="strategy=gossip")
    resilience: parts.FaultConfig = part(parts.FaultConfig, "Hosts that die, return or lag", needs="strategy=gossip")
    site: parts.SiteConfig = part(parts.SiteConfig, "A site of a roster", needs="strategy=gossip", affects="nothing")
    costs: CostConfig = part(CostConfig, "Modelled time, and the cost of an accuracy", affects="nothing")
    tracking: TrackingConfig = tracking_part()
    energy: EnergyConfig = part(EnergyConfig, "Energy and unequal devices", affects="cost")
    power: PowerSearchConfig = part(PowerSearchConfig, "The power-limit search, which these turn on", affects="cost")
    profiling: ProfilingConfig = part(ProfilingConfig, "Latency", affects="cost", needs="latency")
    burst: BurstConfig = part(BurstConfig, "Burst-parallel training", affects="cost", needs="strategy=burst")
    harvest: HarvestConfig = part(
        HarvestConfig, "Harvesting idle time", affects="cost", needs="background|measure_idle"
    )

    def checked(self) -> "RunConfig":
        """Refuse settings that cannot work together, and fill in the strategy and the folder."""
        job, world = self.job, current_world()
        remember_secrets(self.settings())
        if job.wandb_checkpoints and self.tracking.logger != "wandb":
            raise UsageError("--wandb_checkpoints needs --logger wandb.")
        if job.trainer.get("num_nodes", 1) != 1 and not world.launcher:
            raise UsageError(
                "Start a job on several hosts with torchrun or srun. The flag for gossip nodes is --nodes."
            )
        processes = world.size if world.launcher else job.devices
        plain = "single" if processes == 1 else "ddp"
        strategies = Registry("strategy", dict.fromkeys(parts.STRATEGIES))
        strategy = strategies.canonical(job.strategy or ("gossip" if self.gossip_choices() else plain))
        config = self.replace(strategy=plain if strategy == "gossip" and self.is_pooled_baseline else strategy)
        if job.devices > 1 and (world.launcher == "hosts" or (config.outlives_hosts and not world.launcher)):
            raise UsageError(
                "Here each process is a job of its own. Leave out --devices, and start one for each NODE_RANK."
            )
        if config.outlives_hosts and processes > 1:
            config = config._without_shared_measurements()
        config.check_processes(processes)
        return config.replace(out=job.out or config.default_folder())

    @property
    def outlives_hosts(self) -> bool:
        """Whether the job goes on without a lost host. Its processes then share no process group."""
        return self.job.strategy == "gossip" and self.resilience.on_failure == "continue" and not self.is_site

    @property
    def is_site(self) -> bool:
        return self.job.strategy == "gossip" and self.site.roster is not None

    @property
    def is_one_of_several_jobs(self) -> bool:
        """Whether this host is started again with the same line after a failure, and so goes on with the run."""
        return self.outlives_hosts and current_world().size > 1

    @property
    def may_continue(self) -> bool:
        return self.job.resume or ((self.is_one_of_several_jobs or self.is_site) and not self.job.overwrite)

    @property
    def is_pooled_baseline(self) -> bool:
        return (self.gossip.algorithm or "").lower() == parts.POOLED

    @override
    def why_unused(self, name: str) -> str | None:
        reason = super().why_unused(name)
        if reason and self.is_pooled_baseline and self.flags()[name].needs == "strategy=gossip":
            return None if name in ("algorithm", "nodes") else "with --algorithm pooled"
        return reason

    @override
    def unused(self) -> list[str]:
        messages, settings = super().unused(), self.settings()
        given = {name: value for name, value in settings.items() if value != self.flags()[name].default}
        if self.job.trainer.get("enable_checkpointing") is False:
            idle = given.keys() & {"checkpoint_every", "wandb_checkpoints"}
            messages += [f"This command ignores --{name} with --trainer.enable_checkpointing false." for name in idle]
        for owner, flag_wins in {"dataset": False, "arch": False, "partition": True, "algorithm": True}.items():
            for name, option in split_options(settings[owner] or "")[1].items():
                # A partition's or a data set's seed is its own affair.
                if name != "seed" and given.get(name, option) != option:
                    loser = f"{name}={option} in --{owner}" if flag_wins else f"--{name} {given[name]}"
                    messages.append(f"{name} is set twice, and this command ignores {loser}.")
        return messages

    def _without_shared_measurements(self) -> "RunConfig":
        """These callbacks add up the figures of a fixed set of ranks. Energy is on by default, and so is turned off."""
        given = self.power.settings() | self.harvest.settings() | {"latency": self.profiling.latency}
        if asked := [name for name, value in given.items() if value != self.flags()[name].default]:
            raise UsageError(f"--{asked[0]} needs every host to stay. Leave it out, or use --on_failure stop.")
        return self.replace(energy=False)

    def gossip_choices(self) -> list[str]:
        """The flags that were given of those that ask for gossip, and do not merely tune it."""
        given = self.split.settings() | self.gossip.settings() | self.site.settings()
        return [name for name, value in given.items() if value is not None and self.flags()[name].default is None]

    def check_processes(self, processes: int) -> None:
        strategy, nodes = self.job.strategy, self.split.nodes
        if strategy == "single" and processes > 1:
            raise UsageError(
                f"--strategy single runs in one process, not {processes}. Use --strategy ddp or --devices 1."
            )
        if strategy == "gossip" and nodes is not None and processes > nodes and not self.is_site:
            raise UsageError(
                f"{processes} processes are more than the {nodes} nodes. Lower --devices or raise --nodes."
            )

    def default_folder(self) -> str:
        """Named after the settings. A run that is continued keeps the folder that an earlier release named for it."""
        named = without_secrets([self.data.dataset, self.network.arch, self.gossip.algorithm or parts.DEFAULT_RULE])
        folder = self._folder_named(*named)
        if self.job.resume and not RunFolder(folder).settings.exists():
            rule = self.gossip.algorithm or parts.UNRECORDED_DEFAULT_RULE
            earlier = self._folder_named(self.data.dataset, self.network.arch, rule)
            return earlier if RunFolder(earlier).predates_auto() else folder
        return folder

    def _folder_named(self, dataset: str, arch: str | None, rule: str) -> str:
        job = self.job
        words = [dataset, arch, rule if job.strategy == "gossip" or self.is_pooled_baseline else job.strategy]
        words = [Path(job.recipe).name.removesuffix(".yaml")] if job.recipe else words
        name = "-".join(re.sub(r"[^\w.-]+", "_", word) for word in words if word)
        # A wandb agent starts all its trials with the same flags but those that it tunes.
        trial = f"-{os.environ.get('WANDB_RUN_ID')}" if "WANDB_SWEEP_ID" in os.environ else ""
        return str(Path("runs") / f"{name}-seed{job.seed}{trial}")
