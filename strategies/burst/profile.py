"""What the planner knows about a network and a cluster."""

import bisect
import os
from dataclasses import asdict, dataclass

from litflock.common.errors import UsageError
from litflock.common.formats import write_json
from litflock.strategies.burst.fields import number, stored_fields, whole

PROFILE_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Link:
    """The connection between two devices: `bandwidth` in bytes per second each way, `latency` in seconds.

    Example:
        >>> Link(bandwidth=12.5e9, latency=10e-6).bandwidth * 8 / 1e9  # Gbit/s
        100.0
    """

    bandwidth: float
    latency: float

    def __post_init__(self) -> None:
        number(self.bandwidth, "bandwidth", 1)
        number(self.latency, "latency")


@dataclass(frozen=True, kw_only=True)
class StageProfile:
    name: str
    parameters: int
    gradient_bytes: int
    #: Of one sample.
    input_bytes: int
    #: BatchNorm layers, each of which shares its statistics once forward and once backward.
    batch_norms: int
    #: Forward and backward, at each of the profile's `batches`.
    seconds: tuple[float, ...]
    #: The optimizer's step, which takes the same time at any batch.
    update_seconds: float


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Each stage's measured times, at per-device `batches` in rising order.

    Example:
        >>> import torch
        >>> from litflock.strategies.burst import profile_network
        >>> profile = profile_network(torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.zeros(1, 4), global_batch=4)
        >>> profile.batches
        (1, 2, 4)
    """

    network: str
    hardware: str
    batches: tuple[int, ...]
    stages: tuple[StageProfile, ...]
    link: Link | None = None

    def __post_init__(self) -> None:
        if not self.stages or not self.batches or list(self.batches) != sorted(set(self.batches)):
            raise UsageError("A profile needs at least one stage, and batches in rising order.")
        for stage in self.stages:
            if len(stage.seconds) != len(self.batches):
                raise UsageError(f"Stage {stage.name!r} needs one time for each of the {len(self.batches)} batches.")

    def compute_seconds(self, stage: StageProfile, batch: int) -> float:
        """Interpolated between measured batches, and continued in a straight line beyond the largest."""
        above = bisect.bisect_left(self.batches, batch)
        if above == len(self.batches):
            seconds = stage.seconds[-1] + (batch - self.batches[-1]) * self._seconds_per_sample(stage)
        elif above == 0 or self.batches[above] == batch:
            seconds = stage.seconds[above]
        else:
            share = (batch - self.batches[above - 1]) / (self.batches[above] - self.batches[above - 1])
            seconds = (1 - share) * stage.seconds[above - 1] + share * stage.seconds[above]
        return seconds + stage.update_seconds

    def _seconds_per_sample(self, stage: StageProfile) -> float:
        """What one more sample costs. Much of a wide linear layer's time goes to its weights, whatever the batch."""
        *smaller, (largest, longest) = zip(self.batches, stage.seconds, strict=True)
        slopes = [(longest - seconds) / (largest - batch) for batch, seconds in smaller]
        return max(0.0, min(longest / largest, max(slopes, default=longest)))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_json(path, {"kind": "profile", **asdict(self)}, version=PROFILE_VERSION)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Profile":
        with stored_fields(path, "profile", PROFILE_VERSION) as content:
            counts = ("parameters", "gradient_bytes", "input_bytes", "batch_norms")
            stages = tuple(
                StageProfile(
                    name=str(stage["name"]),
                    seconds=tuple(number(seconds, "seconds") for seconds in stage["seconds"]),
                    update_seconds=number(stage["update_seconds"], "update_seconds"),
                    **{key: whole(stage[key], key) for key in counts},
                )
                for stage in content["stages"]
            )
            link = content.get("link")
            return cls(
                network=str(content["network"]),
                hardware=str(content["hardware"]),
                batches=tuple(whole(batch, "a batch", 1) for batch in content["batches"]),
                stages=stages,
                link=Link(bandwidth=link["bandwidth"], latency=link["latency"]) if link else None,
            )
