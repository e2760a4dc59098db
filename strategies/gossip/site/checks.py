"""Conditions that are computed on the device, and read together so that the host waits for it once."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class DeviceChecks:
    def __init__(self) -> None:
        self._unread: list[tuple[Tensor, Callable[[], None]]] = []
        self._has_waited = False

    def require(self, holds: Tensor, otherwise: Callable[[], None]) -> None:
        """Call `otherwise` if the one value of `holds` is false: at once on a CPU, and else at the next `read`."""
        if not holds.is_cpu:
            self._unread.append((holds.reshape(()), otherwise))
        elif not holds:
            otherwise()

    def read(self) -> None:
        if self._unread:
            self._read_with([])

    def read_flags(self, flags: Tensor) -> list[bool]:
        """The values of `flags` [k]. The conditions so far come along, so that this batch needs no other read."""
        if flags.is_cpu:
            return flags.tolist()
        self._has_waited = True
        return self._read_with(flags.unbind())

    def end_batch(self) -> None:
        """Read, unless the host has waited in this batch already. Then the rest comes with the next read."""
        if not self._has_waited:
            self.read()
        self._has_waited = False

    def _read_with(self, flags: Sequence[Tensor]) -> list[bool]:
        unread, self._unread = self._unread, []
        results = torch.stack([*(holds for holds, _ in unread), *flags]).tolist()
        for holds, (_, otherwise) in zip(results, unread, strict=False):
            if not holds:
                otherwise()
        return results[len(unread) :]
