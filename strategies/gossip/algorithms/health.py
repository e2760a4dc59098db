"""Tells when a run has collapsed or its nodes drift apart, and what to try."""

import math
from dataclasses import dataclass

#: Nodes are far apart at this distance from their average, as a share of the average model's norm.
FAR_APART = 0.25
#: Or when their own models score this much less than the average model.
ACCURACY_GAP = 0.15
#: Signs that a healthy start also shows must last this many epochs.
PATIENCE = 3


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A run at the end of an epoch. What was not measured in that epoch is None."""

    #: The root mean square, over nodes, of the distance from the average model.
    distance: float
    #: The average model's norm.
    norm: float
    #: The training loss, as the mean over the epoch and the nodes.
    loss: float | None = None
    #: The mean of the nodes' own validation accuracies, and the average model's, as fractions.
    accuracy: float | None = None
    consensus_accuracy: float | None = None


class HealthCheck:
    """Fed one `Reading` an epoch, it returns each kind of warning once.

    >>> check = HealthCheck("dsgd")
    >>> check.observe(Reading(distance=0.1, norm=10, accuracy=0.8))
    []
    >>> check.observe(Reading(distance=0.1, norm=10, accuracy=0.1))[0][:26]
    'The run has collapsed: the'
    """

    def __init__(self, rule: str, drifts_by_design: bool = False) -> None:
        self._rule = rule
        self._drifts_by_design = drifts_by_design
        self._readings: list[Reading] = []
        self._given: set[str] = set()

    def observe(self, reading: Reading) -> list[str]:
        self._readings.append(reading)
        warnings = []
        for kind, sign, remedy in (
            ("The run has collapsed", self._collapse(), "Try half the learning rate, a longer warm-up"),
            ("The nodes drift apart", self._drift(), "Try a lower learning rate, a better-connected graph"),
        ):
            if sign and kind not in self._given:
                self._given.add(kind)
                last = "fewer local steps and less compression" if self._rule == "auto" else "the rule 'auto'"
                warnings.append(f"{kind}: {sign}. {remedy}, or {last}.")
        return warnings

    def _collapse(self) -> str | None:
        now = self._readings[-1]
        if not all(math.isfinite(value) for value in (now.distance, now.norm, now.loss or 0)):
            return "the weights or the loss are no longer finite"
        accuracies = [each.accuracy for each in self._readings if each.accuracy is not None]
        if accuracies and accuracies[-1] < min(max(accuracies) / 2, max(accuracies) - 0.1):
            return f"the nodes' accuracy fell from {max(accuracies):.1%} to {accuracies[-1]:.1%}"
        # A network whose units have died gives every input one answer, so its accuracy stops moving altogether.
        latest = accuracies[-PATIENCE:]
        is_stuck = len(latest) == PATIENCE and max(latest) - min(latest) < 1e-4 and max(latest) <= 0.5
        if is_stuck and not self._drifts_by_design:
            return f"the nodes' accuracy is stuck at {latest[-1]:.1%}"
        losses = [each.loss for each in self._readings if each.loss is not None]
        if losses and min(losses) > 0 and losses[-1] > max(3 * min(losses), losses[0] / 2):
            return f"the training loss rose from {min(losses):.3g} to {losses[-1]:.3g}"
        return None

    def _drift(self) -> str | None:
        if self._drifts_by_design:
            return None
        shares = [each.distance / each.norm for each in self._readings[-PATIENCE:] if each.norm > 0]
        if shares and shares[-1] > FAR_APART and (shares[-1] > 2 * shares[0] or _lasting(shares, FAR_APART)):
            return f"their distance from the average model is {shares[-1]:.0%} of its norm"
        gaps = [
            each.consensus_accuracy - each.accuracy
            for each in self._readings
            if each.accuracy is not None and each.consensus_accuracy is not None
        ]
        if _lasting(gaps, ACCURACY_GAP):
            return f"their own models score {100 * gaps[-1]:.0f} points less than the average model"
        return None


def _lasting(values: list[float], limit: float) -> bool:
    return len(values) >= PATIENCE and min(values[-PATIENCE:]) > limit
