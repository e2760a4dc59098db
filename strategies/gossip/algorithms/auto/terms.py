"""The optimizers of `torch.optim` whose step is a mean of gradients, divided by their size or not."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

ADAPTIVE = ("Adam", "AdamW", "NAdam", "RAdam", "Adamax", "RMSprop", "Adagrad")
KNOWN = ("SGD", *ADAPTIVE)
#: In units of the mean delay: how much longer the momentum remembers, and how far it looks ahead.
_MEMORY, _LEAD = 1.0, 0.25


@dataclass(frozen=True, kw_only=True)
class Terms:
    """One parameter group's step, in a form that all the known optimizers share.

        g ← g + l2·x
        m ← m + take·(g − m)
        v ← v + take_square·(g² − v)
        x ← x − shrink·x − rate·(m + lead·(g − m)) / (√(scale·v + floor) + eps)

    SGD has no divisor. m is a mean and not a sum, so that its memory can change while the step's length stays.
    """

    rate: float
    take: float
    lead: float
    #: The share of m that gradients filled before this step. The rest is the 0 that it started from.
    filled: float
    #: How far x moves for a steady gradient that is as large as its divisor.
    reach: float
    l2: float
    shrink: float
    sign: float
    take_square: float = 0.0
    scale: float = 1.0
    floor: float = 0.0
    eps: float = 0.0
    #: For Adamax, the factor by which the largest square fades. For AMSGrad, the share of v that is filled.
    fade: float = 0.0
    peak_share: float = 0.0


def terms_of(kind: str, group: Mapping[str, Any], count: int, delay: Any, is_shared: bool) -> Terms:
    """For step number `count`, from 1. A `delay` in steps damps the oscillations that late gradients excite.

    Where the delay is a tensor [k, 1], so are the terms that follow from it.
    """
    lr = float(group["lr"])
    decay = float(group.get("weight_decay", 0))
    is_adam = "betas" in group
    beta = float(group["betas"][0] if is_adam else group.get("momentum", 0))
    take, lead = _momentum(beta, kind == "NAdam" or group.get("nesterov", False), delay)
    reach = lr if is_adam else lr * (1 - (group.get("dampening", 0) if beta else 0)) / (1 - beta)
    divisor = {} if kind == "SGD" else _divisor(kind, group, count, is_shared)
    if kind == "Adagrad":
        reach /= 1 + (count - 1) * group["lr_decay"]
    elif kind == "RAdam" and (factor := _rectification(float(group["betas"][1]), count)):
        reach *= factor
    elif kind == "RAdam":
        divisor.update(scale=0.0, eps=1.0)
    rate = reach / (1 - (1 - lead) * (1 - take) ** count) if is_adam else reach
    if kind == "NAdam" and not isinstance(delay, Tensor) and not delay:
        of_gradient, of_momentum = _nadam_shares(beta, group["momentum_decay"], count)
        rate, lead = lr * (of_gradient + of_momentum), of_gradient / (of_gradient + of_momentum)
    is_decoupled = kind == "AdamW" or group.get("decoupled_weight_decay", False)
    return Terms(
        rate=rate,
        take=take,
        lead=lead,
        filled=1 - (1 - take) ** (count - 1),
        reach=reach,
        l2=0.0 if is_decoupled else decay,
        shrink=lr * decay if is_decoupled else 0.0,
        sign=-1.0 if group.get("maximize") else 1.0,
        **divisor,
    )


def _divisor(kind: str, group: Mapping[str, Any], count: int, is_shared: bool) -> dict[str, float]:
    eps = group["eps"]
    if kind == "Adagrad":
        return {"take_square": 1 / count, "scale": count, "floor": group["initial_accumulator_value"], "eps": eps}
    beta = float(group["alpha"] if kind == "RMSprop" else group["betas"][1])
    filled = 1 - beta**count
    # The nodes disagree most at the start, which looks like noise. Weighing step t by t² lets that fade.
    least_take = 3 / (count + 2) if is_shared else 0
    return {
        "take_square": max((1 - beta) / filled, least_take),
        "scale": filled if kind == "RMSprop" else 1.0,
        "eps": eps,
        "fade": beta**2 if kind == "Adamax" else 0.0,
        "peak_share": filled if group.get("amsgrad") else 0.0,
    }


def _momentum(beta: float, is_nesterov: bool, delay: Any) -> tuple[Any, Any]:
    """Quasi-hyperbolic momentum (Ma and Yarats, 2019). With no delay it is the optimizer's own.

    Late gradients feed the slow swings of heavy-ball momentum, and looking ahead damps those. Looking ahead and the
    gain both strengthen the step-to-step swings, and a longer memory weakens these again.
    """
    memory = 1 / (1 - beta) + _MEMORY * delay
    if isinstance(delay, Tensor):
        return 1 / memory, (_LEAD * delay).clamp(min=beta * is_nesterov) / (memory - 1).clamp(min=1e-9)
    ahead = max(beta * is_nesterov, _LEAD * delay)
    return 1 / memory, ahead / (memory - 1) if ahead else 0.0


def _rectification(beta: float, count: int) -> float:
    """RAdam's factor (Liu et al., 2020). In its first five steps, which it takes undivided, this is 0."""
    limit = 2 / (1 - beta) - 1
    length = limit - 2 * count * beta**count / (1 - beta**count)
    if length <= 5:
        return 0.0
    return math.sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))


def _nadam_shares(beta: float, decay: float, count: int) -> tuple[float, float]:
    """NAdam's weights for the gradient and the momentum (Dozat, 2016)."""

    def mu(step: int) -> float:
        return beta * (1 - 0.5 * 0.96 ** (step * decay))

    # Each factor is about a half, so the product is 0 after these.
    product = math.prod(map(mu, range(1, min(count, 64) + 1)))
    return (1 - mu(count)) / (1 - product), mu(count + 1) / (1 - product * mu(count + 1))
