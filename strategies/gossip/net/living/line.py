"""All that a process asks of the others, as calls whose results are tensors and plain values."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from litflock.common.messages import MalformedMessageError
from litflock.strategies.gossip.errors import LeftBehindError
from litflock.strategies.gossip.net.living.collectives import Collectives
from litflock.strategies.gossip.net.living.frames import typed
from litflock.strategies.gossip.net.living.mail import BASE_LIMIT_BYTES, Bytes, Label
from litflock.strategies.gossip.net.living.member import Member
from litflock.strategies.gossip.net.living.notices import Members

#: Raises a `MalformedMessageError` for bytes that are not as expected.
Check = Callable[[Tensor], None]
_WELCOME, _PARCEL = ("welcome", 0, 0, 0), ("parcel", 0, 0, 0)
#: The labels of a rule's messages have this kind, and then the graph's number, the round and the call.
ROUND = "round"


class Line:
    """A site with several devices has one, in the process that speaks for it."""

    def __init__(self, member: Member, start_seconds: float) -> None:
        self.member = member
        self._collectives = Collectives(member)
        self._start_seconds = start_seconds
        self._last_ballot = 0

    # Getting in

    def start(self) -> tuple[str, Members | None]:
        """This life's token, and the founders if it is one of them."""
        is_founder = self.member.start(self._start_seconds)
        return self.member.token, self.member.membership.first_members if is_founder else None

    def fact(self, name: str) -> Any:
        return self.member.fact(name)

    def join(self, offer: dict[str, Any]) -> tuple[Any, Tensor]:
        """Wait to be let in. Returns what the members say of the run, and the parcel that one of them sends."""
        member = self.member
        member.apply(offer, self._start_seconds)
        with member.changed:
            member.wait(lambda: any(label == _WELCOME for _, label in member.mail.inbox))
            welcome = next(each for (_, label), each in member.mail.inbox.items() if label == _WELCOME)
        donor, news = typed(tuple[str, Any], welcome.note)
        if (parcel := member.receive(donor, _PARCEL)) is None:
            raise LeftBehindError(f"{member.title} has lost the peer that was sending it the state. Start it again.")
        return news, _tensor(parcel.data)

    def welcome(self, token: str, donor: str, news: Any, parcel: Tensor | None) -> None:
        self.member.send(token, _WELCOME, [donor, news], [], "checkpoint")
        if parcel is not None:
            self.member.send(token, _PARCEL, None, [parcel.numpy()], "checkpoint")

    # Collectives

    def gather(self, tag: str, message: Tensor | None, check: Check) -> dict[str, Tensor | None]:
        """By token, the message of each that has taken part."""

        def check_part(has_message: Any, data: Bytes) -> None:
            if has_message:
                check(_tensor(data))

        own = torch.empty(0, dtype=torch.uint8, device="cpu") if message is None else message
        members, notes, parts, self._last_ballot = self._collectives.gather(
            tag, message is not None, own.numpy(), check_part
        )
        return {token: _tensor(part) if note else None for token, note, part in zip(members, notes, parts, strict=True)}

    def add_up(self, tag: str, values: Tensor, must_be_finite: bool) -> tuple[list[str], Tensor]:
        """The tokens of those that have taken part, and the sum of their flat tensors, which must stay as it is."""
        members, _, (total,), self._last_ballot = self._collectives.add_up(tag, values.numpy(), must_be_finite)
        return members, _tensor(total).view(values.dtype)

    def stamp(self) -> list[Any]:
        """It is the same on two processes only if they have come to the same point by the same collectives."""
        with self.member.changed:
            return [self.member.membership.view.run, self._last_ballot, self.member.membership.done]

    # Messages to one other process

    def send(self, token: str, label: Label, message: Tensor | None, tag: str) -> None:
        self.member.send(token, label, message is not None, [] if message is None else [message.numpy()], tag)

    def receive(self, token: str, label: Label) -> Tensor | None:
        message = self.member.receive(token, label)
        return _tensor(message.data) if message and message.note else None

    def receive_latest(self, token: str, label: Label, staleness: int, check: Check) -> Tensor | None:
        """That round's message or, with `staleness`, the latest. From a lost process: its last, if there is one."""
        member, (kind, graph, due, call) = self.member, label

        def rounds() -> list[int]:
            return [each[2] for by, each in member.mail.inbox if (by, each[:2], each[3]) == (token, label[:2], call)]

        with member.changed:
            member.wait(lambda: max(rounds(), default=-staleness - 1) >= due - staleness or member.is_gone(token))
            if not (arrived := rounds()):
                return None
            chosen = due if not staleness and due in arrived else max(arrived)
            for earlier in (each for each in arrived if each < chosen):
                del member.mail.inbox[token, (kind, graph, earlier, call)]
            return self._checked(token, member.mail.inbox[token, (kind, graph, chosen, call)].data, check)

    def receive_in_order(self, token: str, labels: list[Label], staleness: int, check: Check) -> list[Tensor | None]:
        """Those that have come, up to the first gap, each once. It waits for all but the last `staleness` of them."""
        member, taken = self.member, []
        with member.changed:
            due = labels[: max(0, len(labels) - staleness)]
            member.wait(lambda: all((token, label) in member.mail.inbox for label in due) or member.is_gone(token))
            for label in labels:
                if (token, label) not in member.mail.inbox:
                    break
                taken.append(self._checked(token, member.mail.inbox.pop((token, label)).data, check))
        return taken

    def forget_graphs_before(self, graph: int) -> None:
        with self.member.changed:
            self.member.mail.discard(lambda _, label: label[0] == ROUND and label[1] < graph)

    def complain(self, token: str, reason: str) -> None:
        self.member.complain(token, reason)

    # Changes of who takes part

    def reach_boundary(self, asks_to_meet: bool) -> list[list[Any]] | None:
        """If the members meet at this boundary: the token, name and offer of each that asks to be let in."""
        if asks_to_meet:
            self.member.renew()
        return self.member.applicants() if self.member.reach_boundary() else None

    def end_meeting(self, joiners: Members) -> None:
        self.member.end_meeting(joiners)

    def why_gone(self, token: str) -> str:
        return self.member.why_gone(token)

    # What only the process with the links has to know

    def begin_run(self, sent: Counter[Any]) -> None:
        with self.member.changed:
            self.member.mesh.sent = sent
            self.member.begin_again()

    def record(self, name: str, value: Any) -> None:
        with self.member.changed:
            self.member.facts[name] = value

    def allow(self, size: int) -> None:
        self.member.mail.limit = BASE_LIMIT_BYTES + size

    def end_waits_if(self, is_told_to_end: Callable[[], bool]) -> None:
        self.member.is_told_to_end = is_told_to_end

    def object_to(self, difference: str) -> None:
        self.member.object_to(difference)

    def waive_quorum(self) -> None:
        self.member.membership.quorum.is_waived = True

    def settle(self, has_finished: bool = False) -> None:
        self.member.settle(has_finished)

    def close(self, farewell: str | None = None) -> None:
        self.member.close(farewell)

    def _checked(self, token: str, data: Bytes, check: Check) -> Tensor | None:
        try:
            check(message := _tensor(data))
        except MalformedMessageError as error:
            if token not in self.member.mesh.own.complaints:
                self.member.complain(token, str(error))
            return None
        return message


def _tensor(data: Bytes) -> Tensor:
    """A message of one chunk lies in gRPC's bytes, which torch must not write to."""
    return torch.from_numpy(data if data.flags.writeable else data.copy())
