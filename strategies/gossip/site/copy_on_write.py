"""A tensor that all nodes have in common is held once, until one of them writes to it.

torch's copy-on-write storages show every write, also one through `.data` or from inside a kernel, and they keep the
value from before it at no cost in memory.
"""

from collections.abc import Collection, Hashable, Iterator

import torch
from torch import Tensor

from litflock.strategies.gossip.site.torch_internals import address_of, is_only_user_of_storage, lazy_clone


def lazy_copy(tensor: Tensor) -> Tensor:
    """A copy that takes no memory of its own until either tensor is written to, where torch would see each write."""
    with torch.inference_mode(False):
        try:
            return lazy_clone(tensor.detach()) if _can_copy_on_write(tensor) else tensor.detach().clone()
        except RuntimeError:
            # The memory is not torch's own, as that of a mapped file, or the tensor is sparse.
            return tensor.detach().clone()


def place_of(tensor: Tensor) -> Hashable:
    """Tensors of one type in the same place are equal."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return object()
    return address_of(tensor), tensor.storage_offset(), tensor.size(), tensor.stride()


def places_of(dense: Collection[Tensor]) -> Iterator[Hashable]:
    """`place_of` in C loops, for the thousands of tensors in a list of outputs."""
    parts = address_of, Tensor.storage_offset, Tensor.size, Tensor.stride
    return zip(*(map(part, dense) for part in parts), strict=True)


class SharedValue:
    """The value that `live` had when it was last known to hold for all nodes."""

    def __init__(self, live: Tensor) -> None:
        self.value = lazy_copy(live)
        self._place = place_of(self.value)
        if self.may_differ_from(live):
            live.data = lazy_copy(self.value)

    def may_differ_from(self, live: Tensor) -> bool:
        """False is certain. True may also mean that a kernel only asked for the right to write."""
        return place_of(live) != self._place


def _can_copy_on_write(tensor: Tensor) -> bool:
    """A storage has a fixed size once NumPy has a view of it, and if it comes from `torch.load`.

    NumPy writes past torch, and a loaded storage has no allocator to make the copy with. So a tensor that alone uses
    such a storage moves to a new one.
    """
    if not tensor.untyped_storage().resizable() and is_only_user_of_storage(tensor):
        # This raises for the memory of a NumPy array, which its owner may still write to.
        lazy_clone(tensor.detach())
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.detach().clone()
    return tensor.untyped_storage().resizable()
