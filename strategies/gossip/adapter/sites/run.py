"""A run at a site, and what the site shows and checks while it trains."""

import zlib
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from litflock.common.lightning import PortableCallback
from litflock.strategies.gossip.adapter import internals
from litflock.strategies.gossip.adapter.privacy.opacus_parts import is_private
from litflock.strategies.gossip.adapter.run import Run
from litflock.strategies.gossip.adapter.sites.logs import SiteLogs
from litflock.strategies.gossip.adapter.training import Fit
from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.net.channel import raw_bytes
from litflock.strategies.gossip.net.living.sites import SiteEnd


class SiteRun(Run):
    logs_class = SiteLogs
    channel: SiteEnd

    @override
    def finish(self, whole_outcome: bool) -> None:
        """A site keeps its own weights and the average, and asks for no other's."""
        self.nodes.refresh_average()
        with self.channel.on_its_own():
            super().finish(whole_outcome)
        self.outcome.is_whole = self.nodes.are_one_model
        if self.trainer.state.fn == "fit":
            self.channel.finish_training()


def install_site(fit: Fit, channel: SiteEnd, stack: ExitStack) -> None:
    trainer = fit.run.trainer
    if channel.replicas > 1:
        _average_over_devices(fit, channel, stack)
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    callbacks.insert(1, events := _SiteEvents(fit, channel))
    stack.callback(callbacks.remove, events)


class _SiteEvents(PortableCallback):
    def __init__(self, fit: Fit, channel: SiteEnd) -> None:
        self._fit, self._channel = fit, channel
        self._shown: list[int] = []
        self._corrections = 0

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        nodes, inside = self._fit.run.nodes, self._channel.inside
        if self._channel.replicas > 1:
            # They are the site's, and not each device's.
            own = {name: nodes.tensors.stacks[name][0].clone() for name in nodes.tensors.layout.personal_model}
            nodes.tensors.load_for_all({name: inside.copy_from_first("average", each) for name, each in own.items()})
            nodes.accept_weights()

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        channel = self._channel
        present, sent = channel.present, sum(channel.sent.values())
        away = ", ".join(name for rank, name in enumerate(channel.names) if rank not in present)
        trainer.progress_bar_metrics.update(
            {
                "sites": f"{len(present)}/{channel.size}" + (f" (away: {away})" if away else ""),  # type: ignore[dict-item]
                "MB_sent": sent / 1e6,
                "link_s": channel.seconds_waited,
            }
        )
        if present != self._shown or internals.is_logging_step(trainer):
            self._shown = present
            internals.send_to_loggers(trainer, self._figures())

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit.rule.algorithm.pools_gradients:
            self._compare_weights()
        trainer.callback_metrics.update(figures := self._figures())
        internals.send_to_loggers(trainer, figures, epoch_is_over=True)

    def _figures(self) -> dict[str, torch.Tensor]:
        channel, present = self._channel, self._channel.present
        values = {
            "sites/present": len(present),
            "sites/bytes_sent": sum(channel.sent.values()),
            "sites/link_seconds": channel.seconds_waited,
            "sites/unequal_checksums": self._corrections,
            **{f"sites/present/{name}": rank in present for rank, name in enumerate(channel.names)},
        }
        return {name: torch.tensor(float(value), dtype=torch.float64, device="cpu") for name, value in values.items()}

    def _compare_weights(self) -> None:
        """Processors of different kinds may round an optimizer's step differently."""
        nodes = self._fit.run.nodes
        checksums = self._channel.all_gather("control", zlib.crc32(raw_bytes(nodes.tensors.x).numpy().data))
        if len(set(checksums)) > 1:
            self._corrections += 1
            nodes.start_equal()


def _average_over_devices(fit: Fit, channel: SiteEnd, stack: ExitStack) -> None:
    """DDP inside the site: before anything else sees a step's gradient, it is the mean over the site's devices."""
    trainer, tensors, inside = fit.run.trainer, fit.run.nodes.tensors, channel.inside
    if is_private(trainer) or (fit.learner.is_manual and not fit.rule.algorithm.pools_gradients):
        what = "Opacus" if is_private(trainer) else "manual optimization under this rule"
        raise UnsupportedError(f"A site with several devices does not work with {what}. Use devices=1 at this site.")
    pool, averaged_in = fit.round.pool_gradients, None

    @torch.no_grad()
    def average() -> None:
        tensors.synchronize()
        tensors.zero_missing_gradients()
        inside.add_up("exchange", tensors.grad).div_(inside.size)
        own = fit.run.nodes.personal_gradients.of(0)
        if tensors.layout.personal_parameters:
            for name in sorted(set().union(*inside.all_gather("exchange", list(own)))):
                gradient = own.get(name, torch.zeros_like(tensors.stacks[name][0])).contiguous()
                own[name] = inside.add_up("exchange", gradient).div_(inside.size)
        tensors.has_grad[0][:] = map(any, zip(*inside.all_gather("exchange", tensors.has_grad[0]), strict=True))

    def pool_gradients() -> None:
        # A module that steps by hand may go backward several times in a batch.
        average() if fit.learner.is_manual else once_a_batch()
        pool()

    def once_a_batch() -> None:
        nonlocal averaged_in
        if averaged_in != fit.round.passes:
            averaged_in = fit.round.passes
            average()

    stack.enter_context(internals.replaced(fit.round, "pool_gradients", pool_gradients))
    stack.enter_context(internals.replaced(fit.learner, "make_private", once_a_batch))
