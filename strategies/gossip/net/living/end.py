"""The channel for a job that goes on without some of its processes. Collectives cover those that are present."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import override

from litflock.common.errors import UsageError
from litflock.common.messages import decode
from litflock.strategies.gossip.errors import DivergedError, LeftBehindError, PeerError
from litflock.strategies.gossip.net.channel import Channel, Exchange, Tag
from litflock.strategies.gossip.net.living import checks
from litflock.strategies.gossip.net.living.exchanges import Exchanges
from litflock.strategies.gossip.net.living.line import Check, Line
from litflock.strategies.gossip.net.living.member import log
from litflock.strategies.gossip.net.living.notices import Members

Result = TypeVar("Result")


@dataclass(kw_only=True)
class Standing:
    """A process's place among the others. It outlasts a run, so that a `test` after a `fit` finds the same members."""

    line: Line
    token: str
    #: Those that took part in the latest collective, and those of the latest switch. Empty until it is let in.
    present: Members
    switched_to: Members
    #: How many switches and graphs there have been, and swaps since the latest switch.
    switches: int = 0
    graphs: int = 0
    swaps: int = 0
    #: What the founders of the current run have agreed on.
    facts: dict[str, Any] = field(default_factory=dict)
    has_trained: bool = False
    is_closed: bool = False

    @classmethod
    def on(cls, line: Line) -> "Standing":
        token, founders = line.start()
        return cls(line=line, token=token, present=founders or {}, switched_to=founders or {})


@dataclass(frozen=True, kw_only=True)
class Meeting:
    """What all members have learnt at the end of a batch. They switch to it at the start of the next."""

    staying: Members
    joiners: Members
    #: By name, what each joiner brings.
    offers: dict[str, Any]
    #: Whether some member's Trainer wants to stop.
    stops: bool = False


