"""A device count for each stage, and the step that the planner expects of it."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from litflock.common.errors import UsageError
from litflock.common.formats import write_json
from litflock.strategies.burst.fields import number, stored_fields, whole

PLAN_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class PlannedStage:
    name: str
    parameters: int
    devices: int


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """One step. Device-seconds count a device only while it computes or communicates."""

    step_seconds: float
    device_seconds: float


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What `BurstParallelStrategy` runs. The stages' names and parameter counts tie it to one network.

    Example:
        >>> import torch
        >>> from litflock.strategies.burst import Link, make_plan, profile_network
        >>> profile = profile_network(torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.zeros(1, 4), global_batch=4)
        >>> make_plan(profile, devices=2, global_batch=4, link=Link(bandwidth=1e3, latency=0.0)).stage_devices
        [1]
    """

    network: str
    devices: int
    global_batch: int
    stages: tuple[PlannedStage, ...]
    predicted: Prediction
    data_parallel: Prediction

    def __post_init__(self) -> None:
        if not self.stages:
            raise UsageError("A plan needs at least one stage.")
        for stage in self.stages:
            if not 1 <= stage.devices <= self.devices:
                raise UsageError(f"Stage {stage.name!r} has {stage.devices} devices, not 1 to {self.devices}.")

    @property
    def stage_devices(self) -> list[int]:
        return [stage.devices for stage in self.stages]

    def check_devices(self, devices: int) -> None:
        if devices != self.devices:
            raise UsageError(
                f"The plan is for {self.devices} devices, but this run has {devices}. "
                f"Run on {self.devices}, or plan again with `litflock plan --devices {devices}`."
            )

    def check_network(self, stages: Sequence[tuple[str, int]]) -> None:
        """Refuse a network whose stages, as (name, parameter count), are not the plan's."""
        planned = [(stage.name, stage.parameters) for stage in self.stages]
        for index, pair in enumerate(itertools.zip_longest(planned, stages)):
            if pair[0] != pair[1]:
                theirs, ours = (f"{side[0]} with {side[1]:,} parameters" if side else "missing" for side in pair)
                raise UsageError(
                    f"The plan is for another network ({self.network}): stage {index} is {theirs} there and {ours} "
                    'here. Run `litflock plan` for this network and data set, or use the plan "auto".'
                )

    def save(self, path: str | os.PathLike[str]) -> None:
        write_json(path, {"kind": "plan", **asdict(self)}, version=PLAN_VERSION)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        with stored_fields(path, "plan", PLAN_VERSION) as content:
            return cls.from_fields(content)

    @classmethod
    def from_fields(cls, content: dict[str, Any]) -> "Plan":
        return cls(
            network=str(content["network"]),
            devices=whole(content["devices"], "devices", 1),
            global_batch=whole(content["global_batch"], "global_batch", 1),
            stages=tuple(
                PlannedStage(
                    name=str(stage["name"]),
                    parameters=whole(stage["parameters"], "parameters"),
                    devices=whole(stage["devices"], "a stage's devices", 1),
                )
                for stage in content["stages"]
            ),
            predicted=_prediction(content["predicted"]),
            data_parallel=_prediction(content["data_parallel"]),
        )


def _prediction(content: dict[str, Any]) -> Prediction:
    return Prediction(**{key: number(content[key], key) for key in ("step_seconds", "device_seconds")})


def check_widths(widths: Sequence[int], devices: int) -> None:
    if not widths or not all(isinstance(width, int) and 1 <= width <= devices for width in widths):
        raise UsageError(
            f"Each width must be from 1 to the run's {devices} devices, but the widths are {list(widths)}. "
            "Change them or the number of devices."
        )


def equal_runs(widths: Sequence[int], stages: int) -> list[int]:
    """Each stage's device count, when the stages are cut into one equal run per width."""
    if len(widths) > stages:
        raise UsageError(f"There are {len(widths)} widths, but the network has only {stages} stages. Give fewer.")
    return [widths[index * len(widths) // stages] for index in range(stages)]


def runs(stage_devices: Sequence[int]) -> list[tuple[range, int]]:
    """Neighbouring stages with the same device count, and that count."""
    found, start = [], 0
    for width, members in itertools.groupby(stage_devices):
        stop = start + len(list(members))
        found.append((range(start, stop), width))
        start = stop
    return found
