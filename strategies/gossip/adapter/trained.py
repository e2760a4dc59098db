"""Which parameters are trained may change between steps. The nodes' layout and the rule follow."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from litflock.strategies.gossip.adapter import refusals
from litflock.strategies.gossip.adapter.describe import describe_optimizer
from litflock.strategies.gossip.adapter.internals import replaced
from litflock.strategies.gossip.adapter.run import Run
from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.net.sameness import all_hold
from litflock.strategies.gossip.site.nodes import Nodes
from litflock.strategies.gossip.site.optimizers import parameters_of
from litflock.strategies.gossip.site.records.section import adopt_layout
from litflock.strategies.gossip.site.rule import Rule


class TrainedParameters:
    def __init__(self, run: Run, rule: Rule) -> None:
        self._run = run
        self._rule = rule
        self._nodes = run.nodes
        #: The layout that the rule is set up for, and the optimizers' groups and flags when that was last checked.
        self._layout = run.nodes.tensors.layout
        self._groups = self._groups_now()
        self._flags: list[bool] | None = None
        #: Those that were frozen during the run, and those that were seen to train only inside a step.
        self._dropped: set[Tensor] = set()
        self._used: set[Tensor] = set()

    def follow(self) -> None:
        """Before a step, with no gradients held. Every process must find the same change."""
        nodes, optimizers = self._nodes, self._run.trainer.optimizers
        nodes.refuse_replaced_weights()
        held, groups = parameters_of(optimizers), self._groups_now()
        flags = [each.requires_grad for each in held]
        if (flags, groups) == (self._flags, self._groups) and nodes.tensors.layout is self._layout:
            return
        trained = self._to_exchange(held)
        if groups != self._groups or set(trained) != nodes.tensors.layout.starts.keys():
            refusals.check_parameters(self._run.trainer, trained)
            if optimizers != nodes.optimizers.optimizers:
                nodes.optimizers.take(optimizers)
            nodes.change_layout(trained)
        self._tell_the_rule()
        self._flags, self._groups, self._layout = flags, groups, nodes.tensors.layout

    def take_layout_of(self, section: Mapping[str, Any]) -> None:
        """For a host that learns only now where the run stands."""
        adopt_layout(self._nodes, section)
        if (layout := self._nodes.tensors.layout) is not self._layout:
            self._layout = layout
            self._rule.set_up_again(self._rule.setup.optimizer, section["identity"]["algorithm_settings"])

    def end_batch(self) -> None:
        """After the nodes' backward passes."""
        nodes, held = self._nodes, parameters_of(self._run.trainer.optimizers)
        if self._flags is not None and self._flags != [each.requires_grad for each in held]:
            nodes.keeps_exchanging = True
        if len(nodes.channel.ranks) == 1:
            return
        # Such a gradient is a mixture of this process's nodes', and no optimizer may see it.
        if strays := [each for each in nodes.tensors.layout.frozen.values() if each.grad is not None]:
            for parameter in strays:
                parameter.grad = None
            if used := set(strays).intersection(held) - self._used:
                self._used |= used
                self._flags = None

    def _to_exchange(self, held: list[Tensor]) -> list[Tensor]:
        nodes, layout = self._nodes, self._nodes.tensors.layout
        personal = set(layout.personal_parameters.values())
        held = [each for each in held if each not in personal]
        wanted = [each for each in held if each.requires_grad or each in self._used]
        nodes.keeps_exchanging |= not self._dropped.isdisjoint(wanted)
        is_harmless = self._obstacle() is not None and not self._rule.algorithm.needs_gradients
        if nodes.keeps_exchanging or self._rule.setup.optimizer.is_manual or is_harmless or not wanted:
            return [each for each in held if each.requires_grad or each in self._used or each in layout.starts]
        self._dropped.update(layout.starts.keys() - set(wanted))
        return wanted

    def _tell_the_rule(self) -> None:
        nodes, rule, old = self._nodes, self._rule, self._layout
        layout, channel = nodes.tensors.layout, nodes.channel
        optimizer = describe_optimizer(nodes.optimizers.optimizers[0], rule.setup.optimizer.is_manual)
        known = {entry.tensor for entry in old.entries.values()}
        new = [
            name for name, each in layout.entries.items() if each.tensor not in known and name not in layout.personal
        ]
        if list(map(id, layout.starts)) == list(map(id, old.starts)) and not new:
            if layout is not old or optimizer != rule.setup.optimizer:
                rule.set_up_again(optimizer)
            return
        if obstacle := self._obstacle():
            raise UnsupportedError(
                f"Other parameters are trained than before, which does not work with {obstacle}. Run one `fit` per "
                "phase instead."
            )
        if channel.size > 1:
            if not all_hold(hashlib.sha256(repr(list(layout.exchanged)).encode()).digest(), channel):
                raise UnsupportedError(
                    f"From step {self._run.trainer.global_step} on, the sites train different parameters. Freeze and "
                    "unfreeze alike everywhere, by the epoch or by a logged value."
                )
            for name in new:
                first = channel.copy_from_first("average", nodes.tensors.stacks[name][0].clone())
                nodes.tensors.load_for_all({name: first})
            nodes.accept_weights()
        rule.start_again(optimizer)

    def _obstacle(self) -> str | None:
        """What keeps the rule from starting again."""
        presence = self._run.options.presence
        if self._rule.setup.is_private:
            return "Opacus"
        if self._rule.algorithm.pools_gradients:
            return None
        if self._run.presence.sample_size:
            return "participation below 1"
        return "simulated faults or late messages under gossip" if presence.faults or presence.max_staleness else None

    def _groups_now(self) -> list[Any]:
        optimizers = self._run.trainer.optimizers
        return [(id(each), list(map(id, group["params"]))) for each in optimizers for group in each.param_groups]


