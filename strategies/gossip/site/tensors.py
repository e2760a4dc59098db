"""Every node's parameters, buffers and gradients, with the module pointed at one node's at a time."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.site.copy_on_write import SharedValue, lazy_copy
from litflock.strategies.gossip.site.entries import Entry, aligned_stack, is_aligned, same_bits
from litflock.strategies.gossip.site.layout import Layout


@dataclass(frozen=True)
class Showing:
    """Where the module's tensors point for one slot: most at the slot's rows, and some at staged copies of them."""

    slot: int
    memory: list[Tensor]
    staged_rows: list[Tensor]
    staged_copies: list[Tensor]


class NodeTensors:
    """One slot per node held, and a last one for the average model.

    The trained parameters are the columns of one flat buffer, with no padding. Frozen parameters and large buffers
    are held once, until a node writes to one. All other buffers are kept per node, but not sent.

    A slot's tensor is staged, that is copied into the module's own memory while it is on show, where its row is not
    aligned, where cuDNN wants an RNN's weights in its own layout, and for the slots that code between turns sees, so
    that saving one of them does not write every node to the file.
    """

    #: Whether all slots have one row of the flat buffer, as only those of a simulation can.
    is_one_model = False

    def __init__(self, layout: Layout, count: int, stages_first: bool = True) -> None:
        self.count = count
        #: Under a shared gradient, how much each slot counts among those of this process. They sum to 1.
        self.shares = [1 / count for _ in range(count)]
        self._stages_first = stages_first
        #: The module's own memory, and other memory to stage in where that does not suit.
        self._plain: dict[str, Tensor] = {}
        self._spare: dict[str, Tensor] = {}
        self._values: dict[str, SharedValue] = {}
        self._shown: Showing | None = None
        self._grads_of: int | None = None
        self._is_read_only = self._writes_are_common = False
        self._staged_version = 0
        #: The tensors that are held once, those of which each slot has a copy, and all that a turn points elsewhere.
        self.shared: dict[str, Tensor] = {}
        self._own: dict[str, Tensor] = {}
        self._moving: list[Entry] = []
        self.stacks: dict[str, Tensor] = {}
        self._lay_out(layout)

    def attach(self) -> None:
        """Take over the module's tensors, on whichever device they are now. They become the average slot."""
        for entry in self._kept.values():
            # Moving a module replaces its buffers.
            entry.tensor = entry.tensor if (current := entry.current()) is None else current
        self.shared = {name: self._kept[name].tensor for name in self.shared}
        self._values = {name: SharedValue(tensor) for name, tensor in self.shared.items()}
        self._plain = {entry.name: entry.tensor.data for entry in self._moving}
        self._move_to({name: plain.device for name, plain in self._plain.items()})
        for name, plain in self._plain.items():
            self.stacks[name][-1] = plain
        self.show(0, common=True)

    def release(self) -> None:
        """Give the module its own memory back, filled with the average slot, and move the nodes to the CPU."""
        if self._shown is not None and self._shown.slot == self.count:
            self.synchronize()
        for entry in self._moving:
            entry.tensor.grad = None
            entry.point_at(self._plain[entry.name].copy_(self.stacks[entry.name][-1]))
        self._shown, self._grads_of, self._values = None, None, {}
        self._move_to(dict.fromkeys(self._plain, torch.device("cpu")))
        self._plain, self._spare = {}, {}
        self._index()

    def show(self, slot: int, with_grads: bool = False, *, read_only: bool = False, common: bool = False) -> None:
        """Point the module at a slot. Run backward first: a graph holds the parameters, not their memory.

        Args:
            read_only: Changes to staged tensors are not taken over, and `is_as_staged` tells of them.
            common: A write to a shared tensor is meant for all nodes.
        """
        self.synchronize()
        if (showing := self._showing(slot)) is not self._shown:
            for entry, memory in zip(self._moving, showing.memory, strict=True):
                entry.tensor.data = memory
            self._shown = showing
            self._stage()
        self._is_read_only, self._writes_are_common = read_only, common
        if with_grads:
            self._show_gradients(slot)

    def synchronize(self) -> None:
        """Make the module and its slot agree. A write to the flat buffer wins over one to a staged copy."""
        if (shown := self._shown) is None:
            return
        for entry, memory in zip(self._moving, shown.memory, strict=True):
            current = entry.current()
            # `p.data = ...` and `self.buffer = ...` assign anew instead of changing in place.
            if current is not entry.tensor or not current.is_set_to(memory):
                memory.copy_(_of_same_shape(entry, current, memory))
                entry.point_at(memory)
        if self._flat._version != self._staged_version:
            self._stage()
        elif shown.staged_rows and not self._is_read_only:
            torch._foreach_copy_(shown.staged_rows, shown.staged_copies)
        self._collect_gradients()
        if written := self._written_shared():
            self._keep_writes(written, shown.slot)

    def is_as_staged(self) -> Tensor:
        """Whether the trained parameters on show still equal their slot's, as one value on their device."""
        assert self._shown is not None
        self.synchronize()
        columns = [memory.reshape(-1) for memory in self._shown.memory[: len(self._trained)]]
        return same_bits(torch.cat(columns or [self._flat[0]]), self._flat[self._shown.slot])

    def differing(self) -> dict[str, Tensor]:
        """All that is kept per slot: the flat buffer, under no name, and the other stacks in the module's order."""
        self.synchronize()
        return {"": self._flat} | {name: self._own[name] for name in self._kept if name in self._own}

    def agree_on(self, prefix: str, among: Collection[str] | None = None, with_average: bool = True) -> bool:
        """Whether the slots' untrained tensors under this prefix are equal. It may wait for a GPU."""
        used = {first for name, first in self.layout.aliases.items() if name.startswith(prefix)}
        names = [name for name in self._own if name in used and (among is None or name in among)]
        stacks = [self._own[name][: self.count + with_average] for name in names]
        return not stacks or bool(torch.stack([same_bits(each, each[:1].expand_as(each)) for each in stacks]).all())

    def own_buffers(self) -> list[Entry]:
        """Those of which each slot has a copy."""
        return [entry for name in self._own if not (entry := self._kept[name]).is_parameter]

    def restage(self) -> None:
        """After a write to what `differing` gave."""
        if self._shown is not None:
            self._stage()

    # Tensors that are held once

    def keep_per_node(self, names: Iterable[str]) -> None:
        """Give each slot its own copy of these tensors."""
        self.synchronize()
        self._split(names)

    def revert_shared_writes(self) -> list[str]:
        """Undo what was written to shared tensors outside a turn, keep those per node from now on, and name them."""
        self._split(written := self._written_shared())
        return written

    def share_again(self) -> None:
        """Hold once whatever may be, now that all slots are equal."""
        self.synchronize()
        for name in [name for name in self._own if self._may_be_shared(self._kept[name])]:
            entry = self._kept[name]
            entry.point_at(self._plain.pop(name).copy_(self._own.pop(name)[0]))
            self.shared[name], self._values[name] = entry.tensor, SharedValue(entry.tensor)
        self._index()

    def set_shared(self, name: str, value: Tensor) -> None:
        if not self._equals_shared(name, value):
            self.shared[name].data.copy_(value)
            self._values[name] = SharedValue(self.shared[name])
            self._index()

    # Whole nodes

    def of(self, slot: int) -> dict[str, Tensor]:
        """The slot's tensors, but for the shared ones."""
        self.synchronize()
        return {name: stack[slot] for name, stack in self.stacks.items() if name not in self.shared}

    def load(self, slot: int, tensors: Mapping[str, Tensor]) -> None:
        self.keep_per_node([name for name in self.shared if not self._equals_shared(name, tensors.get(name))])
        for name in (self.stacks.keys() & tensors.keys()) - self.shared.keys():
            self.stacks[name][slot] = tensors[name]
        self.restage()

    def load_for_all(self, tensors: Mapping[str, Tensor]) -> None:
        self.synchronize()
        for name in self.stacks.keys() & tensors.keys():
            if name in self.shared:
                self.set_shared(name, tensors[name])
            else:
                self.stacks[name][:] = tensors[name]
        self.restage()

    def resize(self, count: int) -> None:
        """Make `count` slots that are all copies of the average slot."""
        self.synchronize()
        self.count = count
        self._own = {name: aligned_stack(stack[-1:], count + 1) for name, stack in self._own.items()}
        self._allocate(self._flat[-1])

    def change_layout(self, layout: Layout) -> None:
        """Between turns. Every slot keeps its values and gradients, and gets the module's of a tensor that is new."""
        self.synchronize()
        values = {entry.tensor: self.stacks[entry.name] for entry in self._moving}
        flags = zip(*self.has_grad, strict=True)
        gradients = dict(zip(self.layout.starts, zip(self.grad_stacks.values(), flags, strict=False), strict=False))
        is_split = len(self.grad) > 1
        self.release()
        self._lay_out(layout)
        self.attach()
        kept = {name: values[entry.tensor] for name, entry in layout.entries.items() if entry.tensor in values}
        differing = {name: rows for name, rows in kept.items() if not _are_alike(rows)}
        self.keep_per_node(differing)
        for name, rows in differing.items():
            self.stacks[name].copy_(rows)
        self.restage()
        if is_split:
            self.split_gradients()
        for index, (name, parameter) in enumerate(layout.exchanged.items()):
            parameter.grad = None
            if parameter in gradients:
                rows, has_grad = gradients[parameter]
                self.grad_stacks[name].copy_(rows)
                for slot, flags_of_slot in enumerate(self.has_grad):
                    flags_of_slot[index] = has_grad[slot % len(has_grad)]

    def differ_in(self, tensors: Iterable[Tensor]) -> bool:
        """Whether the slots have other values of any of these untrained tensors."""
        ids = set(map(id, tensors))
        return not all(_are_alike(rows) for name, rows in self._own.items() if id(self._kept[name].tensor) in ids)

    def distances(self) -> list[float]:
        """Each node's distance from the average slot."""
        return torch.linalg.vector_norm(self.x - self._flat[-1], dim=1).tolist()

    def average_norm(self) -> float:
        return torch.linalg.vector_norm(self._flat[-1]).item()

    # Gradients

    def stacks_at(self, point: Tensor | None) -> dict[str, Tensor]:
        """`stacks`, with the trained parameters taken from `point` [count, D] if that is given."""
        return self.stacks if point is None else {**self.stacks, **self._by_name(point.contiguous())}

    def add_gradients(self, slots: range, gradients: Mapping[str, Tensor | None], skip: Collection[int] = ()) -> None:
        """Add gradients of shape [slots, ...], by parameter name. The rows of slots in `skip` are zero."""
        self._add_rows(slots, gradients, skip)

    def _add_rows(self, slots: range, gradients: Mapping[str, Tensor | None], skip: Collection[int]) -> None:
        for index, name in enumerate(self.layout.exchanged):
            if (gradient := gradients.get(name)) is None:
                continue
            target = self.grad_stacks[name][slots.start : slots.stop]
            empty = [row for row, slot in enumerate(slots) if not self.has_grad[slot][index]]
            if len(empty) == len(slots):
                target.copy_(gradient)
            else:
                for row in empty:
                    target[row].zero_()
                target.add_(gradient)
            for slot in slots:
                self.has_grad[slot][index] |= slot not in skip

    def add_mean_gradient(self, gradients: Mapping[str, Tensor]) -> None:
        """Add one gradient that stands for the weighted mean of all slots'."""
        rows = len(self.grad)
        self._add_rows(range(rows), {name: each.expand(rows, *each.shape) for name, each in gradients.items()}, ())

    def gradient_of(self, slot: int) -> tuple[Tensor, list[bool]]:
        return self.grad[slot], self.has_grad[slot]

    def load_gradient(self, slot: int, gradient: Tensor | None, has_grad: Sequence[bool]) -> None:
        self.has_grad[slot] = list(has_grad) or [False] * len(self._trained)
        if gradient is not None:
            self.grad[slot] = gradient

    @contextmanager
    def lending_gradients(self, slot: int, has_grad: Sequence[Sequence[bool]]) -> Iterator[None]:
        """Put the slot's in `grad` for a while, where they are only looked at."""
        rows, trained = len(self.grad), self._trained
        if rows and has_grad:
            for entry, view, flag in zip(
                trained, self._grad_views(slot % rows), has_grad[slot % len(has_grad)], strict=True
            ):
                entry.tensor.grad = view if flag else None
        try:
            yield
        finally:
            for entry in trained:
                entry.tensor.grad = None

    def begin_batch(self, shares: Sequence[float]) -> None:
        """Under a shared gradient, say how much each slot counts."""

    def split_gradients(self) -> None:
        """Until the optimizer's step, give each slot a gradient of its own."""

    def zero_missing_gradients(self) -> None:
        for slot, flags in enumerate(self.has_grad):
            if not all(flags):
                for view, has_grad in zip(self._grad_views(slot), flags, strict=True):
                    if not has_grad:
                        view.zero_()

    def set_has_grad(self, value: bool) -> None:
        #: Per node and trained parameter, whether it has a gradient. Optimizers skip those that have none.
        self.has_grad = [[value] * len(self._trained) for _ in range(len(self.grad))]

    def _show_gradients(self, slot: int) -> None:
        self._grads_of = slot
        for entry, view, has_grad in zip(self._trained, self._grad_views(slot), self.has_grad[slot], strict=True):
            entry.tensor.grad = view if has_grad else None

    def _collect_gradients(self) -> None:
        if (slot := self._grads_of) is not None:
            self._grads_of = None
            self.has_grad[slot] = [entry.tensor.grad is not None for entry in self._trained]
            for entry, view in zip(self._trained, self._grad_views(slot), strict=True):
                if entry.tensor.grad is not None and entry.tensor.grad.data_ptr() != view.data_ptr():
                    view.copy_(entry.tensor.grad.detach())
                entry.tensor.grad = None

    def _grad_views(self, slot: int) -> list[Tensor]:
        if slot not in self._grad_view_cache:
            self._grad_view_cache[slot] = [stack[slot] for stack in self.grad_stacks.values()]
        return self._grad_view_cache[slot]

    # Layout

    def _lay_out(self, layout: Layout) -> None:
        """Every slot starts as the module is now."""
        self.layout = layout
        self._trained, self._kept = _entries_of(layout)
        self.shared = {name: entry.tensor for name, entry in self._kept.items() if self._may_be_shared(entry)}
        self._own = {
            name: aligned_stack(entry.tensor[None], self.count + 1)
            for name, entry in self._kept.items()
            if name not in self.shared
        }
        columns = [entry.tensor.detach().reshape(-1) for entry in self._trained]
        self._allocate(
            torch.cat(columns or [next(iter(layout.personal_parameters.values()), torch.zeros(0)).new_zeros(0)])
        )

    def _may_be_shared(self, entry: Entry) -> bool:
        return entry.may_be_constant and entry.name not in self.layout.personal_model

    def _allocate(self, weights: Tensor) -> None:
        with torch.inference_mode(False):
            self._flat = weights.expand(self.count + 1, -1).clone(memory_format=torch.contiguous_format)
            self.grad = torch.zeros_like(self._flat[:-1])
        self.set_has_grad(False)
        self._index()

    def _move_to(self, devices: Mapping[str, torch.device]) -> None:
        with torch.inference_mode(False):
            if self._trained:
                device = devices[self._trained[0].name]
                self._flat, self.grad = self._flat.to(device), self.grad.to(device)
            for name, stack in self._own.items():
                if stack.device != devices[name]:
                    self._own[name] = aligned_stack(stack, len(stack), devices[name])
        self._index()

    def _index(self) -> None:
        """Make the views anew, and point the module at them."""
        self._moving = [*self._trained, *(self._kept[name] for name in self._own)]
        with torch.inference_mode(False):
            self.x, by_slot = self._rows()
            common = {n: each.value.expand(self.count + 1, *each.value.shape) for n, each in self._values.items()}
            #: `[count + 1, *shape]` by name. Those of shared tensors repeat one row, and are for reading only.
            self.stacks = {**self._by_name(by_slot), **self._own, **common}
            self.grad_stacks = self._by_name(self.grad)
        self._showings: dict[int, Showing] = {}
        self._grad_view_cache: dict[int, list[Tensor]] = {}
        if self._shown is not None:
            self._shown = self._showing(min(self._shown.slot, self.count))
            for entry, memory in zip(self._moving, self._shown.memory, strict=True):
                entry.point_at(memory)
            self._stage()

    def _rows(self) -> tuple[Tensor, Tensor]:
        """The flat buffer as the rule has it, and with a row for each slot."""
        return self._flat[:-1], self._flat

    def _by_name(self, rows: Tensor) -> dict[str, Tensor]:
        parts = rows.split([entry.tensor.numel() for entry in self._trained], dim=1) if self._trained else ()
        return {e.name: part.view(len(rows), *e.tensor.shape) for e, part in zip(self._trained, parts, strict=True)}

    def _showing(self, slot: int) -> Showing:
        if slot not in self._showings:
            showing = self._showings[slot] = Showing(slot, [], [], [])
            with torch.inference_mode(False):
                showing.memory.extend(self._memory_in(showing, entry) for entry in self._moving)
        return self._showings[slot]

    def _memory_in(self, showing: Showing, entry: Entry) -> Tensor:
        # Through `.data`, staging does not count as a write to the flat buffer.
        memory = row = self.stacks[entry.name].data[showing.slot]
        if self._is_staged(entry, row, showing.slot):
            showing.staged_rows.append(row)
            showing.staged_copies.append(memory := self._staging_memory(entry))
        return memory

    def _is_staged(self, entry: Entry, row: Tensor, slot: int) -> bool:
        if slot == self.count or (row.is_cuda and isinstance(entry.owner, nn.RNNBase) and entry.is_parameter):
            return True
        return entry.name in self.layout.exchanged and ((slot == 0 and self._stages_first) or not is_aligned(row))

    def _staging_memory(self, entry: Entry) -> Tensor:
        plain = self._plain[entry.name]
        if plain.is_cuda and isinstance(entry.owner, nn.RNNBase):
            return plain
        # Another layout would give the staged nodes other rounding than the rest.
        if not (plain.is_contiguous() and is_aligned(plain)) or plain.is_inference():
            spare = torch.empty_like(plain, memory_format=torch.contiguous_format)
            return self._spare.setdefault(entry.name, spare)
        return plain

    def _stage(self) -> None:
        assert self._shown is not None
        if self._shown.staged_rows:
            torch._foreach_copy_(self._shown.staged_copies, self._shown.staged_rows)
        self._staged_version = self._flat._version

    def _equals_shared(self, name: str, value: Tensor | None) -> bool:
        known = self._values[name].value
        return value is None or bool(same_bits(known, value.to(known)))

    def _written_shared(self) -> list[str]:
        written, touched = [], False
        for name, known in self._values.items():
            entry = self._kept[name]
            if (current := entry.current()) is not entry.tensor or known.may_differ_from(current):
                entry.point_at(_of_same_shape(entry, current, known.value).to(known.value))
                if self._equals_shared(name, entry.tensor):
                    self._values[name], touched = SharedValue(entry.tensor), True
                else:
                    written.append(name)
        if touched:
            # The views would keep the earlier memory alive.
            self.stacks.update({n: each.value.expand_as(self.stacks[n]) for n, each in self._values.items()})
        return written

    def _keep_writes(self, names: list[str], slot: int) -> None:
        if self._writes_are_common:
            self._values.update({name: SharedValue(self.shared[name]) for name in names})
            self._index()
        else:
            self._split(names, {name: lazy_copy(self.shared[name]) for name in names}, slot)

    def _split(self, names: Iterable[str], written: Mapping[str, Tensor] | None = None, slot: int = 0) -> None:
        if not (names := [name for name in names if name in self.shared]):
            return
        for name in names:
            value = self._values.pop(name).value
            self._own[name], self._plain[name] = aligned_stack(value[None], self.count + 1), value
            del self.shared[name]
            if written:
                self._own[name][slot] = written[name]
        self._index()


def _entries_of(layout: Layout) -> tuple[list[Entry], dict[str, Entry]]:
    """Those in the flat buffer, and the others."""
    kept = {name: entry for name, entry in layout.entries.items() if name not in layout.exchanged}
    return [layout.entries[name] for name in layout.exchanged], kept


def _are_alike(rows: Tensor) -> bool:
    return not rows.stride(0) or bool(same_bits(rows, rows[:1].expand_as(rows)))


def _of_same_shape(entry: Entry, current: Tensor | None, before: Tensor) -> Tensor:
    if current is None or current.shape != before.shape:
        raise UnsupportedError(f"{entry.name} changed its shape during the run. Keep it in a plain attribute instead.")
    return current.detach()
