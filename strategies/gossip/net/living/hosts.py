"""The processes of a job that outlives some of them: a link between each two, and agreed changes of who takes part.

A loss shows in three stages. The membership drops the process at once, and from then on nobody waits for it. The next
collective agrees that it is gone. And at an agreed batch, all switch to the graph of the living, which is also when a
process that has come back is let in.
"""

import atexit
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from itertools import takewhile
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from litflock.common.atomic import only_writer
from litflock.strategies.gossip.errors import PeerError
from litflock.strategies.gossip.net.living.membership import START_SECONDS, Members, Membership, Poll
from litflock.strategies.gossip.net.living.pair_link import Label, PairLink

_COLLECTIVE, _EXCHANGE, _HANDOVER = range(3)
_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")
_CHECK_SECONDS, _FAREWELL_SECONDS = 0.25, 5.0
#: For so long, a look at the store answers `is_first`, which Lightning asks at every step.
_FRESH_SECONDS = 0.5


class Hosts:
    """It lasts as long as the process, so that a `test` after a `fit` finds the same members."""

    def __init__(self, connect: Callable[[], dist.Store], membership: Membership, timeout: float) -> None:
        self._connect, self._membership = connect, membership
        #: Seconds to wait for a process that is alive, before it counts as lost.
        self.timeout = timeout
        self.rank, self._token, self._changed = membership.rank, membership.token, membership.changed
        #: False for a process that found the job running, until it is let in. Till then its collectives are its own.
        self.is_admitted = self._token in membership.latest.values()
        #: Those that take part in collectives, as all of them know it.
        self.present: Members = dict(membership.latest) if self.is_admitted else {self.rank: self._token}
        #: Called with the ranks that were present before, whenever that has changed.
        self.on_change: Callable[[list[int]], None] = lambda _: None
        #: Called as the process exits, if it has seen the job to its end.
        self.on_finish: Callable[[], None] = lambda: None
        #: The fits that this process has begun.
        self.fits = 0
        self._links: dict[str, PairLink] = {}
        self._inbox: dict[tuple[str, Label], Tensor] = {}
        #: By sender, channel, call and size: the messages of each round.
        self._rounds: defaultdict[tuple[str, int, int, int], dict[int, Tensor]] = defaultdict(dict)
        self.view = self._collectives = self._boundaries = self._channel = 0
        self._agreements: list[Poll] = []
        #: The members as of the latest switch, of which `view` counts how many there have been.
        self.switched_to = dict(self.present)
        self._switch: Poll | None = None
        self.is_alone = self._is_closed = False
        membership.on_look, membership.after_look = self._follow_membership, self._close_dead_links
        membership.start()
        atexit.register(self._close_at_exit)

    @property
    def is_first(self) -> bool:
        """Whether this process writes the job's files. One that wakes from a freeze finds out before it answers."""
        if not (self.is_admitted and next(iter(self.present)) == self.rank):
            return False
        if not self._is_closed:
            with suppress(PeerError):
                self._membership.catch_up(_FRESH_SECONDS)
        return not self._membership.may_be_replaced

    def confirm(self) -> None:
        """Raise a `PeerError` unless the store says now that this process is in the job."""
        if self._is_closed:
            raise PeerError(f"Rank {self.rank} has left the job, and so writes none of its files.")
        self._membership.catch_up()
        if self._token in self._membership.gone:
            self._refuse_exclusion()

    def write_files(self, write: Callable[[], None]) -> None:
        """Every process calls `write`, in which the first writes. If that one is lost meanwhile, all call it again.

        Once a process is lost to the others, none of its atomic writes in there can take effect.
        """
        while True:
            first = next(iter(self.present))
            with only_writer(self.confirm):
                write()
            self.collect({})
            if first in self.present:
                return

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Within the block, collectives involve no other process."""
        self.is_alone = True
        try:
            yield
        finally:
            self.is_alone = False

    def collect(self, payloads: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Send bytes to some ranks, and agree on who is still there. Returns what each of those others sent here."""
        others = {rank: token for rank, token in self.present.items() if rank != self.rank}
        if self.is_alone or not others:
            return {}
        self._collectives += 1
        label = _COLLECTIVE, self.view, self._collectives, 0
        for rank, token in others.items():
            self._send(token, label, payloads.get(rank, _NOTHING))
        received = {rank: self._receive(token, label) for rank, token in others.items()}
        heard = [self._token, *(token for rank, token in others.items() if received[rank] is not None)]
        poll = Poll(f"collective/{self.view}/{self._collectives}", list(self.present.values()), heard, _heard_by_all)
        living = self._result_of(self._membership.open(poll))
        self._agreements.append(poll)
        if len(self._agreements) > 1:
            self._membership.forget(self._agreements.pop(0))
        self._set_present({rank: token for rank, token in self.present.items() if token in living})
        return {rank: part for rank, part in received.items() if rank in self.present and part is not None}

    def first_to_say(self, key: str, value: Any) -> Any:
        """What the first member to call this gave. A process that is not yet admitted only reads."""
        voters = [self._token] if self.is_admitted else []
        return self._result_of(self._membership.open(Poll(key, voters, value, lambda votes: [votes[self._token]])))[0]

    # Gossip

    def open_channel(self) -> int:
        """A number that keeps the messages on a new graph apart from earlier ones. Every process must call it."""
        self._channel += 1
        with self._changed:
            for key in [key for key in self._rounds if key[1] < self._channel]:
                del self._rounds[key]
        return self._channel

    def send_round(self, token: str, channel: int, round_index: int, call: int, payload: Tensor) -> None:
        self._send(token, (_EXCHANGE, channel, round_index, call), payload)

    def receive_round(
        self, token: str, channel: int, round_index: int, call: int, size: int, staleness: int
    ) -> Tensor | None:
        """That round's message or, with `staleness`, the latest. From a lost process: its last, if there is one."""
        with self._changed:
            rounds = self._rounds[token, channel, call, size]
            self._wait(lambda: max(rounds, default=-staleness - 1) >= round_index - staleness, token)
            chosen = round_index if not staleness and round_index in rounds else max(rounds, default=None)
            for earlier in [each for each in rounds if chosen is not None and each < chosen]:
                del rounds[earlier]
            return None if chosen is None else rounds[chosen]

    def receive_in_order(
        self, token: str, channel: int, rounds: range, call: int, size: int, staleness: int
    ) -> list[Tensor]:
        """The messages of `rounds` that have come, each once. It waits for all but the last `staleness` of them."""
        with self._changed:
            arrived = self._rounds[token, channel, call, size]
            self._wait(lambda: all(each in arrived for each in rounds[: max(0, len(rounds) - staleness)]), token)
            return [arrived.pop(each) for each in takewhile(arrived.__contains__, rounds)]

    # Switches

    def due_switch(self) -> Members | None:
        """Call it at the same batches on every process. Gives the new members at the batch where all switch to them."""
        with self._changed:
            self._boundaries += 1
            if self._token in self._membership.gone:
                self._refuse_exclusion()
            if (poll := self._switch) is None or self._boundaries < poll.vote:
                return None
        boundary, pairs = self._result_of(poll)
        if self._boundaries < boundary:
            return None
        lost = set(self.switched_to.values()) - set(self.present.values())
        members = {rank: token for rank, token in pairs if token not in lost}
        for rank in self.newcomers(members):
            news = [self.view, self._channel, self.staying(members), list(members.items())]
            self.first_to_say(f"admitted/{members[rank]}", news)
        return members

    def switch_to(self, members: Members) -> None:
        with self._changed:
            self.view, self._collectives, self._boundaries, self._agreements = self.view + 1, 0, 0, []
            self.switched_to, self._switch, self.is_admitted = dict(members), None, True
            self._inbox = {key: each for key, each in self._inbox.items() if key[0] in members.values()}
        self._set_present(members)

    def newcomers(self, members: Members) -> list[int]:
        return [rank for rank, token in members.items() if token not in self.switched_to.values()]

    def staying(self, members: Members) -> list[int]:
        return [rank for rank, token in members.items() if token in self.switched_to.values()]

    def hand_over(self, token: str, payload: Tensor) -> None:
        self._send(token, (_HANDOVER, 0, 0, 0), payload)

    def join(self, donor_of: Callable[[list[int]], int]) -> tuple[Members, Tensor]:
        """Wait to be let in. Returns the members to switch to, and what the rank that `donor_of` picks hands over."""
        membership, started = self._membership, time.monotonic()
        patience = max(self.timeout, START_SECONDS)
        membership.ask_to_join()
        poll = membership.open(Poll(f"admitted/{self._token}"))

        def is_decided() -> bool:
            is_taken = membership.latest.get(self.rank, self._token) != self._token
            if is_taken and time.monotonic() - started > 2 * membership.silence:
                raise PeerError(f"Rank {self.rank} is running already. Give each host its own NODE_RANK.")
            if list(membership.latest.values()) == [self._token] or time.monotonic() - started > patience:
                raise PeerError(f"Rank {self.rank} cannot join, because the job is not training any more.")
            return poll.result is not None

        self._wait(is_decided)
        ((self.view, self._channel, staying, pairs),) = poll.result
        members = dict(pairs)
        donor = donor_of(staying)
        if (payload := self._receive(members[donor], (_HANDOVER, 0, 0, 0))) is None:
            raise PeerError(f"Rank {donor} was lost while it handed its state to rank {self.rank}. Start this again.")
        return members, payload

    # The end

    def let_others_read(self) -> None:
        """The store may end with this process, so the others must first have the result of the last collective."""
        with self._changed:
            self._changed.wait_for(self._membership.have_all_read, _FAREWELL_SECONDS)

    def close(self, is_orderly: bool = True, has_finished: bool = False) -> None:
        atexit.unregister(self._close_at_exit)
        if is_orderly and self.is_admitted and self.rank == 0:
            self.let_others_read()
        self._is_closed = True
        self._membership.stop(has_finished)
        for link in list(self._links.values()):
            link.close()

    def _close_at_exit(self) -> None:
        # A run that fails has closed this already. Python keeps an uncaught error of the script in `last_value`.
        if has_finished := self.is_admitted and self.fits > 0 and not hasattr(sys, "last_value"):
            self.on_finish()
        self.close(has_finished=has_finished)

    # Waiting

    def _send(self, token: str, label: Label, payload: Tensor) -> None:
        with self._changed:
            # The membership that this process has seen may lag behind the switch that it has been told of.
            if token not in self._links and token not in self._membership.gone:
                self._add_link(token)
            if link := self._links.get(token):
                link.send(label, payload)

    def _receive(self, token: str, label: Label) -> Tensor | None:
        with self._changed:
            self._wait(lambda: (token, label) in self._inbox, token)
            return self._inbox.pop((token, label), None)

    def _result_of(self, poll: Poll) -> Any:
        self._wait(lambda: poll.result is not None)
        return poll.result

    def _wait(self, is_done: Callable[[], bool], token: str | None = None) -> None:
        """Until `is_done()`, or until the process with this token is lost."""
        membership, started = self._membership, time.monotonic()
        with self._changed:
            try:
                while not (is_done() or token in self._membership.gone):
                    membership.check_contact()
                    if self._token in self._membership.gone:
                        self._refuse_exclusion()
                    if is_done():  # The lock was free while it caught up.
                        break
                    # One that is itself waiting is seldom the culprit, and gets twice the time.
                    is_bystander = token in membership.beats and membership.beats[token][1]
                    if token is not None and time.monotonic() - started > self.timeout * (1 + is_bystander):
                        membership.accuse(token)
                    membership.is_waiting = True
                    self._changed.wait(_CHECK_SECONDS)
            finally:
                membership.is_waiting = False

    def _refuse_exclusion(self) -> None:
        raise PeerError(
            f"Rank {self.rank} ends, because the others lost touch with it and went on. Start it again to rejoin."
        )

    def _set_present(self, members: Members) -> None:
        if self._token not in members.values():
            self._refuse_exclusion()
        if members != self.present:
            before, self.present = list(self.present), dict(members)
            self.on_change(before)

    # In other threads

    def _follow_membership(self) -> None:
        latest = self._membership.latest
        if self._token in latest.values():
            for token in set(latest.values()) - self._links.keys() - {self._token}:
                self._add_link(token)
        if self.is_admitted and self._switch is None and self._differs_from_graph(latest):
            # This process promises to pass no boundary from its next one on until it knows the result.
            voters, membership = list(self.switched_to.values()), self._membership
            self._switch = membership.open(
                Poll(
                    f"switch/{self.view}",
                    voters,
                    self._boundaries + 1,
                    lambda votes: [max(votes.values()), list(membership.latest.items())],
                )
            )

    def _differs_from_graph(self, latest: Members) -> bool:
        in_graph = set(self.switched_to.values())
        return bool(in_graph & self._membership.gone or set(latest.values()) - in_graph)

    def _close_dead_links(self) -> None:
        with self._changed:
            dead = [self._links.pop(token) for token in self._links.keys() & self._membership.gone]
        for link in dead:
            link.close()

    def _add_link(self, token: str) -> None:
        def connect() -> dist.ProcessGroupGloo:
            # The wait for the other side holds a client of the store, so each link has its own.
            store = dist.PrefixStore(f"link/{min(token, self._token)}/{max(token, self._token)}", self._connect())
            return dist.ProcessGroupGloo(
                store, int(self._token > token), 2, timedelta(seconds=self._membership.silence)
            )

        self._links[token] = PairLink(connect, partial(self._deliver, token), partial(self._membership.accuse, token))

    def _deliver(self, token: str, label: Label, payload: Tensor) -> None:
        kind, channel, round_index, call = label
        with self._changed:
            if kind == _EXCHANGE:
                self._rounds[token, channel, call, len(payload)][round_index] = payload
            else:
                self._inbox[token, label] = payload
            self._changed.notify_all()


def _heard_by_all(votes: dict[str, list[str]]) -> list[str]:
    return [token for token in votes if all(token in heard for heard in votes.values())]
