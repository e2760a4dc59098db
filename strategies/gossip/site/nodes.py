"""Turn by turn, make the one module be each node that this process holds."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.sums import Sums
from litflock.strategies.gossip.site import averaging
from litflock.strategies.gossip.site.checks import DeviceChecks
from litflock.strategies.gossip.site.columns import Columns
from litflock.strategies.gossip.site.entries import same_bits
from litflock.strategies.gossip.site.layout import Layout, Links
from litflock.strategies.gossip.site.optimizers import parameters_of
from litflock.strategies.gossip.site.store import NodeStore, Owners
from litflock.strategies.gossip.site.streams import CPU, Position, borrowed_generators, node_seed, seed_generators

Result = TypeVar("Result")
_AFTER_POOLING = ("before_step", "optimizer_step")


class Nodes(NodeStore):
    """The store, with the turns in which the module acts as each node.

    Between turns the module rests on the first node, and on the average model inside `showing_model` and once training
    is over.
    """

    def __init__(self, owners: Owners, channel: Channel, position: Position, seated: Sequence[int]) -> None:
        super().__init__(owners, channel, seated)
        self.position = position
        self.checks = DeviceChecks()
        #: The way of a shared step's sums.
        self.sums: Sums = channel
        #: For those who keep what follows from the layout or from the module's layers.
        self.on_new_layout: list[Callable[[], None]] = []
        #: The slot whose turn it is.
        self.active: int | None = None
        self._turn_has_grads = False
        self._average_is_fresh = True
        #: Whether a change to the weights between turns is a mistake. Otherwise it is meant for all nodes.
        self.guards_edits = False
        #: Whether such a change has been given to all nodes since training ended.
        self.has_spread_edits = False
        #: Whether all nodes step alike, and so draw the same random numbers from the pooled gradient on.
        self.are_one_model = False
        #: Whether the rule looks at each node's gradient even so.
        self.need_own_gradients = False
        self._rests_on_average = False
        self._accepted: dict[str, Tensor] = {}
        self._shared_count = 0
        #: Whether the user's code that runs once has the model on show, and whether it may not change the weights.
        self._is_showing_model = self._refuses_weights = False
        #: Whether the average slot has the mean of this process's nodes, where it is not fresh.
        self._has_own_mean = False
        #: Whether such code has changed weights in which the nodes differed, as one value on their device.
        self._has_replaced_weights = torch.zeros((), dtype=torch.bool, device="cpu")
        #: Which parameters had a gradient in the latest step, until the next batch.
        self._stepped_on: list[list[bool]] | None = None
        self._note_links()
        self.tensors.attach()
        self.accept_weights()

    def each(
        self,
        call: Callable[[int], Result],
        purpose: str,
        *,
        slots: Iterable[int] | None = None,
        moment: object = None,
        with_grads: bool = False,
    ) -> list[Result]:
        """Run `call(slot)` as each node, on the node's random stream for `purpose` and `moment`."""
        results = []
        with self.taking_turns():
            for slot in range(self.count) if slots is None else slots:
                self.begin_turn(slot, with_grads)
                self.seed(slot, purpose, moment)
                results.append(call(slot))
        return results

    def each_model(self, call: Callable[[int], Any], purpose: str) -> None:
        """`each` with the gradients on show, for code that reads nothing else of a node's. One model runs it once."""
        self.each(call, purpose, with_grads=True)

    def separate(self, reason: str) -> None:
        """From now on the nodes' trained weights may differ."""

    @contextmanager
    def taking_turns(self) -> Iterator[None]:
        """Inside, `begin_turn` may be called. Afterwards the module rests again, and the generators are as before."""
        self.refuse_edits()
        self.attributes.spread_changes()
        try:
            with borrowed_generators(self.channel.device):
                yield
        finally:
            self.active = None
            self._rest()
        # A layer that a node has put in another's place is that node's own.
        self._layers.accept()
        self.attributes.mark_unchanged()
        self.accept_weights()
        if self._rests_on_average and not self._is_showing_model:
            self.refresh_average()

    @contextmanager
    def showing_model(self, with_attributes: bool) -> Iterator[None]:
        """For code that runs once. It sees the average model, and what it changes there holds for every node.

        No other process is needed, so within an epoch that is the average of this process's nodes. Where those differ,
        a change to the weights ends training: `refuse_replaced_weights` raises from then on.
        """
        if self.active is not None or self._is_showing_model or not self.count:
            yield
            return
        self.refuse_edits()
        before = self._rests_on_average, self.guards_edits
        differ = self.guards_edits and not self.are_one_model
        if differ and self.count > 1 and not (self._average_is_fresh or self._has_own_mean):
            self.average_over(Channel.alone(self.count, self.channel.device))
            self._average_is_fresh, self._has_own_mean = False, True
        has_own_mean = self._has_own_mean
        self._rests_on_average |= self._average_is_fresh or has_own_mean
        self._is_showing_model, self._refuses_weights, self.guards_edits = True, differ and self._watches, False
        self.accept_weights()
        self.attributes.rest_on(self.count if with_attributes else 0)
        try:
            yield
            self.refuse_edits()
        finally:
            self.attributes.rest_on(0)
            self._rests_on_average, self.guards_edits = before
            self._is_showing_model = self._refuses_weights = False
            self.accept_weights()
        self._has_own_mean = has_own_mean

    def refuse_replaced_weights(self) -> None:
        self.checks.require(~self._has_replaced_weights, _refuse_edit)

    def clear_gradients(self, stepped: bool) -> None:
        """Those of the parameters that the Trainer's optimizer holds."""
        self._stepped_on = self.tensors.has_grad if stepped else None
        self.tensors.set_has_grad(False)
        self.personal_gradients.drop(parameters_of(self.optimizers.optimizers), range(self.count))

    @contextmanager
    def showing_gradient(self) -> Iterator[None]:
        """At a batch's end, when Lightning would not have cleared it yet."""
        with self.tensors.lending_gradients(self.active or 0, self._lightnings_gradient):
            yield

    @contextmanager
    def discarding_gradients(self) -> Iterator[None]:
        """Around a batch for which Lightning runs no backward pass, and so leaves the one model's gradient as it is."""
        stacks = zip(self.tensors.grad_stacks.items(), self._lightnings_gradient[0], strict=False)
        before = {name: stack[0].clone() for (name, stack), has_grad in stacks if has_grad}
        self.clear_gradients(stepped=False)
        yield
        self.tensors.synchronize()
        self.clear_gradients(stepped=False)
        self.tensors.add_mean_gradient(before)

    @property
    def _lightnings_gradient(self) -> list[list[bool]]:
        """Which parameters would have one. Lightning clears it only before a backward pass or a validation."""
        flags = self.tensors.has_grad
        return flags if any(map(any, flags)) else self._stepped_on or flags

    def begin_turn(self, slot: int, with_grads: bool = False) -> None:
        self.tensors.show(slot, with_grads)
        self.attributes.show(slot)
        self.optimizers.show(slot)
        self.personal_gradients.show(slot)
        self.active = slot
        self._turn_has_grads = with_grads

    def seed(self, slot: int, purpose: str, moment: object = None) -> None:
        position = self.position
        moment = position.batches if moment is None else f"{position.batches}/{moment}"
        node = 0 if self.are_one_model and purpose in _AFTER_POOLING else self.numbers[slot]
        seed_generators(node_seed(position.seed, node, purpose, moment), self.channel.device)

    @property
    def has_fresh_average(self) -> bool:
        return self._average_is_fresh

    def invalidate_average(self) -> None:
        """The nodes have changed, or may have. Every process must say so at the same points."""
        self._average_is_fresh = self._has_own_mean = False

    def refresh_average(self) -> None:
        """Bring the average slot's tensors up to date. Every process must call it."""
        if not self._average_is_fresh:
            self.average_over(self.channel)

    def average_over(self, channel: Channel) -> None:
        averaging.average(self.tensors, channel, self.slot_weights(), self.are_one_model)
        if len(self.channel.ranks) > 1 and (refits := averaging.spectral_norms(self._owners.networks.values())):
            self.tensors.show(self.count)
            for refit in refits:
                refit()
        self._average_is_fresh = True
        self.accept_weights()

    def start_equal(self) -> None:
        """Make every node a copy of the model on show at rank 0."""
        if self._rests_on_average:
            averaging.spread_average(self.tensors)
        averaging.spread_first(self.tensors, self.channel)
        self._average_is_fresh = True
        self.accept_weights()

    def start_from_average(self) -> None:
        self.refresh_average()
        averaging.spread_average(self.tensors)
        self.accept_weights()

    def step_optimizer(self, optimizer: Optimizer, step: Callable[[], Any] | None = None, **kwargs: Any) -> None:
        """Each model takes `step`, which by default is the optimizer's own with no closure."""
        self.accept_weights()
        self.each_model(lambda _: step() if step else optimizer.step(**kwargs), "optimizer_step")

    def step_paused(self) -> AbstractContextManager[None]:
        """Within the step of this process's only model, let the nodes take turns at the weights that it has now."""
        return self.turn_paused()

    @contextmanager
    def turn_paused(self) -> Iterator[None]:
        """Inside, the module rests with what the turn has done so far, and the nodes may take other turns."""
        slot, with_grads, had_fresh_average = self.active, self._turn_has_grads, self._average_is_fresh
        assert slot is not None
        self.active = None
        self._rest()
        self.attributes.mark_unchanged()
        self.accept_weights()
        yield
        self.attributes.spread_changes()
        if not had_fresh_average:
            self.invalidate_average()
        self.begin_turn(slot, with_grads)

    def change_layout(self, trained: Iterable[Tensor], more_personal: Iterable[str] = ()) -> None:
        """Between turns, take the module as it is now, and exchange these parameters from now on.

        A rule's state then belongs to other columns.
        """
        self.tensors.synchronize()
        self.personal = self.personal.with_names(more_personal)
        self._owners.prepare()
        layout = Layout(self._owners.networks, trained, self.personal)
        if layout.personal_parameters:
            self.separate("some layers are personal")
        self.optimizers.separate()
        self.tensors.change_layout(layout)
        self.optimizers.follow_layout()
        self._stepped_on = None
        self.personal_gradients.follow(layout.personal_parameters)
        self.columns = Columns(self.module, self.optimizers.optimizers, self.tensors)
        if self._attributes is not None:
            self._attributes.add(*self._tables())
        self._note_links()
        self.accept_weights()
        for listener in self.on_new_layout:
            listener()

    def refuse_restructuring(self) -> None:
        """In a turn after which another slot would find the module so changed."""
        if not self._parameters.are_all_there():
            raise UnsupportedError(
                "A hook that runs once per node has pruned or reparametrized a layer, which all nodes have in common. "
                "Do that in a callback, such as ModelPruning."
            )

    def admit(self, nodes: Sequence[int], neighbours: Mapping[int, int] | None = None) -> None:
        """Give the slots to these nodes of this process. Every process must call it.

        With `neighbours`, a node that comes back takes that one's state, and the others stay as they are. Without, all
        start from the average.
        """
        raise NotImplementedError("A site always holds its own node, and no other.")

    @contextmanager
    def all_seated(self) -> Iterator[None]:
        """Give the nodes that are away a slot too, for a while. Every process must call it."""
        yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Around an evaluation. What the average model writes to a buffer, as a threshold, holds for all nodes."""
        self._stepped_on = None
        stacks, layout = self.tensors.stacks, self.tensors.layout
        names = [name for name in layout.buffers if name not in layout.personal]
        # A tensor that is held once keeps its old memory when it is written to.
        before = {name: stacks[name][-1] if name in self.tensors.shared else stacks[name][-1].clone() for name in names}
        yield
        for name, now in self.tensors.of(self.count).items():
            if name in before:
                _overwrite(self.tensors.stacks[name], now, ~same_bits(now, before[name]))
        self.tensors.restage()
        averaging.lend_personal(self.tensors, 0)
        self.accept_weights()

    def rest_on_average(self) -> None:
        """Training is over. From now on the module shows the average model between turns."""
        self.checks.read()
        was_edited = self.was_edited() or bool(self._has_replaced_weights)
        self.has_spread_edits = any(self.channel.all_gather("control", was_edited))
        self.guards_edits = False
        if self.has_spread_edits:
            # As when a callback puts the best weights back after the last epoch: that is meant for the whole model.
            self._show_resting_tensors()
            self.start_equal()
        self.refresh_average()
        self._rests_on_average = True
        self.accept_weights()

    def accept_weights(self) -> None:
        """Call it after a write to the store's tensors. What differs from them later has been edited."""
        self._has_own_mean = False
        if self.active is not None:
            self.tensors.synchronize()
            return
        self._show_resting_tensors()
        tensors = self.tensors
        if self._is_showing_model:
            # Where the slot on show is the only one that counts, or is all slots', a write needs no spreading.
            is_alone = self.count == 1 and not self._rests_on_average
            names: Collection[str] = () if is_alone else tensors.of(self._resting).keys()
            names = set(names).difference(tensors.layout.exchanged if tensors.is_one_model else ())
            self._accepted = {name: tensors.stacks[name][self._resting].clone() for name in names}
            return
        # While guarding, the trained parameters need no copy, since the module shows a staged one.
        watched = tensors.layout.frozen.keys() - tensors.shared.keys() if self._watches else ()
        names = watched if self.guards_edits else tensors.of(self._resting).keys()
        if not self._rests_on_average:
            # Each node keeps its own statistics, whatever a callback's forward pass does to the first node's.
            names = set(names).difference(tensors.layout.buffers)
        self._accepted = {name: tensors.stacks[name][self._resting].clone() for name in names}
        self._shared_count = len(tensors.layout.frozen.keys() & tensors.shared.keys())

    def was_edited(self) -> bool:
        return self._watches and not self._is_as_accepted()

    def refuse_edits(self) -> None:
        """Deal with what was done to the weights since the last turn: an error in training, else for all nodes."""
        self._show_resting_tensors()
        if not self.guards_edits:
            self._spread_edits()
        elif self._watches:
            self.checks.require(self._is_as_accepted(), _refuse_edit)
        if self._parameters.have_changed() or self._layers.have_changed():
            self.change_layout(self.tensors.layout.exchanged.values())

    @contextmanager
    def moved_to(self, point: Tensor | None) -> Iterator[None]:
        """Hold the trained weights at `point` [count, D] for a while, if that is given."""
        if point is None:
            yield
            return
        x = self.tensors.x
        model = x.clone()
        x.copy_(point)
        self.accept_weights()
        try:
            yield
        finally:
            # Whatever the module did to its weights meanwhile carries over.
            x.sub_(point).add_(model)
            self.accept_weights()

    def release(self) -> None:
        """Leave a plain module that holds the average. No other process is needed."""
        if self._attributes is not None:
            self._attributes.rest()
            self._attributes.update_average()
            self._attributes.show(self.count)
        self.optimizers.release()
        self.rule.move_to(CPU)
        self.tensors.release()
        self._accepted, self.guards_edits, self._rests_on_average = {}, False, False

    def attach(self) -> None:
        """Undo `release`."""
        self.tensors.attach()
        self._rest()
        self.attributes.mark_unchanged()
        self.attributes.mark_evaluated()
        self._note_links()
        self.accept_weights()

    @property
    def _resting(self) -> int:
        return self.count if self._rests_on_average else 0

    @property
    def _watches(self) -> bool:
        # With one node per process, every node has its own callbacks.
        return self.guards_edits and len(self.channel.ranks) > self.channel.size

    def _rest(self) -> None:
        self._show_resting_tensors()
        self.attributes.rest()
        self.optimizers.show(0)
        self.personal_gradients.show(None)

    def _note_links(self) -> None:
        self._parameters = Links(self._owners.networks.values(), "_parameters")
        self._layers = Links(self._owners.networks.values(), "_modules")

    def _show_resting_tensors(self) -> None:
        self.tensors.show(self._resting, read_only=self._watches, common=not self.guards_edits)

    def _is_as_accepted(self) -> Tensor:
        tensors = self.tensors
        same = tensors.is_as_staged()
        for name, before in self._accepted.items():
            same = same & same_bits(before, tensors.stacks[name][0])
        return same if len(tensors.layout.frozen.keys() & tensors.shared.keys()) == self._shared_count else same & False

    def _spread_edits(self) -> None:
        tensors, layout = self.tensors, self.tensors.layout
        accepted = {name: before for name, before in self._accepted.items() if name not in tensors.shared}
        changes = {name: ~same_bits(tensors.stacks[name][self._resting], each) for name, each in accepted.items()}
        # In mid-run nothing may wait for a device, so there the flags stay on it.
        if not self._is_showing_model or tensors.x.is_cpu:
            flags = torch.stack(list(changes.values())).tolist() if changes else []
            changes = {name: changes[name] for name, has_changed in zip(changes, flags, strict=True) if has_changed}
        for name, has_changed in changes.items():
            stack, is_weight = tensors.stacks[name], name not in layout.buffers
            now = stack[self._resting].clone()
            if name in layout.personal_model:
                # It is meant for the nodes whose own value was on show.
                was_shown = (stack == accepted[name]).reshape(len(stack), -1).all(1)
                _overwrite(stack, now, was_shown.view(-1, *[1] * now.dim()))
            elif self._refuses_weights and not is_weight and hasattr(layout.entries[name].owner, "running_mean"):
                # Each node keeps its own statistics, whatever a callback's forward pass does to the average's.
                stack[self._resting] = accepted[name]
            elif tensors.is_one_model and name in layout.exchanged:
                tensors.load_for_all({name: now})
            else:
                _overwrite(stack, now, has_changed)
            self.has_spread_edits |= is_weight and not self._is_showing_model
            if self._refuses_weights and is_weight:
                self._has_replaced_weights = self._has_replaced_weights | has_changed
        if changes:
            tensors.restage()
            self.accept_weights()


def _overwrite(stack: Tensor, value: Tensor, condition: Tensor) -> None:
    if not (condition.is_cpu and not condition.any()):
        stack.copy_(torch.where(condition, value, stack))


def _refuse_edit() -> None:
    raise UnsupportedError(
        "The weights were changed between steps, but the nodes' differ. Set `runs_per_node = True` on the callback "
        "that did it, move the change to the module's `on_train_batch_end`, or name no graph."
    )
