"""Decides when the nodes must meet inside a training step, and prepares the module for it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from litflock.common.errors import UsageError
from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.execution.backend import Steps
from litflock.strategies.gossip.execution.errors import NotFusable
from litflock.strategies.gossip.execution.lockstep.ambient import Surroundings
from litflock.strategies.gossip.execution.lockstep.batch_norm import BatchNormCall, spread_statistics
from litflock.strategies.gossip.execution.lockstep.joining import Joinable
from litflock.strategies.gossip.execution.lockstep.step import CHECKPOINTING, LockstepBatch
from litflock.strategies.gossip.execution.lockstep.sums import Stage, Sums
from litflock.strategies.gossip.execution.memory import reuse_freed_memory
from litflock.strategies.gossip.execution.network import Network
from litflock.strategies.gossip.execution.settings import AttributeWatch
from litflock.strategies.gossip.net.meetings import Topic
from litflock.strategies.gossip.site.layout import Layout
from litflock.strategies.gossip.site.round import Round
from litflock.strategies.gossip.site.rule import Rule

_BYTES_OF_A_SUM = 8
_NOT_ALIKE = "the steps do not call the network as a whole, each with one tensor of the same kind"


class OwnVariables(Protocol):
    """Keeps apart what the steps of one process write to global variables."""

    def begin(self, slot: int) -> None:
        """The slot's step is about to run, or to go on."""

    def suspend(self) -> None:
        """It has to wait."""

    def forget(self) -> None:
        """The batch is over."""


class AtOnce(Protocol):
    """Computes the steps of all nodes with no turns, where they are one model and the step does nothing else."""

    def run(self, steps: Steps, note_sum: Callable[[int], None]) -> list[Any] | None:
        """None, with nothing done, where it cannot."""


