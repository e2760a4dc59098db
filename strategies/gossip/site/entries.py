"""Where a module keeps its tensors, and how they are laid out for many nodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torchmetrics import Metric

#: Compiled kernels take it for granted that a parameter starts at such an address.
ALIGNMENT = 16
# A buffer of up to this many values is kept per node at once, which costs less than watching it.
_SMALL_BUFFER = 1024
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(eq=False)
class Entry:
    """A parameter or a buffer."""

    name: str
    tensor: Tensor
    owner: nn.Module
    key: str

    @cached_property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, nn.Parameter)

    @property
    def may_be_constant(self) -> bool:
        if self.is_parameter:
            return self.tensor.numel() > 0
        return self.tensor.numel() > _SMALL_BUFFER and not hasattr(self.owner, "track_running_stats")

    def current(self) -> Tensor | None:
        """What the owner holds now, since a buffer can be assigned anew."""
        return self.tensor if self.is_parameter else getattr(self.owner, self.key, self.tensor)

    def point_at(self, memory: Tensor) -> None:
        self.tensor.data = memory
        if self.current() is not self.tensor:
            setattr(self.owner, self.key, self.tensor)


def entries_of(module: nn.Module, prefix: str) -> Iterator[Entry]:
    # A metric's tensors are constants, such as the network inside an FID. Its state lies in attributes.
    if isinstance(module, Metric):
        return
    for key, tensor in (
        *module.named_parameters(recurse=False, remove_duplicate=False),
        *module.named_buffers(recurse=False, remove_duplicate=False),
    ):
        yield Entry(prefix + key, tensor, module, key)
    for key, child in module._modules.items():
        if child is not None:
            yield from entries_of(child, f"{prefix}{key}.")


def is_aligned(tensor: Tensor) -> bool:
    return int(tensor.storage_offset()) * tensor.element_size() % ALIGNMENT == 0


def aligned_stack(values: Tensor, rows: int, device: torch.device | None = None) -> Tensor:
    """`[rows, *shape]` filled with `values`, of which the first dimension is 1 or `rows`. Each row is aligned."""
    shape = values.shape[1:]
    per_line = max(1, ALIGNMENT // values.element_size())
    width = shape.numel() + -shape.numel() % per_line
    with torch.inference_mode(False):
        padded = torch.zeros(rows, width, dtype=values.dtype, device=device or values.device)
        return padded[:, : shape.numel()].view(rows, *shape).copy_(values.detach())


def same_bits(first: Tensor, second: Tensor) -> Tensor:
    """Whether two tensors are identical, NaN included, as one value on their device."""
    if first.is_complex():
        first = torch.view_as_real(first)
        second = torch.view_as_real(second)
    kind = _SAME_WIDTH[first.element_size()]
    first = first.detach().view(kind)
    second = second.detach().view(kind)
    return torch.tensor(torch.equal(first, second), device="cpu") if first.is_cpu else (first == second).all()