class LivingEnd(Channel):
    """The first process is the one that has been in the job longest.

    Args:
        names: Each rank's, as the others know it.
    """

    may_lose_processes = True

    def __init__(
        self, standing: Standing, names: list[str], rank: int, ranks: NDArray[np.int64], device: torch.device
    ) -> None:
        super().__init__(rank, ranks, device)
        self.standing, self.names, self._line = standing, names, standing.line
        #: Called when the processes that are present have changed.
        self.on_change: Callable[[], None] = lambda: None
        #: Under a loss scale, a gradient that is not finite makes all skip the step.
        self.allows_overflow = False
        self._is_alone = False
        self._check: Check = checks.anything
        self._exchanges: Exchanges | None = None
        standing.facts = {}
        self._line.begin_run(self.sent)

    # Who is there

    @property
    @override
    def present(self) -> list[int]:
        return self.ranks_of(self.standing.present) if self._talks else [self.rank]

    @property
    @override
    def is_first(self) -> bool:
        return self.is_admitted and self.present[0] == self.rank

    @property
    @override
    def is_admitted(self) -> bool:
        return bool(self.standing.present)

    @property
    @override
    def members(self) -> tuple[int, list[int]]:
        return self.standing.switches, self.ranks_of(self.standing.switched_to) or [self.rank]

    def ranks_of(self, members: Members) -> list[int]:
        return [self.names.index(name) for name in members.values()]

    @contextmanager
    def on_its_own(self) -> Iterator[None]:
        """Within the block, collectives involve no other process."""
        before, self._is_alone = self._is_alone, True
        try:
            yield
        finally:
            self._is_alone = before

    def agree(self, name: str, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """Once in a run, the members combine their plain values. A process that comes later is told the result."""
        facts = self.standing.facts
        if name not in facts and self.is_admitted:
            topics, values = zip(*self.all_gather("setup", (name, value)), strict=True)
            if other := next((each for each in topics if each != name), None):
                raise UsageError(
                    f"{self.title} is setting up its {name}, and another its {other}. Run the same script."
                )
            self.record(name, combine(list(values)))
        elif name not in facts:
            facts[name] = self._line.fact(name)
        return facts[name]

    def record(self, name: str, value: Any) -> None:
        self.standing.facts[name] = value
        self._line.record(name, value)

    def object_to(self, difference: str) -> None:
        """Tell the members why this process does not ask to be let in."""
        self._line.object_to(difference)

    # Switches

    def meet_if_due(self, stops: bool) -> Meeting | None:
        """Call it after the same batches on every process. It gives a result on all of them, or on none."""
        if (applicants := self._timed(self._line.reach_boundary, stops)) is None:
            return None
        lists, wishes = zip(*self.all_gather("control", (applicants, stops)), strict=True)
        chosen = [each for each in lists[0] if all(each in others for others in lists) and not any(wishes)]
        joiners, offers = {token: name for token, name, _ in chosen}, {name: offer for _, name, offer in chosen}
        return Meeting(staying=dict(self.standing.present), joiners=joiners, offers=offers, stops=any(wishes))

    def let_in(self, meeting: Meeting, donors: Mapping[str, str], parcels: Mapping[str, Tensor]) -> None:
        """Switch to the meeting's members. By a joiner's token: who sends it the state, and what this one sends."""
        standing = self.standing
        self._timed(self._line.end_meeting, meeting.joiners)
        members = {**meeting.staying, **meeting.joiners}
        for token in meeting.joiners:
            news = [members, standing.switches, standing.graphs, standing.facts]
            self._line.welcome(token, donors[token], news, parcels.get(token))
        if members != standing.switched_to:
            self.switch_to(members)

    def join(self, offer: dict[str, Any]) -> tuple[Members, Any]:
        """Wait to be let in. Returns the members to switch to at the first batch, and what one of them has sent."""
        standing = self.standing
        (members, standing.switches, standing.graphs, facts), parcel = self._timed(self._line.join, offer)
        for name, value in facts.items():
            self.record(name, value)
        return members, decode(parcel)

    def switch_to(self, members: Members) -> None:
        standing = self.standing
        lost = standing.switched_to.keys() - standing.present.keys()
        standing.switched_to, standing.switches, standing.swaps = dict(members), standing.switches + 1, 0
        self._set_present([token for token in members if token not in lost])

    # A run's end

    @override
    def report_failure(self, error: BaseException) -> None:
        """Leave at once, so that the others need not wait for this process to end."""
        # An error's text may quote a record or a path, so it stays here.
        farewell = f"failed with a {type(error).__name__}, which its own log explains"
        is_lost = isinstance(error, LeftBehindError)
        self._line.close(None if is_lost else "was stopped" if not isinstance(error, Exception) else farewell)
        self.standing.is_closed = True

    @override
    def close(self) -> None:
        self._line.settle()

    # Collectives

    @override
    def all_gather(self, tag: Tag, value: Any) -> list[Any]:
        is_strict = tag == "exchange" and not self.allows_overflow
        if tag == "exchange" and checks.is_part_of_a_sum(value):
            self._refuse_divergence(not is_strict or value[1] is None or checks.is_finite(value[1]))
            check = checks.part_like(value[0], value[1], is_strict)
        else:
            self._refuse_divergence(not (is_strict and checks.has_nan(value)))
            check = checks.value_like(value, is_strict)
        with self._expecting(check):
            return super().all_gather(tag, value)

    @override
    def broadcast(self, tag: Tag, value: Any, source: int | None = None) -> Any:
        with self._expecting(checks.any_value):
            return super().broadcast(tag, value, source)

    @override
    def stack(self, tag: Tag, tensor: Tensor) -> Tensor:
        with self._expecting(checks.tensor_like(tensor)):
            return super().stack(tag, tensor)

    @override
    def copy_from_first(self, tag: Tag, tensor: Tensor) -> Tensor:
        with self._expecting(checks.tensor_like(tensor)):
            return super().copy_from_first(tag, tensor)

    @override
    def add_up(self, tag: Tag, tensor: Tensor) -> Tensor:
        if not (self._talks and tensor.numel()):
            return tensor
        must_be_finite = tag in ("exchange", "average") and not self.allows_overflow
        # NumPy has no bfloat16.
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
        own = tensor.detach().to("cpu", torch.float32 if is_narrow else tensor.dtype).contiguous().view(-1)
        self._refuse_divergence(not must_be_finite or checks.is_finite(own))
        members, total = self._timed(self._line.add_up, tag, own, must_be_finite)
        self._set_present(members)
        return tensor.copy_(total.view(tensor.shape))

    @override
    def start_swap(self, tag: Tag, messages: Mapping[int, Tensor]) -> Callable[[], dict[int, Tensor]]:
        if not self._talks:
            return dict
        standing = self.standing
        standing.swaps += 1
        label = "swap", standing.switches, standing.swaps, 0
        others = {rank: token for rank, token in self._tokens(standing.present).items() if rank != self.rank}
        for rank, token in others.items():
            self._line.send(token, label, messages.get(rank), tag)

        def wait() -> dict[int, Tensor]:
            arrived = {rank: self._timed(self._line.receive, token, label) for rank, token in others.items()}
            # Whoever is still present after this has been heard by all.
            self.barrier()
            return {
                rank: each for rank, each in arrived.items() if each is not None and others[rank] in standing.present
            }

        return wait

    @override
    def complain(self, rank: int, reason: str) -> None:
        self._line.complain(self._tokens(self.standing.switched_to)[rank], reason)

    @override
    def _send(self, tag: Tag, messages: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Here a process sends the same to all, or nothing."""
        own = messages.get(self.rank)
        if not self._talks:
            return {} if own is None else {self.rank: own}
        heard = self._timed(self._line.gather, tag, own, self._check)
        self._set_present(list(heard))
        tokens = self._tokens(self.standing.present)
        return {rank: message for rank, token in tokens.items() if (message := heard[token]) is not None}

    # A rule's messages

    @override
    def begin_graph(self) -> None:
        standing = self.standing
        standing.graphs += self.is_admitted
        tokens = self._tokens(standing.switched_to)
        self._exchanges = Exchanges(self._line, tokens, standing.graphs, not self.allows_overflow)

    @override
    def post(
        self, sends: Mapping[int, Tensor], inboxes: Mapping[int, Tensor], exchange: Exchange | None = None
    ) -> Callable[[], None]:
        assert self._exchanges is not None and exchange is not None
        return partial(self._timed, self._exchanges.post_latest(sends, inboxes, exchange))

    @override
    def post_in_order(self, sends: Mapping[int, Tensor], staleness: int) -> Callable[[], list[list[Tensor]]]:
        assert self._exchanges is not None
        return partial(self._timed, self._exchanges.post_in_order(sends, staleness))

    # What is said of it

    @property
    def title(self) -> str:
        return f"Rank {self.rank}"

    def _headcount(self) -> str:
        return f"{len(self.nodes_of(self.present))} nodes"

    def _set_present(self, tokens: list[str]) -> None:
        standing, before = self.standing, self.standing.present
        if list(before) == tokens:
            return
        if not standing.switched_to.keys() >= set(tokens):
            raise PeerError(
                f"{self.title} ends, because a peer has sent a result of processes that are not in the run."
            )
        standing.present = now = {token: standing.switched_to[token] for token in tokens}

        def called(name: str) -> str:
            return self._describe(self.names.index(name))

        news = [f"{called(name)} {self._line.why_gone(token)}" for token, name in before.items() if token not in now]
        news += [f"{called(name)} has joined" for token, name in now.items() if token not in before]
        if not before:
            log.warning(f"{self.title} has joined the run, which now has {self._headcount()}.")
        else:
            log.warning(f"{self.title} goes on with {self._headcount()}, because {' and '.join(news)}.")
        self.on_change()

    @property
    def _talks(self) -> bool:
        return self.is_admitted and not self._is_alone

    def _tokens(self, members: Members) -> dict[int, str]:
        return dict(zip(self.ranks_of(members), members, strict=True))

    @contextmanager
    def _expecting(self, check: Check) -> Iterator[None]:
        self._check = check
        try:
            yield
        finally:
            self._check = checks.anything

    def _timed(self, call: Callable[..., Result], *args: Any) -> Result:
        began = time.perf_counter()
        try:
            return call(*args)
        finally:
            self.seconds_waited += time.perf_counter() - began

    def _refuse_divergence(self, is_sound: bool) -> None:
        if self._talks and not is_sound:
            raise DivergedError(
                f"{self.title} has NaN or infinity in what it was about to send. Check the data there, or lower the "
                "learning rate or clip the gradients."
            )
