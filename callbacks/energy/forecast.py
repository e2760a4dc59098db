"""What the untried power limits are likely to give, judged from the probes so far.

Log time and log power are each a quadratic in how deeply a limit cuts into the job's peak demand, plus a bump of the
limit's own. That is a Bayesian linear regression. Three things are unknown besides, and each combination of them is a
scenario, weighted by how well it explains the probes: the peak demand, how bumpy the times are, and which probe, if
any, something else slowed down. The priors are a widened fit to the V100 curves of the Zeus authors.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

#: The peak demand over the mean power at the highest limit. A bursty job feels a limit far above its mean.
PEAK_RATIOS = np.array([1.0, 1.2, 1.45, 1.75])
#: How sharply power bends from the demand to the limit.
SHARPNESS = 6.0
#: The standard deviations of a bump in log time, with their odds for a busy GPU and for one that mostly waits.
TIME_BUMPS = np.array([0.005, 0.015, 0.05])
BUSY_ODDS, WAITING_ODDS = np.array([0.2, 0.7, 0.1]), np.array([0.05, 0.5, 0.45])
#: A GPU mostly waits if it draws less than this share of its highest limit.
WAITING_SHARE = 0.4
POWER_BUMP = 0.02
#: The means and the standard deviations of the coefficients of 1, depth and depth squared.
TIME_PRIOR = np.array([0.0, 0.11, 0.78]), np.array([1.0, 0.12, 0.5])
POWER_PRIOR = np.array([0.0, -1.12, 0.0]), np.array([1.0, 0.15, 0.15])
#: The higher the peaks, the rarer they are, and the less a cut changes. These are the powers of the ratio.
TIME_DAMPING, POWER_DAMPING = 1.35, 0.65
#: A disturbed probe: its odds, and the mean and the standard deviation of what it adds to log time.
DISTURBANCE_ODDS, DISTURBANCE, DISTURBANCE_SPREAD = 0.05, 0.14, 0.06
#: A logistic distribution of this slope stands in for the normal one, and has the heavier tails of real data.
_SLOPE = 1.7


@dataclass(frozen=True)
class Forecast:
    """Normal distributions of log time and log power. Each array is [scenarios, untried limits] or broadcasts to it."""

    weights: Floats
    log_time: Floats
    time_spread: Floats
    log_power: Floats
    power_spread: Floats

    def expected_gain(self, log_cost: Floats, to_beat: float, deadline: float, power_share: Floats) -> Floats:
        """For each limit, the share of the cost `to_beat` that a probe is expected to save within the deadline.

        `power_share` is how much of a relative change in power reaches the cost.
        """
        in_time = _below(np.log(deadline) - self.log_time, self.time_spread)
        spread = np.hypot(self.time_spread, power_share * self.power_spread)
        return (self.weights * in_time * _positive_part(np.log(to_beat) - log_cost, spread)).sum(0)


def forecast(
    limits: Sequence[int],
    times: Sequence[float],
    powers: Sequence[float],
    errors: Sequence[float],
    untried: Sequence[int],
    demand: float,
) -> Forecast:
    """From probes at rising `limits`. `demand` is one GPU's mean power at the last, which is the highest limit."""
    count = len(limits)
    cuts = np.logaddexp(0, SHARPNESS * np.log(demand * PEAK_RATIOS[:, None] / [*limits, *untried])) / SHARPNESS
    depths = cuts - cuts[:, count - 1, None]
    terms = depths[..., None] ** np.arange(3)  # [peak ratios, limits, 3]
    noise = np.square(errors)

    # The scenarios' axes are the peak ratio, the bumps, and the disturbed probe, the last of which is none.
    disturbed = np.eye(count + 1, count)
    time_bumps = TIME_BUMPS[:, None, None] ** 2
    time_fit, log_time, time_variance = _regress(
        _damped(terms, TIME_DAMPING),
        TIME_PRIOR,
        np.log(np.divide(times, times[-1])) - DISTURBANCE * disturbed,
        time_bumps + noise + DISTURBANCE_SPREAD**2 * disturbed,
    )
    power_fit, log_power, power_variance = _regress(
        _damped(terms, POWER_DAMPING), POWER_PRIOR, np.log(np.divide(powers, powers[-1])), POWER_BUMP**2 + noise
    )
    bump_odds = WAITING_ODDS if demand < WAITING_SHARE * limits[-1] else BUSY_ODDS
    fit = time_fit + power_fit + np.log(bump_odds[:, None] * np.append([DISTURBANCE_ODDS] * count, 1))
    weights = np.exp(fit - fit.max())

    def by_scenario(values: Floats) -> Floats:
        return np.broadcast_to(values, log_time.shape).reshape(-1, len(untried))

    return Forecast(
        weights=(weights / weights.sum()).reshape(-1, 1),
        log_time=by_scenario(log_time + np.log(times[-1])),
        time_spread=by_scenario(np.sqrt(time_variance + time_bumps)),
        log_power=by_scenario(log_power + np.log(powers[-1])),
        power_spread=by_scenario(np.sqrt(power_variance + POWER_BUMP**2)),
    )


def _damped(terms: Floats, damping: float) -> Floats:
    return (terms / PEAK_RATIOS[:, None, None] ** np.array([0, damping, damping]))[:, None, None]


def _regress(terms: Floats, prior: tuple[Floats, Floats], seen: Floats, noise: Floats) -> tuple[Floats, Floats, Floats]:
    """The log evidence for the first rows of `terms`, and the mean and the variance of the curve at the others."""
    count = seen.shape[-1]
    expected, scaled = terms @ prior[0], terms * prior[1]
    known, unknown = scaled[..., :count, :], scaled[..., count:, :]
    surprise = seen - expected[..., :count]
    weighted = known.swapaxes(-1, -2) / noise[..., None, :]
    precision = np.eye(3) + weighted @ known
    covariance, pull = np.linalg.inv(precision), weighted @ surprise[..., None]
    coefficients = covariance @ pull
    misfit = (surprise**2 / noise + np.log(noise)).sum(-1) - (pull * coefficients).sum((-1, -2))
    evidence = -(misfit + np.linalg.slogdet(precision)[1]) / 2
    mean = expected[..., count:] + (unknown @ coefficients)[..., 0]
    return evidence, mean, (unknown @ covariance * unknown).sum(-1)


def _below(margin: Floats, spread: Floats) -> Floats:
    """The chance that a deviation with this spread is less than `margin`."""
    return (1 + np.tanh(_SLOPE / 2 * margin / spread)) / 2


def _positive_part(mean: Floats, spread: Floats) -> Floats:
    """The mean of max(0, x)."""
    return spread / _SLOPE * np.logaddexp(0, _SLOPE * mean / spread)
