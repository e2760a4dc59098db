"""The parent of spawned or forked processes gets the trained weights, and so must get what they have cost."""

from typing import Any

from torch import nn

from litflock.strategies.gossip.adapter.privacy.histories import History, worst_of
from litflock.strategies.gossip.adapter.privacy.opacus_parts import opacus_classes
from litflock.strategies.gossip.site.attributes.copies import contents


def spent_by(module: nn.Module) -> list[History]:
    return [list(each.history) for each in _accountants_in(module)]


def take_over_spending(module: nn.Module, histories: list[History]) -> None:
    accountants = _accountants_in(module)
    if len(accountants) != len(histories):
        # A process has made another engine, so there is no telling which is which.
        histories = [worst_of(histories)] * len(accountants)
    for accountant, history in zip(accountants, histories, strict=True):
        accountant.history = list(history)


def _accountants_in(module: nn.Module) -> list[Any]:
    attributes = [vars(layer) for layer in module.modules()]
    return [thing for thing, _ in contents(attributes, lambda _: False) if "IAccountant" in opacus_classes(thing)]
