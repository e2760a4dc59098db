"""What each node has spent, and what Opacus's accountants show of it."""

from collections.abc import Sequence
from typing import Any

from litflock.strategies.gossip.adapter.loaders.base import NodeLoader
from litflock.strategies.gossip.adapter.privacy.histories import History, as_one_run, extended, steps_in, worst_of
from litflock.strategies.gossip.adapter.privacy.opacus_parts import accountant_of
from litflock.strategies.gossip.adapter.run import Run
from litflock.strategies.gossip.site.attributes.sharing import shared

#: Plain values: the `node` whose it is, its sampling `rate`, one of `histories` for each accountant, and the adaptive
#: clipping `bounds` by optimizer. An account is replaced, and never changed in place.
Account = dict[str, Any]


class Accounts:
    """The accounts lie in the store, so they go wherever a node's state goes. The accountants only display them.

    In a node's turn they show its account, and at all other times one that is as costly as any node's. Where the
    nodes draw from the same records, each account counts the steps of all nodes.
    """

    def __init__(self, run: Run, loader: NodeLoader) -> None:
        self._run, self._loader, self._by_node = run, loader, run.nodes.privacy_accounts
        followed = {id(each): each for each in map(accountant_of, run.trainer.optimizers) if each is not None}
        self._accountants = [shared(each) for each in followed.values()]
        self._optimizers: list[list[Any]] = [
            [each for each in run.trainer.optimizers if accountant_of(each) is accountant]
            for accountant in self._accountants
        ]
        self._is_resumed = run.nodes.is_adopting or run.trainer.ckpt_path is not None
        self._is_open = False
        self._worst: list[History] | None = None
        #: The accounts of other processes' nodes, once training is over.
        self._others: dict[int, Account] = {}

    def open(self) -> None:
        """Give every node an account. This waits until the Trainer and the user's hooks have restored their parts."""
        if self._is_open:
            return
        self._is_open, trainer, position = True, self._run.trainer, self._run.position
        earlier = [[tuple(run) for run in each.history] for each in self._accountants]
        # Final rounds reset the position's steps, and a new Trainer starts its own from 0.
        steps = max(position.steps, trainer.global_step, -(-position.batches // trainer.accumulate_grad_batches))
        for node in self._run.channel.held:
            found = self._by_node.get(node)
            if found is not None and len(found["histories"]) != len(earlier):
                found = None
            if found is not None and found["node"] == node:
                account = {**found, "rate": self.rate(node)}
            elif self._is_resumed:
                account = self._bound(node, found or self._account(node, earlier), steps)
            else:
                account = self._account(node, earlier)
            self._by_node[node] = account

    def rate(self, node: int) -> float:
        rate = self._loader.sampling_rate(node)
        assert rate is not None
        return rate

    def charge(self, nodes: Sequence[int], optimizer: Any, batches: int, steps: int) -> None:
        """Count steps on so many batches each against these nodes' records."""
        for index, optimizers in enumerate(self._optimizers):
            for node in nodes if any(each is optimizer for each in optimizers) else ():
                histories = list(self._by_node[node]["histories"])
                rate = self.rate(node) * batches
                histories[index] = extended(histories[index], optimizer.noise_multiplier, rate, steps)
                self._by_node[node] = {**self._by_node[node], "histories": histories}
        self._worst = None

    def clipping_bound(self, node: int, optimizer: int) -> float | None:
        return self._by_node[node]["bounds"].get(optimizer)

    def keep_clipping_bound(self, node: int, optimizer: int, bound: float) -> None:
        account = self._by_node[node]
        self._by_node[node] = {**account, "bounds": {**account["bounds"], optimizer: bound}}

    def show(self, node: int | None = None) -> None:
        self.open()
        histories = self._by_node[node]["histories"] if node in self._by_node else self.worst()
        for accountant, history in zip(self._accountants, histories, strict=True):
            accountant.history = as_one_run(history) if accountant.mechanism() == "gdp" else list(history)

    def gather(self) -> None:
        """Learn what the other processes' nodes have spent. Every process must call it."""
        self.open()
        parts = self._run.channel.all_gather("logs", [self._by_node[node] for node in self._run.channel.held])
        self._others, self._worst = {account["node"]: account for part in parts for account in part}, None

    def worst(self) -> list[History]:
        if self._worst is None:
            known = {**self._others, **self._by_node}
            accounts = list(known.values())
            if unknown := [node for node in range(len(self._run.channel.ranks)) if node not in known]:
                like = max(accounts, key=lambda account: sum(map(steps_in, account["histories"])))
                accounts.append(self._bound(max(unknown, key=self.rate), like, self._run.position.steps))
            by_accountant = zip(*(account["histories"] for account in accounts), strict=True)
            self._worst = [worst_of(histories) for histories in by_accountant]
        return self._worst

    def _account(self, node: int, histories: list[History]) -> Account:
        return {"node": node, "rate": self.rate(node), "histories": histories, "bounds": {}}

    def _bound(self, node: int, like: Account, steps: int) -> Account:
        """For a node whose account is not at hand: it may have taken all of the run's steps, and all of `like`'s."""
        trainer, rate, histories = self._run.trainer, self.rate(node), []
        least_rate = rate * trainer.accumulate_grad_batches
        if not trainer.lightning_module.automatic_optimization and trainer.global_step:
            # The module may accumulate by hand.
            least_rate *= max(1, -(-self._run.position.batches // trainer.global_step))
        for optimizers, theirs in zip(self._optimizers, like["histories"], strict=True):
            noise = min(each.noise_multiplier for each in optimizers)
            history: History = []
            for their_noise, their_rate, count in theirs:
                own_rate = max(least_rate, rate * (their_rate / like["rate"]))
                history[-1:] = extended(history[-1:], min(noise, their_noise), own_rate, count)
            total = steps * (len(self._run.channel.ranks) if self._loader.is_pooled else 1)
            histories.append(extended(history, noise, least_rate, total - steps_in(history)))
        return {**self._account(node, histories), "bounds": like["bounds"]}