class Lockstep:
    """Runs a training step so that its gradient is that of one model on all nodes' batches.

    Args:
        fuse: Whether to call the network once for all nodes of the process. None does so where it can.
        announce: Shows the user a line.
    """

    def __init__(
        self,
        module: nn.Module,
        round: Round,
        rule: Rule,
        fuse: bool | None,
        layout: Layout,
        variables: OwnVariables | None,
        at_once: AtOnce | None,
        announce: Callable[[str], None],
    ) -> None:
        self._module = module
        self._round = round
        self._rule = rule
        self._fuse = fuse
        self._variables = variables
        self._at_once = at_once
        self._announce = announce
        self._network = Network(module)
        self._joinable = Joinable(self._network)
        self._norms = [
            each for each in module.modules() if isinstance(each, _BatchNorm) and not layout.is_personal(each)
        ]
        self._norms_in_network = [layer for layer in self._network.called.modules() if isinstance(layer, _BatchNorm)]
        self._places = {id(tensor): place for place, layer in enumerate(self._norms) for tensor in _tensors_of(layer)}
        self._has_normalized = False
        # These three are of the current batch.
        self._steps: Steps
        self._attributes: AttributeWatch
        self.surroundings: Surroundings
        #: Why the network is called node by node for good.
        self._refusal: str | None = None
        #: Whether the latest step has called it once for all.
        self.has_joined = False
        self.why_not_joined: str | None = None

    def is_needed(self, steps: Steps) -> bool:
        # For good, since a step may switch the layers to training mode and back.
        self._has_normalized = self._has_normalized or any(map(_uses_batch, self._norms))
        return self._has_normalized or steps.obstacle() is not None

    def run(self, steps: Steps, has_loss_scales: bool) -> list[Any]:
        """Each slot's output. Every process must call it."""
        nodes = steps.nodes
        self._steps = steps
        if self._at_once and not self._refusal and (outputs := self._at_once.run(steps, self.count_sums)) is not None:
            spread_statistics(nodes.tensors, self._norms)
            self.has_joined, self.why_not_joined = True, None
            return outputs
        trained = [*nodes.tensors.layout.exchanged.values(), *nodes.tensors.layout.personal_parameters.values()]
        self.surroundings = Surroundings(list(self._module.modules()), trained, steps.device)
        if steps.device.type == "cpu":
            reuse_freed_memory()
        # The user's code sees the gradient from here on. And an overflow must lower all nodes' loss scales alike.
        pool = self._pool if steps.obstacle() is not None or has_loss_scales else None
        batch = LockstepBatch(self, steps, Sums(nodes, self._rule.shares(), self._refusing_recomputation), pool)
        with nodes.taking_turns(), self._intercepting(batch):
            outputs = batch.run()
        if self._variables is not None:
            self._variables.forget()
        spread_statistics(nodes.tensors, self._norms)
        self.has_joined = batch.has_joined
        self.why_not_joined = None
        if not self.has_joined and self._fuse is not False and nodes.count > 1:
            self.why_not_joined = self._refusal or steps.obstacle() or _NOT_ALIKE
            if self._fuse and (steps.obstacle() or any(each is not None for each in outputs)):
                self._give_up(self.why_not_joined)
        return outputs

    # For the batch

    def topic_of(self, call: BatchNormCall) -> Topic:
        place = self._places.get(id(call.running_mean), self._places.get(id(call.weight), len(self._norms)))
        return Stage.SUM, place, torch.is_grad_enabled(), call.channels

    def count_sums(self, channels: int) -> None:
        for _ in range(2 if torch.is_grad_enabled() else 1):
            self._rule.links.count_sum((2 * channels + 2) * _BYTES_OF_A_SUM)

    def may_wait(self) -> bool:
        if self._refusal is None and self._attributes.differ_in(self._network.current()):
            self._give_up("the network's train mode or its attributes differ between nodes, or the step sets them")
        return self._refusal is None

    def may_join(self, inputs: list[Tensor]) -> bool:
        if self._refusal or len(inputs) < 2 or len({(each.dim(), each.shape[1:], each.dtype) for each in inputs}) > 1:
            return False
        try:
            self._joinable.check(inputs[0], self._steps.nodes.tensors)
        except NotFusable as reason:
            self._give_up(str(reason))
        return self._refusal is None

    def begin_turn(self, slot: int) -> None:
        nodes = self._steps.nodes
        nodes.begin_turn(slot, with_grads=True)
        self._steps.resume(slot)
        # A graph that saved the module's own tensor would find another node's values in it.
        for entry in nodes.tensors.own_buffers():
            if not isinstance(entry.owner, _BatchNorm):
                setattr(entry.owner, entry.key, entry.tensor.data)
        if self._variables is not None:
            self._variables.begin(slot)

    def suspend(self) -> Callable[[], None]:
        if self._variables is not None:
            self._variables.suspend()
        return self._steps.suspend()

    # Around it

    def _pool(self) -> None:
        self._steps.nodes.active = None
        self._round.pool_gradients()

    def _intercepting(self, batch: LockstepBatch) -> AbstractContextManager[None]:
        """Without BatchNorm, the nodes' graphs need not be joined, and `torch.autograd.grad` stays each one's own."""
        may_join = self._fuse is not False and self._refusal is None and self._steps.nodes.count > 1
        if may_join and any(map(_uses_batch, self._norms_in_network)):
            try:
                self._network.settings()
                self._attributes = AttributeWatch(self._network.current())
                return self._network.intercepted(batch.on_call)
            except NotFusable as reason:
                self._give_up(str(reason))
        return nullcontext()

    @contextmanager
    def _refusing_recomputation(self) -> Iterator[None]:
        """Checkpointing runs a layer again in the backward pass, where it would take its own node's statistics."""

        def refuse(layer: nn.Module, _: Any) -> None:
            raise UnsupportedError(CHECKPOINTING)

        with ExitStack() as hooks:
            for layer in filter(_uses_batch, self._norms):
                hooks.enter_context(layer.register_forward_pre_hook(refuse))
            yield

    def _give_up(self, reason: str) -> None:
        if self._fuse:
            raise UsageError(f"The nodes cannot be fused, because {reason}. Use fuse='auto'.") from None
        self._announce(f"Gossip runs training_step node by node, and not fused, because {reason}.")
        self._refusal = reason


def _uses_batch(layer: nn.Module) -> bool:
    return layer.training or layer.running_mean is None


def _tensors_of(layer: nn.Module) -> list[Any]:
    return [each for each in (layer.running_mean, layer.weight) if each is not None]
