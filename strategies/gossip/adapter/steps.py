"""The user's step as the back ends in `execution/` see it: all that they need of the Trainer."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.utilities import rank_zero_info
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from litflock.common.errors import UsageError
from litflock.common.lightning import overrides
from litflock.strategies.gossip.adapter import internals, step_internals
from litflock.strategies.gossip.adapter.logs import NodeLogs
from litflock.strategies.gossip.adapter.owners import runs_per_node
from litflock.strategies.gossip.execution.backend import Backend
from litflock.strategies.gossip.execution.fused_forward import FusedForward
from litflock.strategies.gossip.execution.network import Network
from litflock.strategies.gossip.execution.runner import StepRunner
from litflock.strategies.gossip.execution.stacked import Stacked
from litflock.strategies.gossip.site.nodes import Nodes

_BACKWARD_HOOKS = ("on_before_backward", "on_after_backward")
_PERSONAL = "some layers are personal"


def keeps_layers_apart(nodes: Nodes) -> bool:
    """Whether the user has named personal layers, whose gradients only a node's own pass computes."""
    return bool(nodes.personal.patterns or nodes.tensors.layout.personal_parameters)


def step_runner(trainer: Trainer, nodes: Nodes, fuse: bool | None) -> StepRunner:
    module = trainer.lightning_module
    # Under 16-mixed each node has its own loss scale, and so needs its turn.
    plugin = trainer.precision_plugin
    needs_turns = getattr(plugin, "scaler", None) is not None or overrides(plugin, Precision, "backward")
    network = Network(module)
    if keeps_layers_apart(nodes):
        if fuse:
            raise UsageError(f"The nodes cannot be fused, because {_PERSONAL}. Use fuse='auto'.")
        nodes.not_fused["training_step"] = _PERSONAL
    # A node alone gains only the tuned kernels, which does not pay for suspending its step.
    is_alone = fuse is None and nodes.count == 1
    if fuse is False or is_alone:
        fused: list[Backend]
        forward, fused = FusedForward(network, insists=False), []
    else:
        from litflock.strategies.gossip.simulation.fusion.backends import for_many_nodes

        forward, fused = for_many_nodes(network, fuse is True, needs_turns)
    if fuse is not False and not needs_turns and _stacked_network(module) is network.called:
        fused = [Stacked(forward), *fused]
    return StepRunner(fused, forward, nodes.not_fused, (lambda _: None) if is_alone else rank_zero_info)


