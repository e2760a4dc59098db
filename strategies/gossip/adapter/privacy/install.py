"""Puts the parts in place for one `fit`."""

import secrets
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from litflock.common.lightning import PortableCallback
from litflock.strategies.gossip.adapter.internals import replaced
from litflock.strategies.gossip.adapter.loaders.base import NodeLoader, training_loaders
from litflock.strategies.gossip.adapter.loaders.private import PrivateSampling
from litflock.strategies.gossip.adapter.privacy.accounts import Accounts
from litflock.strategies.gossip.adapter.privacy.mechanism import Mechanism
from litflock.strategies.gossip.adapter.privacy.opacus_parts import (
    asks_for_poisson_sampling,
    opacus_classes,
    planned_rate_of,
)
from litflock.strategies.gossip.adapter.privacy.turns import PrivateTurns
from litflock.strategies.gossip.adapter.training import Fit
from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.site.attributes.sharing import shared

_NOT_FUSED = "Opacus must see each node alone"


def install_privacy(fit: Fit, stack: ExitStack) -> list[PortableCallback]:
    """Until `stack` closes, let each DPOptimizer work per node. Returns the callbacks that this needs."""
    run = fit.run
    trainer, module = run.trainer, run.trainer.lightning_module
    private = {index: each for index, each in enumerate(trainer.optimizers) if opacus_classes(each)}
    if not (private and (loaders := training_loaders(trainer))):
        return []
    (loader,) = loaders
    secret = _secret(list(private.values()))
    sampling = loader.private_sampling = PrivateSampling(secret=secret, is_poisson=asks_for_poisson_sampling(module))
    accounts = Accounts(run, loader)
    run.nodes.exports_gradients = False
    if run.options.process.fuse:
        raise UnsupportedError(f"The nodes cannot be fused, because {_NOT_FUSED}. Use fuse='auto'.")
    run.nodes.not_fused.update(dict.fromkeys(("training_step", "validation_step"), _NOT_FUSED))
    # For good, since `map_nodes` takes turns after the run.
    vars(run.nodes)["each"] = PrivateTurns(run, sampling, accounts)
    stack.callback(accounts.show)
    for index in private:
        mechanism = Mechanism(fit, index, loader, sampling, accounts)
        optimizer = mechanism.optimizer
        _warn_of_small_nodes(optimizer, loader, accounts)
        if module.automatic_optimization:
            fit.learner.make_private = mechanism.release_all
            stack.enter_context(replaced(optimizer, "pre_step", lambda closure=None: True))
            # Lightning's call comes between the nodes' backward passes and their steps.
            stack.enter_context(replaced(optimizer, "zero_grad", optimizer.original_optimizer.zero_grad))
        else:
            stack.enter_context(replaced(optimizer, "pre_step", mechanism.release_by_hand))
    return [_Bookkeeping(accounts)]


def _secret(optimizers: list[Any]) -> int:
    """Every process knows the run's seed, and so does whoever has a checkpoint."""
    given = [shared(each.generator) for each in optimizers if each.generator is not None]
    if len(given) < len(optimizers) or any(each.secure_mode for each in optimizers):
        return secrets.randbits(128)
    # A draw moves the user's generator on, so that another run with it gets other noise.
    words = torch.randint(256, [16], generator=given[0], device=given[0].device)
    return int.from_bytes(bytes(words.tolist()), "little")


def _warn_of_small_nodes(optimizer: Any, loader: NodeLoader, accounts: Accounts) -> None:
    planned, highest = planned_rate_of(optimizer), max(map(accounts.rate, range(len(loader.sample_counts or [0]))))
    if planned and highest > 1.1 * planned:
        warnings.warn(
            f"Opacus was set up for batches of {planned:.2%} of the data, but up to {highest:.2%} of a node's counts "
            "as used in each step. The accountants go by that, so a target epsilon will be exceeded. To meet one, give "
            "Opacus a loader over the smallest node's data.",
            stacklevel=2,
        )


class _Bookkeeping(PortableCallback):
    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._accounts.show()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._accounts.gather()
        self._accounts.show()
