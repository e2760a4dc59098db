"""Turn by turn, make the one module be each node that this process holds."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.net.tree_sums import Sums
from litflock.strategies.gossip.site import averaging
from litflock.strategies.gossip.site.checks import DeviceChecks
from litflock.strategies.gossip.site.columns import Columns
from litflock.strategies.gossip.site.entries import same_bits
from litflock.strategies.gossip.site.layout import Layout
from litflock.strategies.gossip.site.optimizers import closure_of
from litflock.strategies.gossip.site.store import NodeStore, Owners
from litflock.strategies.gossip.site.streams import CPU, Position, borrowed_generators, node_seed, seed_generators

Result = TypeVar("Result")
_AFTER_POOLING = ("before_step", "optimizer_step")


class Nodes(NodeStore):
    """The store, with the turns in which the module acts as each node.

    Between turns the module rests on one slot, which is what callbacks see: the first node, and the average model once
    training is over.
    """

    def __init__(self, owners: Owners, channel: Channel, position: Position, seated: Sequence[int]) -> None:
        super().__init__(owners, channel, seated)
        self.position = position
        self.checks = DeviceChecks()
        #: The way of a shared step's sums.
        self.sums: Sums = channel
        #: The slot whose turn it is.
        self.active: int | None = None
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
        self.attributes.mark_unchanged()
        self.accept_weights()
        if self._rests_on_average:
            self.refresh_average()

    def begin_turn(self, slot: int, with_grads: bool = False) -> None:
        self.tensors.show(slot, with_grads)
        self.attributes.show(slot)
        self.optimizers.show(slot)
        self.active = slot

    def seed(self, slot: int, purpose: str, moment: object = None) -> None:
        position = self.position
        moment = position.batches if moment is None else f"{position.batches}/{moment}"
        node = 0 if self.are_one_model and purpose in _AFTER_POOLING else self.numbers[slot]
        seed_generators(node_seed(position.seed, node, purpose, moment), self.channel.device)

    def invalidate_average(self) -> None:
        """The nodes have changed, or may have. Every process must say so at the same points."""
        self._average_is_fresh = False

    def refresh_average(self) -> None:
        """Bring the average slot's tensors up to date. Every process must call it."""
        if not self._average_is_fresh:
            self.average_over(self.channel)

    def average_over(self, channel: Channel) -> None:
        averaging.average(self.tensors, channel, self.slot_weights())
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

    def step_optimizer(self, optimizer: Optimizer, loss: Tensor | None = None, **kwargs: Any) -> None:
        """With a `loss`, the optimizer gets a closure that returns it."""

        def step(_: int) -> None:
            optimizer.step(**kwargs, **({} if loss is None else {"closure": closure_of(loss)}))

        self.accept_weights()
        self.each_model(step, "optimizer_step")

    def change_layout(self, trained: Iterable[Tensor]) -> None:
        """Between steps, exchange these parameters from now on. A rule's state then belongs to other columns."""
        self.optimizers.separate()
        self.tensors.change_layout(Layout(self._owners.networks, trained))
        self.optimizers.follow_layout()
        self.columns = Columns(self._owners.networks[""], self._owners.optimizers, self.tensors)
        self.accept_weights()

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

    def rest_on_average(self) -> None:
        """Training is over. From now on the module shows the average model between turns."""
        self.checks.read()
        self.has_spread_edits = any(self.channel.all_gather("control", self.was_edited()))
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
        if self.active is not None:
            self.tensors.synchronize()
            return
        self._show_resting_tensors()
        tensors = self.tensors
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
            self._attributes.show(0)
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
        self.attributes.show(0)
        self.optimizers.show(0)

    def _show_resting_tensors(self) -> None:
        self.tensors.show(self._resting, read_only=self._watches, common=not self.guards_edits)

    def _is_as_accepted(self) -> Tensor:
        tensors = self.tensors
        same = tensors.is_as_staged()
        for name, before in self._accepted.items():
            same = same & same_bits(before, tensors.stacks[name][0])
        return same if len(tensors.layout.frozen.keys() & tensors.shared.keys()) == self._shared_count else same & False

    def _spread_edits(self) -> None:
        stacks, slot = self.tensors.stacks, self._resting
        accepted = {name: before for name, before in self._accepted.items() if name not in self.tensors.shared}
        same = [same_bits(stacks[name][slot], before) for name, before in accepted.items()]
        if same and not all(flags := torch.stack(same).tolist()):
            for name in (name for name, is_same in zip(accepted, flags, strict=True) if not is_same):
                self.tensors.load_for_all({name: stacks[name][slot].clone()})
                self.has_spread_edits |= name not in self.tensors.layout.buffers
            self.accept_weights()


def _refuse_edit() -> None:
    raise UnsupportedError(
        "The weights were changed between steps, where a change reaches one node only. Set `runs_per_node = True` "
        "on the callback that did it, or move the change to the module's `on_train_batch_end`."
    )