def watch_optimizers(run: Run, stack: ExitStack) -> None:
    """Until `stack` closes, a hook that runs per node may add a parameter group, and no optimizer steps in vain."""
    wrapped = run.trainer.lightning_module.optimizers()
    for optimizer in (*run.trainer.optimizers, *(wrapped if isinstance(wrapped, list) else [wrapped])):
        if add := getattr(optimizer, "add_param_group", None):
            stack.enter_context(replaced(optimizer, "add_param_group", partial(_add_once, run.nodes, optimizer, add)))
    if len(run.channel.ranks) > 1:
        stack.enter_context(register_optimizer_step_pre_hook(partial(_refuse_idle_step, run.nodes)))


def _add_once(nodes: Nodes, optimizer: Any, add: Callable[[Any], None], group: dict[str, Any]) -> None:
    """All slots have one list of groups, to which the first has just added this one."""
    if nodes.active and isinstance(group["params"], Iterator | list | tuple | Tensor):
        group["params"] = given = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        ids = [id(each[1] if isinstance(each, tuple) else each) for each in given]
        for known in optimizer.param_groups:
            if list(map(id, known["params"])) == ids:
                known.update({**optimizer.defaults, **group, "params": known["params"]})
                return
    add(group)


def _refuse_idle_step(nodes: Nodes, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if nodes.active is None or optimizer in nodes.optimizers.optimizers or any(args[1:]) or kwargs:
        return
    held = set(parameters_of([optimizer])) - set(parameters_of(nodes.optimizers.optimizers))
    if all(each.grad is None for each in held):
        for name, parameter in nodes.tensors.layout.frozen.items():
            if parameter in held and parameter.requires_grad:
                raise UnsupportedError(
                    f"An optimizer that Lightning does not know steps {name}, which has no gradient there. To train it "
                    f"at each site, pass personal=[{name.rpartition('.')[0] or name!r}] to the strategy. To train it "
                    "for all, put it into the optimizer that configure_optimizers returns."
                )
