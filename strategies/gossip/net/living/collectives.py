"""Collectives whose result is the same on every member that stays, whoever is lost half-way.

Hubs collect the parts and send the result back. Each member keeps its last result. After a change of view, those that
lack it get it from one that has it, and if none has it, all do the collective again. So nothing is voted on in between.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from litflock.common.messages import MalformedMessageError
from litflock.strategies.gossip.net.living.frames import ALIGNMENT, CHUNK_BYTES, typed
from litflock.strategies.gossip.net.living.mail import Bytes, Label, Message
from litflock.strategies.gossip.net.living.member import Member
from litflock.strategies.gossip.net.living.notices import View

#: Raises a `MalformedMessageError` for a part that is not as expected.
Check = Callable[[Any, Bytes], None]

_PART, _RESULT, _AGAIN = "part", "result", "again"
#: A sum goes in pieces. So many are under way at once, which bounds the memory at a hub.
_WINDOW, _LEAST_PIECE_BYTES = 24, 2**16
NOT_FINITE = "it holds NaN or infinity"


class Result(NamedTuple):
    #: The tokens of those that have taken part.
    members: list[str]
    #: One of each for every member, or for a sum only one.
    notes: list[Any]
    parts: list[Bytes]
    #: The view in which it came about.
    ballot: int


class _Superseded(Exception):
    """The view has changed, or is about to."""


class Collectives:
    def __init__(self, member: Member) -> None:
        self._member, self._membership, self._token = member, member.membership, member.token
        self._last: tuple[Result, str] | None = None
        member.membership.on_install = self._pass_on_last

    def gather(self, tag: str, note: Any, data: Bytes, check: Check) -> Result:
        """Every member's note and bytes."""

        def check_all(result: Result) -> None:
            if len(result.parts) != len(result.members):
                raise MalformedMessageError("it is not the collective that was due")
            for token, each, part in zip(result.members, result.notes, result.parts, strict=True):
                if token != self._token:
                    check(each, part)

        return self._complete(tag, partial(self._gather, tag, Message(note, data), check, check_all), check_all)

    def add_up(self, tag: str, values: NDArray[Any], must_be_finite: bool) -> Result:
        """The sum of flat arrays, as bytes. `values` stays as it is."""

        def check(result: Result) -> None:
            if [len(part) for part in result.parts] != [values.nbytes]:
                raise MalformedMessageError("it is not the sum that was due")
            if must_be_finite and not np.isfinite(result.parts[0].view(values.dtype)).all():
                raise MalformedMessageError(NOT_FINITE)

        return self._complete(tag, partial(self._add_up, tag, values, must_be_finite), check)

    def _complete(self, tag: str, attempt: Callable[[View], Result], check: Callable[[Result], None]) -> Result:
        member, membership, tried = self._member, self._membership, None
        while True:
            with member.changed:
                member.wait(lambda: membership.view is not tried and not membership.is_frozen)  # noqa: B023
                view = tried = membership.view
            try:
                if view.done > membership.done:
                    message = self._receive(view, view.holder, _AGAIN)
                    result = self._judged(view.holder, partial(_unpacked, message, check))
                else:
                    result = attempt(view)
            except _Superseded:
                continue
            with member.changed:
                if membership.view is view and not membership.is_frozen:
                    membership.done += 1
                    self._last = result, tag
                    member.mail.discard(self._is_stale)
                    return result

    def _gather(self, tag: str, own: Message, check: Check, check_all: Callable[[Result], None], view: View) -> Result:
        hub = view.hubs[0]
        if hub != self._token:
            self._send(view, hub, _PART, 0, [tag, own.note], [own.data], tag)
            result = self._judged(hub, partial(_unpacked, self._receive(view, hub, _RESULT), check_all))
            self._judged(hub, lambda: _expect(result.members == list(view.members), "it is of other members"))
            result.parts[result.members.index(self._token)] = own.data
            return result

        def checked(message: Message) -> Message:
            their_tag, note = typed(tuple[str, Any], message.note)
            _expect(their_tag == tag, f"it is not the {tag} message that was due")
            check(note, message.data)
            return Message(note, message.data)

        heard = [
            own if token == hub else self._judged(token, partial(checked, self._receive(view, token, _PART)))
            for token in view.members
        ]
        result = Result(list(view.members), [m.note for m in heard], [m.data for m in heard], view.ballot[0])
        for index, token in enumerate(view.members):
            if token != hub:
                self._send(view, token, _RESULT, 0, *_packed(result, without=index), tag)
        return result

    def _add_up(self, tag: str, values: NDArray[Any], must_be_finite: bool, view: View) -> Result:
        """The hubs take the pieces in turns, so where all listen, each sends what it would in a ring all-reduce."""
        me, total, note = self._token, np.empty_like(values), [f"sum of {tag}", f"{len(values)} of {values.dtype}"]
        length = min(CHUNK_BYTES, max(_LEAST_PIECE_BYTES, -(-values.nbytes // len(view.hubs)) + 15)) // values.itemsize
        count, window = -(-len(values) // length), max(_WINDOW, 2 * len(view.hubs))

        def hub_of(index: int) -> str:
            return view.hubs[index % len(view.hubs)]

        def piece(array: NDArray[Any], index: int) -> NDArray[Any]:
            return array[index * length : (index + 1) * length]

        def take(token: str, kind: str, index: int) -> NDArray[Any]:
            message = self._receive(view, token, kind, index)
            is_right = message.note == note and len(message.data) == piece(values, index).nbytes
            self._judged(token, lambda: _expect(is_right, f"it is not the sum of {note[1]} that was due"))
            return message.data.view(values.dtype)

        def serve(index: int) -> None:
            parts = {
                token: piece(values, index) if token == me else take(token, _PART, index) for token in view.members
            }
            first, *others = parts.values()
            out = piece(total, index)
            with np.errstate(all="ignore"):
                np.add(first, others[0], out=out) if others else np.copyto(out, first)
                for part in others[1:]:
                    out += part
            if must_be_finite and others and not np.isfinite(out).all():
                sizes = {t: np.nan_to_num(np.abs(part).max(), nan=np.inf) for t, part in parts.items() if t != me}
                self._judged(max(sizes, key=sizes.__getitem__), lambda: _expect(False, NOT_FINITE))
            for token in parts.keys() - {me}:
                self._send(view, token, _RESULT, index, note, [out.view(np.uint8)], tag)

        # Serving runs half a window behind sending and ahead of receiving, so that no piece waits for a round trip.
        for ahead in range(count + window):
            if ahead < count and hub_of(ahead) != me:
                self._send(view, hub_of(ahead), _PART, ahead, note, [piece(values, ahead).view(np.uint8)], tag)
            if 0 <= (index := ahead - window // 2) < count and hub_of(index) == me:
                serve(index)
            if (index := ahead - window) >= 0 and hub_of(index) != me:
                out = piece(total, index)
                out[:] = take(hub_of(index), _RESULT, index)
                if must_be_finite and not np.isfinite(out).all():
                    self._judged(hub_of(index), lambda: _expect(False, NOT_FINITE))
        return Result(list(view.members), [None], [total.view(np.uint8)], view.ballot[0])

    def _judged(self, sender: str, read: Callable[[], Any]) -> Any:
        try:
            return read()
        except MalformedMessageError as error:
            self._member.complain(sender, str(error))
            raise _Superseded from None

    def _send(self, view: View, token: str, kind: str, index: int, note: Any, buffers: list[Any], tag: str) -> None:
        self._member.send(token, (kind, view.ballot[0], self._membership.done + 1, index), note, buffers, tag)

    def _receive(self, view: View, token: str, kind: str, index: int = 0) -> Message:
        member, membership = self._member, self._membership
        key = token, (kind, view.ballot[0], membership.done + 1, index)
        with member.changed:
            member.wait(lambda: key in member.mail.inbox or membership.view is not view)
            if membership.view is not view:
                raise _Superseded
            return member.mail.inbox.pop(key)

    def _is_stale(self, _: str, label: Label) -> bool:
        kind, ballot, number, _index = label
        is_over = ballot < self._membership.view.ballot[0] or number <= self._membership.done
        return is_over and kind in (_PART, _RESULT, _AGAIN)

    def _pass_on_last(self, view: View) -> None:
        for token in view.behind if view.holder == self._token and self._last else ():
            result, tag = self._last  # type: ignore[misc]
            self._member.mail.send(token, (_AGAIN, view.ballot[0], view.done, 0), *_packed(result), tag)


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise MalformedMessageError(otherwise)


def _packed(result: Result, without: int | None = None) -> tuple[Any, list[Any]]:
    parts = [b"" if index == without else part for index, part in enumerate(result.parts)]
    buffers = [each for part in parts for each in (part, bytes(-len(part) % ALIGNMENT))]
    return [result.members, result.notes, [len(part) for part in parts], result.ballot], buffers


def _unpacked(message: Message, check: Callable[[Result], None]) -> Result:
    members, notes, sizes, ballot = typed(tuple[list[str], list[Any], list[int], int], message.note)
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + size + -size % ALIGNMENT)
    is_whole = len(notes) == len(sizes) and min(sizes, default=0) >= 0 and starts[-1] == len(message.data)
    _expect(is_whole, "its length is not what its header says")
    result = Result(members, notes, [message.data[at:][:size] for at, size in zip(starts, sizes, strict=False)], ballot)
    check(result)
    return result
