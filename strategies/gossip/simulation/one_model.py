"""Nodes that are equal hold one set of weights and one gradient, until something sets them apart."""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor
from typing_extensions import override

from litflock.strategies.gossip.site.copy_on_write import lazy_copy
from litflock.strategies.gossip.site.entries import Entry, same_bits
from litflock.strategies.gossip.site.layout import Layout
from litflock.strategies.gossip.site.tensors import NodeTensors, Showing
from litflock.strategies.gossip.site.torch_internals import address_of


class OneModelTensors(NodeTensors):
    """The trained parameters stay in the module's own memory, whichever slot is on show, and one row mirrors them.

    What is written to them between turns holds for the model. A write in a node's turn is that node's own, so all
    nodes then get a row each, for good. The one gradient is the weighted mean of the nodes'.
    """

    def __init__(self, layout: Layout, count: int, stages_first: bool = True) -> None:
        self.is_one_model = count > 1 and bool(layout.exchanged)
        #: Called with the reason, when the nodes get their own rows.
        self.on_separation: Callable[[str], None] = lambda reason: None
        self._has_earlier_gradient = False
        #: The slot whose backward pass is adding to the one gradient.
        self._adding: int | None = None
        #: The module's memory, the parts of the row that mirror it, and lazy copies that it leaves when written to.
        self._memory: list[Tensor] = []
        self._mirror: list[Tensor] = []
        self._marks: list[Tensor] | None = None
        self._mirrored_version: int | None = None
        #: The model's row and the average's, while they are being averaged with other processes'.
        self._pair: Tensor | None = None
        super().__init__(layout, count, stages_first)

    def separate(self, reason: str) -> None:
        """Give each slot its own row."""
        self.synchronize()
        if self.is_one_model:
            self._separate(reason)

    @property
    def shows_gradients(self) -> bool:
        return self._adding is not None or self._grads_of is not None

    def begin_step(self) -> None:
        """Until the next `synchronize`, the module shows the model with its gradient, and may change both."""
        self._join_gradients()
        self.show(0, with_grads=True, common=True)
        # With no lazy copy left, a write need not move the weights.
        self._marks = None

    # Weights

    @override
    def synchronize(self) -> None:
        super().synchronize()
        if not self.is_one_model or self._shown is None or self._is_as_marked():
            return
        if self._is_in_turn and not torch.stack(list(map(same_bits, self._memory, self._mirror))).all():
            self._separate("a node has written to the trained weights")
        else:
            torch._foreach_copy_(self._mirror, self._memory)
            self._marks = list(map(lazy_copy, self._memory))

    @override
    def release(self) -> None:
        self.synchronize()
        super().release()
        self._memory, self._mirror, self._marks = [], [], None

    @override
    def is_as_staged(self) -> Tensor:
        self.synchronize()
        return torch.ones((), dtype=torch.bool, device="cpu") if self.is_one_model else super().is_as_staged()

    @override
    def differing(self) -> dict[str, Tensor]:
        tables = super().differing()
        if self.is_one_model:
            self._pair = tables[""] = self._flat.repeat(2, 1)
        return tables

    @override
    def restage(self) -> None:
        if (pair := self._pair) is not None:
            self._pair = None
            self._flat[0] = pair[0]
            if not same_bits(pair[0], pair[1]):
                self.separate("the nodes of other processes differ")
                self._flat[-1] = pair[1]
        super().restage()

    @override
    def load(self, slot: int, tensors: Mapping[str, Tensor]) -> None:
        """The first slot sets the model, and the others are compared with it."""
        trained = {name: tensors[name] for name in self.layout.exchanged.keys() & tensors.keys()}
        self.synchronize()
        if self.is_one_model and slot and trained:
            same = [same_bits(self.stacks[name][0], each.to(self._flat)) for name, each in trained.items()]
            if torch.stack(same).all():
                tensors = {name: each for name, each in tensors.items() if name not in trained}
            else:
                self.separate("the nodes differ")
        super().load(slot, tensors)

    @override
    def load_for_all(self, tensors: Mapping[str, Tensor]) -> None:
        if self.is_one_model:
            self.load(0, {name: each for name, each in tensors.items() if name in self.layout.exchanged})
            tensors = {name: each for name, each in tensors.items() if name not in self.layout.exchanged}
        super().load_for_all(tensors)

    @override
    def change_layout(self, layout: Layout) -> None:
        self.synchronize()
        if self.differ_in(layout.exchanged.values()):
            self.separate("the nodes have written to a parameter that is now trained")
        super().change_layout(layout)

    @override
    def distances(self) -> list[float]:
        return [0.0] * self.count if self.is_one_model else super().distances()

    # The gradient

    @override
    def begin_batch(self, shares: Sequence[float]) -> None:
        total = sum(shares)
        self.shares = [share / total for share in shares]
        self._has_earlier_gradient = any(map(any, self.has_grad))

    @override
    def add_gradients(self, slots: range, gradients: Mapping[str, Tensor | None], skip: Collection[int] = ()) -> None:
        if not self._has_one_gradient:
            super().add_gradients(slots, gradients, skip)
            return
        shares = torch.tensor(self.shares[slots.start : slots.stop], dtype=self.grad.dtype, device="cpu")
        shares = shares.to(self.grad.device, non_blocking=True)
        self.add_mean_gradient(
            {name: torch.tensordot(shares, rows, dims=1) for name, rows in gradients.items() if rows is not None}
        )

    @override
    def split_gradients(self) -> None:
        if self._has_one_gradient:
            self.synchronize()
            self._hold_gradients(self.grad, self.has_grad[0], self.count)

    @override
    def gradient_of(self, slot: int) -> tuple[Tensor, list[bool]]:
        return super().gradient_of(0 if self._has_one_gradient else slot)

    @override
    def load_gradient(self, slot: int, gradient: Tensor | None, has_grad: Sequence[bool]) -> None:
        if slot and self._has_one_gradient:
            if gradient is None and not any(self.has_grad[0]):
                return
            if (
                gradient is not None
                and has_grad == self.has_grad[0]
                and same_bits(gradient.to(self.grad), self.grad[0])
            ):
                return
            self.split_gradients()
        super().load_gradient(slot, gradient, has_grad)

    @property
    def _has_one_gradient(self) -> bool:
        return self.is_one_model and len(self.grad) < self.count

    @override
    def _show_gradients(self, slot: int) -> None:
        if self._has_one_gradient and self._is_in_turn:
            if not self._has_earlier_gradient:
                self._adding = slot
                return
            # The step may clear or read what its node has accumulated.
            self.split_gradients()
        super()._show_gradients(slot)

    @override
    def _collect_gradients(self) -> None:
        if (slot := self._adding) is None:
            super()._collect_gradients()
            return
        self._adding = None
        own = {name: each for name, each in self.layout.exchanged.items() if each.grad is not None}
        self.add_mean_gradient({name: each.grad.detach() * self.shares[slot] for name, each in own.items()})  # type: ignore[union-attr]
        for parameter in own.values():
            parameter.grad = None

    def _join_gradients(self) -> None:
        self.synchronize()
        if len(self.grad) > 1:
            self.zero_missing_gradients()
            # Taken from the differences, the mean of equal rows is exact.
            mean = self.grad[0].clone()
            for row, share in zip(self.grad[1:], self.shares[1:], strict=True):
                mean.add_(row - self.grad[0], alpha=share)
            self._hold_gradients(mean[None], list(map(any, zip(*self.has_grad, strict=True))), 1)

    def _hold_gradients(self, gradient: Tensor, has_grad: list[bool], rows: int) -> None:
        with torch.inference_mode(False):
            self.grad = gradient.repeat(rows, 1)
            self.grad_stacks = self._by_name(self.grad)
        self.has_grad = [list(has_grad) for _ in range(rows)]
        self._grad_view_cache = {}

    # The row

    @property
    def _is_in_turn(self) -> bool:
        return not (self._is_read_only or self._writes_are_common)

    def _is_as_marked(self) -> bool:
        return self._marks is not None and list(map(address_of, self._memory)) == list(map(address_of, self._marks))

    def _separate(self, reason: str) -> None:
        """The slot on show keeps what the module holds now."""
        shown = self._shown
        written = None if shown is None else torch.cat([each.reshape(-1) for each in self._memory])
        gradients, has_grad = self.grad, self.has_grad
        self.is_one_model = False
        self._memory, self._mirror, self._marks = [], [], None
        self._allocate(self._flat[0])
        self.grad.copy_(gradients)
        self.has_grad = [list(has_grad[slot % len(has_grad)]) for slot in range(self.count)]
        if shown is not None and written is not None:
            self._flat[shown.slot] = written
            self._stage()
        self.on_separation(reason)

    @override
    def _allocate(self, weights: Tensor) -> None:
        if not self.is_one_model:
            super()._allocate(weights)
            return
        with torch.inference_mode(False):
            self._flat = weights.reshape(1, -1).clone()
            self.grad = torch.zeros_like(self._flat)
        self.set_has_grad(False)
        self._index()

    @override
    def _rows(self) -> tuple[Tensor, Tensor]:
        if not self.is_one_model:
            return super()._rows()
        # Otherwise the module may hold a write that has not reached the row yet.
        if not (self._mirror and self._mirror[0].data_ptr() == self._flat.data_ptr()):
            self._mirrored_version = None
        return self._flat, self._flat.expand(self.count + 1, -1)

    @override
    def _memory_in(self, showing: Showing, entry: Entry) -> Tensor:
        if self.is_one_model and entry.name in self.layout.exchanged:
            return self._staging_memory(entry)
        return super()._memory_in(showing, entry)

    @override
    def _stage(self) -> None:
        if self.is_one_model and self._mirrored_version != self._flat._version:
            assert self._shown is not None
            self._memory = self._shown.memory[: len(self._trained)]
            self._mirror = [rows[0] for rows in self._by_name(self._flat.data).values()]
            self._marks = None
            torch._foreach_copy_(self._memory, self._mirror)
            self._marks = list(map(lazy_copy, self._memory))
            self._mirrored_version = self._flat._version
        super()._stage()
