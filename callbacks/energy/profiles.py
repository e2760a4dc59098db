"""Power profiles on disk: the callback's, those of `litflock power profile`, and Zeus's own."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from litflock.callbacks.energy.tuning import Probe
from litflock.common.errors import UsageError
from litflock.common.formats import check_version, parse_json, write_json

PROFILE_VERSION = 1
#: What a profile is a profile of. `gpus` maps each model to its count.
SUBJECT_KEYS = ("gpus", "network", "batch_size", "precision", "accumulate_grad_batches")
#: The model of the GPU in Zeus's own file, which names none.
ANY_MODEL = ""


@dataclass(frozen=True)
class Profile:
    """`subject` is empty for Zeus's file. `batch_sizes` has one entry per probe, unless `subject` has the size."""

    subject: dict[str, Any]
    probes: list[Probe]
    batch_sizes: list[int | None]
    idle_watts: float | None = None

    def differences(self, subject: Mapping[str, Any]) -> list[str]:
        """In words, how this is a profile of something other than `subject`."""
        if not self.subject:
            return [] if len(subject["gpus"]) == 1 else ["it has one GPU model, and this job has several"]
        found = [
            f"{key} is {self.subject[key]!r} there and {subject[key]!r} here"
            for key in SUBJECT_KEYS
            if key in self.subject and self.subject[key] != subject[key]
        ]
        if "batch_size" not in self.subject and subject["batch_size"] not in self.batch_sizes:
            found.append(f"it has no measurements for batch_size {subject['batch_size']}")
        return found

    def probes_for(self, subject: Mapping[str, Any]) -> list[Probe]:
        """The measurements that apply to a `subject` with no differences."""
        if not self.subject:
            (model,) = subject["gpus"]
            return [Probe({model: probe.limits[ANY_MODEL]}, probe.energy, probe.time) for probe in self.probes]
        pairs = zip(self.probes, self.batch_sizes, strict=True)
        return [probe for probe, size in pairs if size == subject["batch_size"]]


def probe_rows(probes: Sequence[Probe]) -> list[dict[str, Any]]:
    """Probes as stored. With one GPU model they are rows that Zeus reads too."""
    return [
        {
            **(
                {"power_limit": min(probe.limits.values())}
                if len(probe.limits) == 1
                else {"power_limits": probe.limits}
            ),
            **{"energy": probe.energy, "time": probe.time, "error": probe.error},
        }
        for probe in probes
    ]


def write_profile(path: str | os.PathLike[str], header: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> None:
    write_json(path, {**header, "measurements": rows}, version=PROFILE_VERSION)


def read_profile(path: str | os.PathLike[str]) -> Profile:
    return parse_profile(parse_json(path, "power profile"), f"power profile {path}")


def parse_profile(content: Any, what: str) -> Profile:
    """Check every field of a profile. `what` names it in errors."""
    ours = isinstance(content, dict) and "format_version" in content
    if ours:
        check_version(content, what, version=PROFILE_VERSION)
    try:
        if not isinstance(content, dict) or not isinstance(content.get("measurements"), list):
            raise ValueError("it has no list of measurements")
        if not content["measurements"]:
            raise ValueError("its list of measurements is empty")
        subject = {key: content[key] for key in SUBJECT_KEYS if key in content} if ours else {}
        if ours and not (isinstance(subject.get("gpus"), dict) and subject["gpus"]):
            raise ValueError("it names no GPU")
        rows = content["measurements"]
        probes = [_parse_probe(row, list(subject.get("gpus", [ANY_MODEL]))) for row in rows]
        sizes = [int(_number({**subject, **row}, "batch_size")) if ours else None for row in rows]
        idle = None if content.get("idle_watts") is None else _number(content, "idle_watts", zero=True)
    except ValueError as error:
        raise UsageError(f"The {what} is corrupt: {error}. Delete it to measure again, or name another file.") from None
    return Profile(subject, probes, sizes, idle)


def _parse_probe(row: Any, models: list[str]) -> Probe:
    if not isinstance(row, dict):
        raise ValueError(f"the measurement {row!r:.40} is not an object")
    if len(models) == 1:
        limits = {models[0]: round(_number(row, "power_limit"))}
    else:
        limits = {model: round(_number(row.get("power_limits"), model)) for model in models}
    error = _number(row, "error", zero=True) if "error" in row else 0.0
    return Probe(limits, _number(row, "energy"), _number(row, "time"), error)


def _number(row: Any, key: str, *, zero: bool = False) -> float:
    value = row.get(key) if isinstance(row, dict) else None
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf and (value or zero):
        return value
    raise ValueError(f"{key} is {value!r:.40} where a positive number belongs")
