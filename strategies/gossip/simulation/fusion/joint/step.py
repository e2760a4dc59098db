"""The sealed step for many nodes, under vmap: once as far as its call of the network, and once to its end."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from litflock.strategies.gossip.execution.errors import NotFusable
from litflock.strategies.gossip.execution.network import Network
from litflock.strategies.gossip.execution.structure import Structure, flatten
from litflock.strategies.gossip.simulation.fusion.joint.sealed import Seal, Sealed
from litflock.strategies.gossip.simulation.fusion.vmap.check import gradient_along, is_close, tolerance_for
from litflock.strategies.gossip.simulation.fusion.vmap.rules import READS, NodeRules
from litflock.strategies.gossip.site.torch_internals import edit_count, quiet_fallback


class Stacks(NamedTuple):
    """One value for each node: `[nodes, ...]` for each of its tensors, and what surrounds them."""

    tensors: list[Tensor]
    structure: Structure

    def at(self, rows: int | slice) -> "Stacks":
        return Stacks([each[rows] for each in self.tensors], self.structure)

    def value(self) -> Any:
        return self.structure.build(self.tensors)


@dataclass
class JointStep:
    """It has no effects, so any of its runs may be repeated, or given up with `NotFusable`."""

    network: Network
    name: str
    batches: Stacks
    #: The `(args, kwargs)` with which the step calls the network.
    arguments: Stacks
    #: The torch functions that the latest run under vmap has called.
    functions: tuple[Any, ...] = ()
    _seal: Seal | None = None

    @classmethod
    def begun(cls, network: Network, name: str, batches: Stacks) -> "JointStep":
        step = cls(network, name, batches, batches)
        step.arguments = step._for_all(None)
        return step

    def of(self, rows: slice) -> "JointStep":
        return replace(self, batches=self.batches.at(rows), arguments=self.arguments.at(rows))

    def results(self, answers: Stacks) -> Stacks:
        """Given the network's result: what the step returns, and the `(args, kwargs)` of each `self.log`."""
        return self._for_all(answers)

    def would_read_the_same(self) -> bool:
        """Whether the node on show has the attributes that the step has read."""
        return self._seal is not None and self._seal.would_read_the_same()

    def agrees_with_plain(self, answers: Stacks, results: Stacks) -> bool:
        """Runs the last node's step without vmap, and compares the values and the gradients."""
        batch = self.batches.at(-1)
        answer = answers.at(-1)
        joint = results.at(-1)
        plain = self._run(batch, answer)
        tolerance = tolerance_for(batch.tensors[0].device, [*batch.tensors, *answer.tensors, *plain.tensors])
        for got, wanted in ((self.arguments.at(-1), self._run(batch, None)), (joint, plain)):
            pairs = zip(got.tensors, wanted.tensors, strict=False)
            if got.structure != wanted.structure or not all(is_close(*pair, tolerance) for pair in pairs):
                return False
        leaves = [each for each in answers.tensors if each.requires_grad]
        return is_close(gradient_along(joint.tensors, leaves, True), gradient_along(plain.tensors, leaves), tolerance)

    def _for_all(self, answers: Stacks | None) -> Stacks:
        count = len(self.batches.tensors[0])
        structures = []

        def one_node(batch: list[Tensor], answer: list[Tensor]) -> list[Tensor]:
            with _StepRules(count) as rules:
                done = self._run(Stacks(batch, self.batches.structure), answers and Stacks(answer, answers.structure))
            structures.append(done.structure)
            self.functions = tuple(rules.functions)
            return done.tensors

        given = self.batches.tensors, answers.tensors if answers else []
        versions = [edit_count(each) for part in given for each in part]
        with quiet_fallback():
            tensors = _or_refuse(torch.vmap(one_node), *given)
        if versions != [edit_count(each) for part in given for each in part]:
            raise NotFusable("the step changes its batch or the network's result in place")
        return Stacks(tensors, structures[0])

    def _run(self, batch: Stacks, answer: Stacks | None) -> Stacks:
        calls: list[Any] = []
        logs: list[Any] = []

        def on_call(*args: Any, **kwargs: Any) -> Any:
            if calls or logs:
                raise NotFusable("the step calls the network twice, or logs before it does")
            calls.append((args, kwargs))
            if answer is None:
                raise _ReachedNetwork
            return answer.value()

        def on_log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
            # A copy, since the step may go on to change the value in place.
            logs.append(((name, value.clone() if isinstance(value, Tensor) else value, *args), kwargs))

        own_batch = batch.value()
        output = None
        self._seal = Seal(self.network.module, self.network.called, on_call, on_log)
        with suppress(_ReachedNetwork):
            # The batch's index is sealed, since a resumed run would meet a rare branch at another time.
            output = _or_refuse(self._seal.run, self.name, own_batch, Sealed())
        left, structure = flatten(own_batch)
        if not calls or structure != batch.structure or list(map(id, left)) != list(map(id, batch.tensors)):
            raise NotFusable("the step skips the network, or changes its batch")
        return Stacks(*flatten(calls[0] if answer is None else (output, logs)))


class _ReachedNetwork(BaseException):
    """Ends the first run."""


class _StepRules(NodeRules):
    def __init__(self, count: int) -> None:
        super().__init__(count, _refuse_random, None, ())
        self.functions: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in READS:
            # Even where the nodes agree. They might not later, and a resumed run would then choose otherwise.
            raise NotFusable("the step reads a tensor's value")
        self.functions.append(func)
        return super().__torch_function__(func, types, args, kwargs)


def _refuse_random(row: int) -> NoReturn:
    raise NotFusable("the step draws random numbers")


def _or_refuse(run: Callable[..., Any], *args: Any) -> Any:
    """Most sealed things fail with Python's own errors. A real fault of the step's shows when it runs unsealed."""
    try:
        return run(*args)
    except NotFusable:
        raise
    except Exception as error:
        raise NotFusable(f"the step cannot run sealed ({type(error).__name__}: {error})") from error
