"""The strategy's options, checked as soon as they are given."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from litflock.common.errors import UsageError
from litflock.common.options import checked_integer, checked_number
from litflock.common.registry import Registry
from litflock.strategies.gossip.simulation.faults import FaultSchedule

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
class Settings:
    final_rounds: int
    #: None is "where it is right and pays".
    fuse: bool | None
    averaging_rate: float
    local_steps: int
    message_dtype: torch.dtype | None
    mix_buffers: bool
    log_per_node: bool
    seed: int | None
    timeout: timedelta
    #: None is "where several processes hold much".
    sharded_checkpoints: bool | None
    participation: float
    on_failure: str
    min_nodes: int | None
    max_staleness: int
    store: tuple[str, int] | None
    faults: FaultSchedule | None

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

    def __post_init__(self) -> None:
        if self.min_nodes is not None and not self.graph_may_change:
            raise UsageError("min_nodes bounds a job that goes on without some nodes. Set on_failure='continue' too.")
        if self.store and not self.has_faults:
            raise UsageError("store is for a job that goes on without some hosts. Set on_failure='continue' too.")
        if self.faults and self.faults.late and self.faults.late_steps > self.max_staleness:
            late = self.faults.late_steps
            raise UsageError(f"A node would wait for a message that is {late} rounds late. Set max_staleness={late}.")
        if self.has_faults and self.participation < 1:
            raise UsageError("participation does not work with on_failure='continue', max_staleness or absences.")
        if self.on_failure == "continue" and self.sharded_checkpoints:
            raise UsageError("A host may be lost before it has written its part. Leave sharded_checkpoints out.")

    @classmethod
    def checked(cls, *, fuse: Any, message_dtype: Any, timeout: Any, seed: Any, **plain: Any) -> "Settings":
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not isinstance(seed, int | None):
            raise UsageError(f"seed must be a whole number, not {seed!r}.")
        if not isinstance(plain["sharded_checkpoints"], bool | None):
            raise UsageError(f"sharded_checkpoints must be True, False or None, not {plain['sharded_checkpoints']!r}.")
        checked_integer("final_rounds", plain["final_rounds"], 0)
        checked_integer("local_steps", plain["local_steps"], 1)
        checked_number("averaging_rate", plain["averaging_rate"], 0, 1, ends="(]")
        checked_number("participation", plain["participation"], 0, 1, ends="(]")
        checked_integer("max_staleness", plain["max_staleness"], 0)
        if plain["min_nodes"] is not None:
            checked_integer("min_nodes", plain["min_nodes"], 1)
        plain["on_failure"] = _ON_FAILURE.canonical(plain["on_failure"])
        plain["faults"], plain["store"] = FaultSchedule.of(plain["faults"]), _address(plain["store"])
        return cls(
            fuse=_FUSE[str(fuse)],
            message_dtype=message_dtype and MESSAGE_DTYPES[str(message_dtype).removeprefix("torch.")],
            timeout=timedelta(seconds=checked_number("timeout", seconds, 0.001)),
            seed=seed,
            **plain,
        )


def _address(store: str | None) -> tuple[str, int] | None:
    if store is None:
        return None
    host, _, port = str(store).rpartition(":")
    if not (host and port.isdecimal()):
        raise UsageError(f"store must be HOST:PORT, where `litflock store` runs, not {store!r}.")
    return host.strip("[]"), checked_integer("The store's port", int(port), 1, 65535)
