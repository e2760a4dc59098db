"""The gradients of personal parameters. They lie apart from the flat buffer, where no rule can send them."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from litflock.strategies.gossip.algorithms.local import Clipping


class PersonalGradients:
    """A node finds its own in `grad` during each of its turns, so an optimizer of the module's own can step them."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.parameters = parameters
        self._by_slot: dict[int, dict[str, Tensor]] = {}
        self._shown: int | None = None

    def follow(self, parameters: Mapping[str, Tensor]) -> None:
        """Take those of another layout."""
        self.show(None)
        self.parameters = parameters
        for own in self._by_slot.values():
            for name in own.keys() - parameters.keys():
                del own[name]

    def show(self, slot: int | None) -> None:
        """None is for the time between turns."""
        if not self.parameters or slot == self._shown:
            return
        if self._shown is not None:
            held = self.parameters.items()
            self._by_slot[self._shown] = {name: each.grad for name, each in held if each.grad is not None}
        self._shown, own = slot, {} if slot is None else self._by_slot.get(slot, {})
        for name, parameter in self.parameters.items():
            parameter.grad = own.get(name)

    def of(self, slot: int) -> dict[str, Tensor]:
        """To read or to change, until the next turn."""
        self.show(None)
        return self._by_slot.setdefault(slot, {})

    def add(self, slot: int, name: str, gradient: Tensor) -> None:
        own = self.of(slot)
        own[name] = own[name] + gradient if name in own else gradient

    def drop(self, parameters: Iterable[Tensor], slots: Iterable[int]) -> None:
        if self.parameters:
            ids = set(map(id, parameters))
            for own in map(self.of, slots):
                for name in [name for name in own if id(self.parameters[name]) in ids]:
                    del own[name]

    def pass_on_overflow(self, shared: Tensor) -> None:
        """Spoil a slot's row of the other gradients where one of these is not finite, so that one check serves both."""
        for slot, row in enumerate(shared if self.parameters else ()):
            if gradients := list(self.of(slot).values()):
                row.add_(torch.nn.utils.get_total_norm(gradients, math.inf).to(row) * 0)

    def clip(self, clipping: Clipping, slots: Iterable[int]) -> None:
        """By their own norm. A norm of all gradients would differ between sites, and set the shared layers apart."""
        for gradients in (list(self.of(slot).values()) for slot in slots):
            if gradients and clipping.by_value:
                torch._foreach_clamp_min_(gradients, -clipping.limit)
                torch._foreach_clamp_max_(gradients, clipping.limit)
            elif gradients:
                factor = (clipping.limit / (torch.nn.utils.get_total_norm(gradients) + 1e-6)).clamp(max=1)
                torch._foreach_mul_(gradients, factor)
