"""The strategy's options in groups, each checked as soon as it is given."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from litflock.common.errors import UsageError
from litflock.common.options import checked_integer, checked_number
from litflock.common.registry import Registry
from litflock.strategies.gossip.fault_schedule import FaultSchedule

MESSAGE_DTYPES = Registry(
    "message_dtype",
    {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16},
    aliases={"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"},
)
_FUSE = Registry(
    "fuse setting",
    {"auto": None, "always": True, "never": False},
    aliases={"true": "always", "on": "always", "false": "never", "off": "never"},
)
_ON_FAILURE = Registry("on_failure setting", dict.fromkeys(["stop", "continue"]))


@dataclass(frozen=True, kw_only=True)
class ExchangeOptions:
    """What the nodes send, and when. All hosts must have the same."""

    averaging_rate: float
    local_steps: int
    message_dtype: torch.dtype | None
    mix_buffers: bool
    final_rounds: int

    def __post_init__(self) -> None:
        checked_number("averaging_rate", self.averaging_rate, 0, 1, ends="(]")
        checked_integer("local_steps", self.local_steps, 1)
        checked_integer("final_rounds", self.final_rounds, 0)


@dataclass(frozen=True, kw_only=True)
class PresenceOptions:
    """Which nodes take part, and how late they may be. All hosts must have the same."""

    participation: float
    on_failure: str
    min_nodes: int | None
    max_staleness: int
    faults: FaultSchedule | None

    def __post_init__(self) -> None:
        checked_number("participation", self.participation, 0, 1, ends="(]")
        checked_integer("max_staleness", self.max_staleness, 0)
        if self.min_nodes is not None and checked_integer("min_nodes", self.min_nodes, 1) and not self.graph_may_change:
            raise UsageError("min_nodes bounds a job that goes on without some nodes. Set on_failure='continue' too.")
        if self.faults and self.faults.late and self.faults.late_steps > self.max_staleness:
            late = self.faults.late_steps
            raise UsageError(f"A node would wait for a message that is {late} rounds late. Set max_staleness={late}.")
        if self.has_faults and self.participation < 1:
            raise UsageError("participation does not work with on_failure='continue', max_staleness or absences.")

    @property
    def graph_may_change(self) -> bool:
        return self.on_failure == "continue" or bool(self.faults and (self.faults.nodes or self.faults.away))

    @property
    def has_faults(self) -> bool:
        return self.graph_may_change or self.max_staleness > 0

    def least_nodes(self, nodes: int) -> int:
        """How far a job of this size may shrink."""
        return (self.min_nodes or max(1, nodes // 2)) if self.graph_may_change else nodes

    def check_job(self, nodes: int, processes: int) -> None:
        if processes > nodes:
            raise UsageError(f"{processes} processes are more than the {nodes} nodes. Use fewer devices.")
        checked_integer("min_nodes", self.min_nodes or 1, 1, nodes)
        if self.faults and processes > 1:
            raise UsageError("faults simulates failures within one process. Use devices=1, or leave faults out.")
        if self.faults and max(self.faults.nodes, default=0) >= nodes:
            raise UsageError(f"faults names node {max(self.faults.nodes)}, but the nodes are 0 to {nodes - 1}.")


@dataclass(frozen=True, kw_only=True)
class ProcessOptions:
    """How one process goes about its work."""

    #: None is "where it is right and pays".
    fuse: bool | None
    log_per_node: bool
    #: The first process's holds for all.
    seed: int | None
    timeout: timedelta
    store: tuple[str, int] | None
    #: None is "where several processes hold much".
    sharded_checkpoints: bool | None

    def __post_init__(self) -> None:
        if not isinstance(self.seed, int | None):
            raise UsageError(f"seed must be a whole number, not {self.seed!r}.")
        if not isinstance(self.sharded_checkpoints, bool | None):
            raise UsageError(f"sharded_checkpoints must be True, False or None, not {self.sharded_checkpoints!r}.")


@dataclass(frozen=True, kw_only=True)
class SiteOptions:
    """This site of a roster."""

    roster: Path
    key: Path
    listen: str | None
    #: None is most of the roster, as it is at the time.
    min_nodes: int | None


@dataclass(frozen=True, kw_only=True)
class Options:
    exchange: ExchangeOptions
    presence: PresenceOptions
    process: ProcessOptions
    site: SiteOptions | None = None

    def __post_init__(self) -> None:
        if self.process.store and not self.presence.has_faults:
            raise UsageError("store is for a job that goes on without some hosts. Set on_failure='continue' too.")
        if self.presence.on_failure == "continue" and self.process.sharded_checkpoints:
            raise UsageError("A host may be lost before it has sent all its nodes. Leave sharded_checkpoints out.")


def site_of(
    roster: Any, key: Any, listen: str | None, min_nodes: int | None, others: dict[str, Any]
) -> SiteOptions | None:
    """`others` has the options that do not go with a roster, and whether each was given."""
    if roster is None:
        if key is not None or listen is not None:
            raise UsageError("key and listen are for a site of a roster. Pass roster, the folder of the sites' cards.")
        return None
    if key is None:
        raise UsageError("A site of a roster needs its key. Pass key, the NAME.key that `litflock keygen` wrote.")
    if given := [name for name, is_given in others.items() if is_given]:
        raise UsageError(f"{given[0]} does not go with a roster, whose cards say who takes part and who is linked.")
    if listen is not None:
        address_of(listen, "listen must be HOST:PORT, such as 0.0.0.0:7443")
    paths = (Path(each).expanduser().absolute() for each in (roster, key))
    least = min_nodes if min_nodes is None else checked_integer("min_nodes", min_nodes, 1)
    return SiteOptions(roster=next(paths), key=next(paths), listen=listen, min_nodes=least)


def fuse_of(fuse: Any) -> bool | None:
    return _FUSE[str(fuse)]


def dtype_of(message_dtype: Any) -> torch.dtype | None:
    return message_dtype and MESSAGE_DTYPES[str(message_dtype).removeprefix("torch.")]


def on_failure_of(on_failure: str) -> str:
    return _ON_FAILURE.canonical(on_failure)


def timeout_of(timeout: float | timedelta) -> timedelta:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return timedelta(seconds=checked_number("timeout", seconds, 0.001))


def address_of(
    address: str | None, rule: str = "store must be HOST:PORT, where `litflock store` runs"
) -> tuple[str, int] | None:
    if address is None:
        return None
    host, _, port = str(address).rpartition(":")
    if not (host and port.isdecimal()):
        raise UsageError(f"{rule}, not {address!r}.")
    return host.strip("[]"), checked_integer(f"The port in {address}", int(port), 1, 65535)
