"""What a job's probes are measurements of, and whether a profile holds measurements of the same."""

import hashlib
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.nn.parameter import is_lazy

from litflock.callbacks.energy import ranks
from litflock.callbacks.energy.control import LimitControl
from litflock.callbacks.energy.profiles import Profile
from litflock.callbacks.energy.tuning import PowerLimits, Probe
from litflock.common.errors import UsageError


def describe_job(trainer: Trainer, module: LightningModule, batch: Any, gpus: Mapping[str, int]) -> dict[str, Any]:
    """The same on all ranks, which all call it. The batch size is the mean over processes."""
    reports = ranks.gather(trainer, [ranks.samples_in(batch, trainer.train_dataloader), _network_name(module)])
    return {
        "gpus": dict(gpus),
        "network": reports[0][1],
        "batch_size": max(1, round(sum(samples for samples, _ in reports) / len(reports))),
        "precision": str(trainer.precision),
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
    }


def _network_name(module: LightningModule) -> str:
    layers = [type(layer).__name__ for layer in module.modules()]
    shapes = [None if is_lazy(parameter) else tuple(parameter.shape) for parameter in module.parameters()]
    return f"{type(module).__name__}-{hashlib.sha256(repr((layers, shapes)).encode()).hexdigest()[:12]}"


def usable_probes(
    profile: Profile, subject: Mapping[str, Any], control: LimitControl, wanted: PowerLimits
) -> tuple[list[Probe], dict[str, list[int]] | None]:
    """The profile's probes, and for a profile that cannot be added to, its limits. `UsageError` if it is foreign."""
    if differences := profile.differences(subject):
        raise UsageError("; ".join(differences))
    probes = profile.probes_for(subject)
    if "batch_size" in profile.subject:
        return probes, None
    ((model, (low, high)),) = control.ranges.items()
    limits = sorted({probe.limits[model] for probe in probes})
    if outside := [watts for watts in limits if not low <= watts <= high]:
        raise UsageError(f"it has the limit {outside[0]} W, and {model} takes {low} to {high} W")
    if model in wanted if isinstance(wanted, dict) else wanted is not None:
        if not (limits := [watts for watts in limits if watts in control.candidates[model]]):
            raise UsageError("it has none of the power_limits")
    elif limits[-1] > (cap := control.caps[model]):
        if cap not in limits:  # the slowdown is relative to it
            raise UsageError(f"it goes above the {cap} W that {model} is set to, and lacks that limit")
        limits = [watts for watts in limits if watts <= cap]
    return probes, {model: limits}