class NodeSteps:
    """One batch's call of `training_step`, `validation_step` or `test_step`, for every slot. See `Steps`."""

    def __init__(
        self, trainer: Trainer, nodes: Nodes, logs: NodeLogs, name: str, batches: Sequence[Any], args: Sequence[Any]
    ) -> None:
        self._trainer, self._logs, self._args = trainer, logs, args
        self.nodes, self.name, self.batches = nodes, name, batches
        self.device = trainer.strategy.root_device
        self.is_training = name == "training_step"
        self.slots = range(len(batches))
        self.moment: object = None if self.is_training else (logs.loader, *args[:1])
        manual = self.is_training and not trainer.lightning_module.automatic_optimization
        self._has_zero_grad_hooks = self.is_training and bool(in_turn_zero_grad_hooks(trainer, nodes))
        self._rewind = internals.manual_step_rewinder(trainer) if manual else None

    def precision(self) -> Any:
        plugin = self._trainer.precision_plugin
        if self.is_training:
            return plugin.train_step_context()
        return plugin.test_step_context() if self.name == "test_step" else plugin.val_step_context()

    def forward(self, slot: int) -> Any:
        if self._rewind is not None:
            # Every node sees the same global_step, and together they advance it as one would.
            self._rewind()
        self.resume(slot)
        # In evaluation all slots read one batch, which a step may change in place.
        batch = self.batches[slot] if self.is_training else _copy_of(self.batches[slot])
        return getattr(self._trainer.lightning_module, self.name)(batch, *self._args)

    def resume(self, slot: int) -> None:
        self._logs.batch = self.batches[slot]

    def suspend(self) -> Callable[[], None]:
        return internals.manual_step_rewinder(self._trainer) if self._rewind else lambda: None

    def backward(self, output: Any) -> Any:
        if self._rewind is not None:
            internals.check_step_output(self._trainer, output)
        if self._has_zero_grad_hooks and step_internals.zeroes_gradients(self._trainer):
            step_internals.run_zero_grad_hooks(self._trainer)
        if not self.is_training or self._rewind is not None or output is None:
            return output
        loss = loss_of(output)
        if not isinstance(loss, Tensor):
            internals.check_step_output(self._trainer, output)
            raise UsageError("training_step must return the loss, a dict with the key 'loss', or None.")
        self._trainer.strategy.backward(loss := self._share_of(loss), self._trainer.optimizers[0])
        return _with_loss(output, loss)

    def joint_loss(self, output: Any) -> Tensor | None:
        return self._share_of(loss) if isinstance(loss := loss_of(output), Tensor) else None

    def conclude(self, slot: int, output: Any, logs: Sequence[Any]) -> Any:
        self.resume(slot)
        for args, kwargs in logs:
            self._logs.record(self.nodes.numbers[slot], *args, **kwargs)
        return _with_loss(output, self._share_of(loss_of(output)))

    def stacked_loss(self, slots: range, outputs: Tensor) -> tuple[Tensor, list[Any]]:
        module: Any = self._trainer.lightning_module
        targets = torch.stack([self.batches[slot][1] for slot in slots])
        with self.precision():
            losses, values = module.stacked_training_step(outputs, targets)
        self._logs.log_stacked(slots, values, targets.shape[1])
        losses = self._share_of(losses)
        return losses.sum(), [{"loss": loss} for loss in losses.detach().unbind()]

    @contextmanager
    def fused_backward(self, root: Tensor) -> Iterator[None]:
        plugin, module = self._trainer.precision_plugin, self._trainer.lightning_module
        # Not the plug-in's own, which would scale: each node's loss has been scaled in its turn.
        Precision.pre_backward(plugin, root, module)
        yield
        plugin.post_backward(root, module)

    def obstacle(self) -> str | None:
        if not self.is_training:
            return None
        trainer, module = self._trainer, self._trainer.lightning_module
        if not module.automatic_optimization:
            return "the module uses manual optimization"
        if overrides(module, LightningModule, "backward", *_BACKWARD_HOOKS):
            return "the module has hooks around its own backward pass"
        if self._has_zero_grad_hooks:
            return "a hook runs between each node's step and its backward pass"
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if getattr(callback, "reads_gradients", True) and overrides(callback, Callback, *_BACKWARD_HOOKS):
                return f"{type(callback).__name__} has hooks around each node's backward pass"
        return None

    def _share_of(self, loss: Tensor) -> Tensor:
        return loss / self._trainer.accumulate_grad_batches


def in_turn_zero_grad_hooks(trainer: Trainer, nodes: Nodes) -> list[tuple[object, str]]:
    """Their owners and names. Where a process has many nodes, a callback that runs once does so after them all."""
    module, name = trainer.lightning_module, "on_before_zero_grad"
    hooks: list[tuple[object, str]] = [
        (module, each) for each in (name, "optimizer_zero_grad") if overrides(module, LightningModule, each)
    ]
    callbacks = (each for each in trainer.callbacks if overrides(each, Callback, name))  # type: ignore[attr-defined]
    return hooks + [(each, name) for each in callbacks if runs_per_node(each) or len(nodes.channel.held) == 1]


def _with_loss(output: Any, loss: Tensor) -> dict[str, Any]:
    return {**(output if isinstance(output, Mapping) else {}), "loss": loss.detach()}


def loss_of(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else output


def _stacked_network(module: LightningModule) -> nn.Module | None:
    """The network, if `stacked_training_step` still stands for the step. A subclass may have changed only one.

    A loss of its own may read the weights, as a penalty does, and so needs each node's turn.
    """
    author = next((cls for cls in type(module).__mro__ if "stacked_training_step" in vars(cls)), None)
    if author is None or overrides(module, author, "training_step", "forward", *(["loss"] * hasattr(author, "loss"))):
        return None
    return getattr(module, "network", None)


def _copy_of(batch: Any) -> Any:
    try:
        return apply_to_collection(batch, Tensor, torch.clone, allow_frozen=True)
    except TypeError:
        # A container whose constructor takes something other than its items.
        return copy.deepcopy(batch)
