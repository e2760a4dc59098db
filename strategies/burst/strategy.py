"""The Lightning strategy that runs a plan."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer
from typing_extensions import override

from litflock.common.errors import UsageError
from litflock.common.events import StrategyEvents
from litflock.common.lightning import PortableDDPStrategy, register_strategy
from litflock.common.messages import broadcast_value
from litflock.strategies.burst.exchange import Exchange
from litflock.strategies.burst.gradients import add_norm_placeholders, copy_gradients_from_first
from litflock.strategies.burst.measure import measure_link, profile_network, same_kind_as
from litflock.strategies.burst.plan import Plan, check_widths, equal_runs, runs
from litflock.strategies.burst.planner import check_request, make_plan
from litflock.strategies.burst.readers import gradient_readers, weight_readers
from litflock.strategies.burst.requirements import agree_on_batch, check_module, check_training_step
from litflock.strategies.burst.stages import Stage, TracedNetwork
from litflock.strategies.burst.step import LOSS_KEY, StagedStep

#: An automatic plan profiles batches up to this size, or up to a rank's share if that is larger.
PROFILED_BATCH = 64


class BurstParallelStrategy(PortableDDPStrategy):
    """Trains each stage of a network on its own number of devices. A step equals one process's on the global batch.

    The module has an attribute `network` that `torch.fx` can trace, and a method `loss(outputs, targets)` that returns
    the mean over the batch. Each rank loads its share of the batch as `(inputs, targets)`, as under DDP.

    Args:
        plan: A `Plan`, the path of one that `litflock plan` wrote, or `"auto"` to profile and plan at the first batch.
        widths: In place of a plan: cut the stages into equal runs on this many devices each.
        amplification: In an automatic plan, the most device-seconds that a stage may use, over those on one device.
        **ddp_kwargs: Arguments of Lightning's `DDPStrategy`, such as `timeout` and `start_method`.

    Attributes:
        stage_devices: Each stage's device count, known from the first batch on.
        plan: The plan, once there is one. `None` with `widths`.

    Warning:
        The module's `training_step` does not train; the strategy logs `train/loss`. If the module or a callback has a
        hook in each step, every rank gets all weights after each step, unless it has `reads_weights = False`.

    Example:
        >>> import lightning as L
        >>> trainer = L.Trainer(strategy=BurstParallelStrategy(widths=[2, 1]), accelerator="cpu", devices=2)
    """

    strategy_name = "burst"

    def __init__(
        self,
        plan: str | os.PathLike[str] | Plan = "auto",
        *,
        widths: Sequence[int] | None = None,
        amplification: float = 2.0,
        **ddp_kwargs: Any,
    ) -> None:
        super().__init__(**ddp_kwargs)
        # LightningCLI passes the options of DDP's wrapper too. They mean nothing here, but any other is a slip.
        if unknown := set(self._ddp_kwargs) - set(inspect.signature(DistributedDataParallel).parameters):
            raise UsageError(f"BurstParallelStrategy has no option {', '.join(sorted(unknown))}. Check the spelling.")
        if widths is not None and plan != "auto":
            raise UsageError("Give a plan or widths, not both.")
        check_request(1, 1, amplification)
        self._automatic = plan == "auto" and widths is None
        self.plan = plan if isinstance(plan, Plan) else None if plan == "auto" else Plan.load(plan)
        self.widths = None if widths is None else list(widths)
        self.amplification = amplification
        self.stage_devices: list[int] | None = None
        self.events = StrategyEvents()
        self._exchange: Exchange | None = None
        self._step: StagedStep | None = None
        self._step_modes: list[bool] = []
        self._loss = torch.zeros(())
        self._batch_index = 0
        self._accumulating = self._shares_norm = self._shares_weights = self._shares_gradients = False

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_exchange": None, "_step": None}

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(cls.strategy_name, cls, description="Burst-parallel training", override=True)

    def check_devices(self, devices: int) -> None:
        """Refuse a number of devices that the plan or the widths do not fit."""
        if self.widths is not None:
            check_widths(self.widths, devices)
        elif self.plan is not None and not self._automatic:
            self.plan.check_devices(devices)

    @override
    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            if any(isinstance(optimizer, LBFGS) for optimizer in self.optimizers):
                raise UsageError("LBFGS needs all gradients on every device. Choose another optimizer, or DDP.")
            self._find_readers(trainer)

    @override
    def configure_ddp(self) -> None:
        """No wrapper: a rank has gradients for its own stages alone."""
        self.check_devices(self.world_size)
        check_module(self._module)
        TracedNetwork(self._module.network)
        if self._automatic:
            self.plan = None
        self._exchange = Exchange(self.events, self._timeout)
        self._exchange.copy_from_first([*self._module.parameters(), *self._module.buffers()])

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._batch_index = batch_idx

    @override
    def training_step(self, batch: Any, *args: Any, **kwargs: Any) -> Tensor:
        assert self._exchange is not None
        shares = agree_on_batch(batch, self._exchange, self.root_device)
        inputs, targets = batch
        with self.precision_plugin.train_step_context():
            if self._step is None:
                check_training_step(self._module, batch, args, self._exchange)
            metrics = self._current_step(inputs, sum(shares)).forward(inputs, targets, shares)
        for key, value in metrics.items():
            self._module.log(key, value, on_step=True, prog_bar=key == LOSS_KEY, batch_size=sum(shares))
            self._module.log(
                f"{key}_epoch", value, on_step=False, on_epoch=True, batch_size=sum(shares), sync_dist=True
            )
        self._loss = metrics[LOSS_KEY].clone().requires_grad_()
        return self._loss

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        assert self._step is not None
        closure_loss = self.precision_plugin.pre_backward(closure_loss, self._module)
        # The loss is a leaf, so this only finds the factor that accumulation and the loss scaler put on it.
        self.precision_plugin.backward(closure_loss, self._module, optimizer, *args, **kwargs)
        assert self._loss.grad is not None
        self._step.backward(self._loss.grad, synchronize=not self._accumulating)
        if (self._shares_norm or self._shares_gradients) and not self._accumulating:
            self._share_gradients(self._step)
        return self.precision_plugin.post_backward(closure_loss, self._module)

    @contextmanager
    @override
    def block_backward_sync(self) -> Iterator[None]:
        self._accumulating = True
        try:
            yield
        finally:
            self._accumulating = False

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        output = super().optimizer_step(optimizer, closure, *args, **kwargs)
        assert self._exchange is not None
        # Ranks with less to update would wait in Lightning's next broadcast anyway. Here listeners can use the time.
        self._exchange.gather(torch.zeros(1, device=self.root_device), self.world_size, "update")
        if self._shares_weights or self._epoch_ends():
            self._refresh_weights()
        return output

    @override
    def on_validation_start(self) -> None:
        # Even after an epoch's last step: a hook may since have put in other weights, from an optimizer's state.
        self._refresh_weights()

    @override
    def on_train_end(self) -> None:
        self._refresh_weights()

    @override
    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        # Closing a group waits for its pending messages, which the other ranks may never answer now.
        self._exchange = None

    @override
    def teardown(self) -> None:
        if self._exchange is not None:
            self._exchange.close()
        self._exchange = self._step = None
        super().teardown()

    @property
    def _module(self) -> Any:
        return self.lightning_module

    def _current_step(self, inputs: Tensor, global_batch: int) -> StagedStep:
        """Built at the first batch, and again when a layer is frozen, thawed or put into another mode."""
        modes = [layer.training for layer in self._module.modules()]
        modes += [parameter.requires_grad for parameter in self._module.parameters()]
        if self._step is None or modes != self._step_modes:
            assert self._exchange is not None
            self._refresh_weights()
            traced = TracedNetwork(self._module.network)
            stages = traced.cut(inputs)
            self.stage_devices = self._choose_devices(stages, inputs, global_batch)
            self._step = StagedStep(self._module, traced, stages, self.stage_devices, self._exchange)
            self._step_modes = modes
            spans = ", ".join(f"{span[0]}-{span[-1]} on {width}" for span, width in runs(self.stage_devices))
            rank_zero_info(f"Burst stages and their devices: {spans}")
        return self._step

    def _choose_devices(self, stages: Sequence[Stage], inputs: Tensor, global_batch: int) -> list[int]:
        if self.widths is not None or (self.plan is None and self.world_size == 1):
            return equal_runs(self.widths or [1], len(stages))
        if self.plan is None or (self._automatic and [s.name for s in self.plan.stages] != [s.name for s in stages]):
            self.plan = self._plan_here(inputs, global_batch)
        self.plan.check_network([(stage.name, stage.parameter_count) for stage in stages])
        if self._step is None and self.plan.global_batch != global_batch:
            rank_zero_warn(
                f"The plan is for a global batch of {self.plan.global_batch}, but the first batch has {global_batch} "
                "samples. The updates stay exact, but another plan may be faster."
            )
        return self.plan.stage_devices

    def _plan_here(self, inputs: Tensor, global_batch: int) -> Plan:
        link = measure_link(self.root_device)
        # All ranks profile at once, so that they compete for a host's memory and cores as they will in training.
        profile = profile_network(
            self._module.network,
            inputs,
            global_batch=global_batch,
            max_batch=max(PROFILED_BATCH, len(inputs)),
            optimizer=same_kind_as(self.optimizers[0]),
        )
        devices, limit = self.world_size, self.amplification
        plan = make_plan(profile, devices=devices, global_batch=global_batch, link=link, amplification=limit)
        return Plan.from_fields(broadcast_value(asdict(plan)))

    def _find_readers(self, trainer: Trainer) -> None:
        of_weights, of_gradients = weight_readers(trainer), gradient_readers(trainer)
        self._shares_weights, self._shares_gradients = bool(of_weights), bool(of_gradients)
        self._shares_norm = bool(trainer.gradient_clip_val or getattr(self.precision_plugin, "scaler", None))
        for what, readers in ("weights", of_weights), ("gradients", of_gradients):
            if readers and self.world_size > 1:
                rank_zero_info(
                    f"Burst training sends all {what} to every rank in each step, since {readers[0]} may read them. "
                    f"If it does not, set `reads_{what} = False` on it for a faster step."
                )

    def _share_gradients(self, step: StagedStep) -> None:
        groups = self.optimizers[0].param_groups
        trained = {id(parameter) for group in groups for parameter in group["params"] if parameter.requires_grad}
        owned = [([one for one in run.parameters if id(one) in trained], run.width) for run in step.runs]
        share = copy_gradients_from_first if self._shares_gradients else add_norm_placeholders
        share(owned, step.exchange, self.root_device)

    def _epoch_ends(self) -> bool:
        trainer = self._module.trainer
        is_last = trainer.is_last_batch or self._batch_index + 1 == trainer.num_training_batches
        return is_last or trainer.global_step + 1 == trainer.max_steps

    def _refresh_weights(self) -> None:
        """Rank 0 is in every stage. So its weights are whole, and checkpoints, which it writes, need no messages."""
        if self._step is not None:
            with self.events.communicating():
                self._step.exchange.copy_from_first([*self._module.parameters(), *self._module.buffers()])


register_strategy(BurstParallelStrategy)
