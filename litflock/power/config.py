"""Settings that the power commands and `litflock train` share."""

import re
from dataclasses import MISSING, dataclass
from typing import Any

from litflock.callbacks.energy.objectives import Objective, make_objective
from litflock.common.errors import UsageError
from litflock.config.fields import Config, flag, part
from litflock.outputs.tracking import TrackingConfig, tracking_part


@dataclass(frozen=True, kw_only=True)
class ObjectiveConfig(Config):
    objective: str | None = flag(
        None, "slowdown (the least energy within --max_slowdown), energy, time, or cost (Zeus's, with --eta_knob)."
    )
    max_slowdown: float | None = flag(None, "By default ZEUS_MAX_SLOWDOWN, or 1.1: 10%% slower.")
    eta_knob: float | None = flag(None, "The weight of energy against time in the cost, 0 to 1.")

    def build(self) -> Objective:
        return make_objective(self.objective, self.max_slowdown, self.eta_knob)


@dataclass(frozen=True, kw_only=True)
class PowerCommandConfig(Config):
    """What the commands that choose a limit have in common."""

    aim: ObjectiveConfig = part(ObjectiveConfig, "Which limit is best")
    out: str = flag(MISSING, "The folder for the results and their picture.")
    overwrite: bool = flag(False, "Replace the results that are already in --out.")
    tracking: TrackingConfig = tracking_part()


@dataclass(frozen=True, kw_only=True)
class ProfileConfig(PowerCommandConfig):
    """Measure a training step's time and energy at each batch size and limit."""

    arch: str = flag(MISSING, "A network's name, or a class's import path, as in `litflock train`.")
    norm: str | None = flag(None, "As in `litflock train`.")
    dataset: str = flag("cifar10", "A name gives the images' shape; an import path, a real batch.")
    data_dir: str | None = flag(None, "For a data module that is given by its import path.")
    precision: str = flag("32-true", "As in Lightning, such as bf16-mixed.")
    gpu: int = flag(0, "Which of the visible GPUs.")
    batch_sizes: list[int] | int | str = flag([16, 32, 64, 128, 256], "As 16,32,64.")
    power_limits: list[int] | int | str | None = flag(None, "Watts, as 200,250. By default up to the one set.")
    pl_step: int = flag(25, "Watts between the limits of the GPU's range.", unless="power_limits")
    warmup_steps: int = flag(10, "Steps left out after each change.")
    profile_steps: int = flag(40, "Steps measured at each limit, at least.")


def numbers(name: str, value: Any) -> Any:
    """`200,250` and a lone `200` as lists. Lists and mappings stay as they are."""
    if not isinstance(value, str | int | float):
        return value
    try:
        return [float(word) if "." in word else int(word) for word in re.split(r"[,\s]+", str(value).strip(" []"))]
    except ValueError:
        raise UsageError(f"--{name} must be numbers with commas between them, not {value!r}.") from None
