"""The fastest device count for each stage, by dynamic programming over a cost model.

    T[i, g] = min over h of  T[i-1, h] + transfer(h, g) + compute_i(B / g) + gradient_sync_i(g)

This is the chain case of DeepPool's planner. Unlike the paper, a block with branches is one stage, and a transfer
does not count against a stage's amplification, so that one device is always allowed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from litflock.common.errors import UsageError
from litflock.strategies.burst.fields import number, whole
from litflock.strategies.burst.plan import Plan, PlannedStage, Prediction
from litflock.strategies.burst.profile import Link, Profile

#: Small messages among all devices in each step: batch sizes, targets, the loss, the step's end and Lightning's own.
MESSAGES_PER_STEP = 5


class Span(NamedTuple):
    """A stretch of the step. `kind` is "compute", "sync" or "transfer"."""

    kind: str
    devices: int
    seconds: float


@dataclass(frozen=True)
class CostModel:
    """Seconds for the parts of a step, none of which overlap. Stages are given by their index."""

    profile: Profile
    link: Link
    devices: int
    global_batch: int

    def compute(self, stage: int, width: int) -> float:
        return self.profile.compute_seconds(self.profile.stages[stage], math.ceil(self.global_batch / width))

    def sync(self, stage: int, width: int) -> float:
        """An all-reduce of the gradients, and BatchNorm's statistics."""
        measured = self.profile.stages[stage]
        sent = 2 * (width - 1) / width * measured.gradient_bytes
        return sent / self.link.bandwidth + 2 * measured.batch_norms * self._small_message(width)

    def transfer(self, stage: int, before: int, width: int) -> float:
        """Moving the stage's input from `before` devices to `width`, and its gradient back."""
        if before == width:
            return 0.0
        narrow, wide = sorted((before, width))
        # The busiest link sets the time. Only rank 0 keeps any of its samples.
        samples = self.global_batch * (1 - 1 / wide if narrow == 1 else 1 / narrow)
        one_way = self.link.latency + samples * self.profile.stages[stage].input_bytes / self.link.bandwidth
        # Each run of equal widths sums its gradients in one message, whose latency is counted here.
        return (2 if stage else 1) * one_way + self._small_message(width)

    def spans(self, stage_devices: Sequence[int]) -> list[Span]:
        spans = [Span("sync", self.devices, MESSAGES_PER_STEP * self._small_message(self.devices))]
        before = self.devices  # Every device loads a share of the batch.
        for stage, width in enumerate(stage_devices):
            spans.append(Span("transfer", max(before, width), self.transfer(stage, before, width)))
            spans.append(Span("compute", width, self.compute(stage, width)))
            spans.append(Span("sync", width, self.sync(stage, width)))
            before = width
        return spans

    def predict(self, stage_devices: Sequence[int]) -> Prediction:
        spans = self.spans(stage_devices)
        return Prediction(
            step_seconds=sum(span.seconds for span in spans),
            device_seconds=sum(span.seconds * span.devices for span in spans),
        )

    def data_parallel(self) -> list[int]:
        return [min(self.devices, self.global_batch)] * len(self.profile.stages)

    def _small_message(self, width: int) -> float:
        return self.link.latency * math.log2(width)


def check_request(devices: int, global_batch: int, amplification: float) -> None:
    whole(devices, "devices", 1)
    whole(global_batch, "global_batch", 1)
    if amplification != math.inf:
        number(amplification, "amplification", 1)


def make_plan(
    profile: Profile, *, devices: int, global_batch: int, link: Link | None = None, amplification: float = 2.0
) -> Plan:
    """The fastest plan in which no stage uses over `amplification` times the device-seconds that it needs on one.

    Device counts are powers of two. `link` defaults to the profile's.
    """
    check_request(devices, global_batch, amplification)
    link = link or profile.link
    if link is None:
        raise UsageError("The profile holds no link. Give the bandwidth and the latency.")
    costs = CostModel(profile, link, devices, global_batch)
    stage_devices = _fastest_widths(costs, amplification)
    return Plan(
        network=profile.network,
        devices=devices,
        global_batch=global_batch,
        stages=tuple(
            PlannedStage(name=stage.name, parameters=stage.parameters, devices=width)
            for stage, width in zip(profile.stages, stage_devices, strict=True)
        ),
        predicted=costs.predict(stage_devices),
        data_parallel=costs.predict(costs.data_parallel()),
    )


def _fastest_widths(costs: CostModel, amplification: float) -> list[int]:
    widths = [2**power for power in range(min(costs.devices, costs.global_batch).bit_length())]
    fastest = {costs.devices: 0.0}
    came_from: list[dict[int, int]] = []
    for stage in range(len(costs.profile.stages)):
        previous, fastest = fastest, {}
        came_from.append({})
        for width in widths:
            own = costs.compute(stage, width) + costs.sync(stage, width)
            if width > 1 and width * own > amplification * costs.compute(stage, 1):
                continue
            arrival, before = min((time + costs.transfer(stage, h, width), h) for h, time in previous.items())
            fastest[width] = arrival + own
            came_from[stage][width] = before
    path = [min(fastest, key=fastest.__getitem__)]
    for choices in reversed(came_from[1:]):
        path.append(choices[path[-1]])
    return path[::-1]
