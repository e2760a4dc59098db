"""The mesh's links as gRPC streams: it takes calls, dials, and dials again."""

import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import litflock
from litflock.common.messages import MalformedMessageError
from litflock.strategies.gossip.net.living import rpc
from litflock.strategies.gossip.net.living.frames import Frame, typed, unpack
from litflock.strategies.gossip.net.living.member import log
from litflock.strategies.gossip.net.living.mesh import Mesh
from litflock.strategies.gossip.net.living.ping import answer_ping
from litflock.strategies.gossip.net.roster.cards import Card
from litflock.strategies.gossip.net.roster.folder import Roster

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0
#: The version, the link's id, the token, the name, and the seconds that connecting took.
_HELLO = tuple[str, str, str, str, float]


@dataclass(frozen=True)
class Target:
    address: str
    card: Card | None = None
    #: Whether it would dial this process too, and may do so first.
    dials_first: bool = False


class StreamLink:
    def __init__(self, link_id: str = "", card: Card | None = None) -> None:
        self.id, self.card, self.peer, self.name = link_id, card, "", ""
        self._urgent, self._bulk = deque[Frame](), deque[Frame]()
        self._has_frames = threading.Semaphore(0)
        self._is_closed = False
        self.cancel: Callable[[], Any] = lambda: None

    def send(self, frame: Frame, is_urgent: bool) -> None:
        (self._urgent if is_urgent else self._bulk).append(frame)
        self._has_frames.release()

    def close(self) -> None:
        self._is_closed = True
        self._has_frames.release()
        self.cancel()

    def outgoing(self) -> Iterator[bytes]:
        while self._has_frames.acquire() and not self._is_closed:
            yield (self._urgent or self._bulk).popleft().packed()


class Wire:
    """Without a roster nothing is encrypted, and a process is who it says that it is."""

    def __init__(self, mesh: Mesh, silence: float, roster: Roster | None = None) -> None:
        self._mesh, self._silence, self._roster = mesh, silence, roster
        self.listener: rpc.Listener | None = None
        #: By name, why there is no link.
        self.problems: dict[str, str] = {}
        self.other_versions: set[str] = set()
        self._targets: Mapping[str, Target] = {}
        self._dialled: set[str] = set()
        self._closed = threading.Event()

    def listen(self, address: str) -> int:
        self.listener = rpc.Listener(address, self._roster, self._silence, {"Link": self._answer, "Ping": answer_ping})
        return self.listener.port

    def aim_at(self, targets: Mapping[str, Target]) -> None:
        """Keep a link to each of these names from now on. Links to cards that have left the roster end."""
        with self._mesh.changed:
            self._targets = targets
            for name in targets.keys() - self._dialled:
                self._dialled.add(name)
                threading.Thread(target=self._keep_linked, args=[name], name="litflock-dial", daemon=True).start()
            for link in list(self._mesh.links.values()):
                if isinstance(link, StreamLink) and not self._is_listed(link):
                    self._mesh.detach(link)

    def close(self) -> None:
        self._closed.set()
        for link in list(self._mesh.links.values()):
            self._mesh.detach(link)
        if self.listener is not None:
            self.listener.close()

    def _is_listed(self, link: StreamLink) -> bool:
        return self._roster is None or link.card is None or self._roster.card_with(link.card.pem) is not None

    def _keep_linked(self, name: str) -> None:
        pause, has_given_way = 0.0, False
        while not self._closed.wait(pause):
            target = self._targets.get(name)
            if target is None or any(link.name == name for link in list(self._mesh.links.values())):
                pause, has_given_way = _LONGEST_PAUSE_SECONDS, False
            elif target.dials_first and not has_given_way:
                pause, has_given_way = 2 * _LONGEST_PAUSE_SECONDS, True
            else:
                began = time.monotonic()
                has_lasted = self._dial(name, target) and time.monotonic() - began > _LONGEST_PAUSE_SECONDS
                pause = 0 if has_lasted else min(max(2 * pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)

    def _dial(self, name: str, target: Target) -> bool:
        """Returns once the link has ended, and whether there was one."""
        link, began = StreamLink(uuid.uuid4().hex[:12], target.card), time.monotonic()
        seconds: list[float] = []

        with rpc.dial(target.address, self._roster, target.card, self._silence) as channel:
            call = channel.stream_stream(f"/{rpc.SERVICE}/Link")(link.outgoing())
            link.cancel = call.cancel
            try:
                # The listener speaks first, so that a refused caller has sent nothing.
                hello = next(call)
                seconds.append(time.monotonic() - began)
                link.send(self._hello(link.id, seconds[0]), True)
                if self._meet(link, hello, name):
                    self._read(link, call, seconds[0])
                else:
                    self._closed.wait(_LONGEST_PAUSE_SECONDS)
            except rpc.RpcError as error:
                self.problems[name] = rpc.explained(error, target.address, name, self._mesh.own.name)
            except StopIteration:
                self.problems[name] = "it hangs up"
            finally:
                link.close()
        return bool(seconds)

    def _answer(self, requests: Iterator[bytes], card: Card | None, context: Any) -> Iterator[bytes]:
        link = StreamLink(card=card)
        link.cancel = context.cancel
        link.send(self._hello("", 0.0), True)

        def read() -> None:
            try:
                with suppress(rpc.RpcError, StopIteration):
                    if met := self._meet(link, next(requests), card.name if card else None):
                        self._read(link, requests, met[-1])
            finally:
                link.close()

        threading.Thread(target=read, name="litflock-read", daemon=True).start()
        return link.outgoing()

    def _hello(self, link_id: str, seconds: float) -> Frame:
        frame = Frame.of(["hello", litflock.__version__, link_id, self._mesh.token, self._mesh.own.name, seconds])
        self._mesh.sent["control"] += len(frame.header)
        return frame

    def _meet(self, link: StreamLink, data: bytes, expected: str | None) -> tuple[Any, ...]:
        """The other side's greeting, or nothing if it is refused."""
        who = expected or "a host"
        try:
            values = unpack(data)[0][1:]
            if values[:1] != [litflock.__version__]:
                self.other_versions.add(who)
                theirs = "".join(filter(str.isprintable, str(next(iter(values), "?"))[:40]))
                return self._refuse(
                    who, f"it has litflock {theirs}, and this is {litflock.__version__}. Install the same at both"
                )
            hello = _, link_id, link.peer, link.name, _ = typed(_HELLO, values)
        except MalformedMessageError as error:
            return self._refuse(who, f"its greeting is malformed, since {error}")
        if link.name != (expected or link.name) or not link.name.isprintable():
            return self._refuse(who, "another process answers at its address")
        link.id = link.id or link_id
        self.problems.pop(link.name, None)
        self.other_versions.discard(link.name)
        return hello

    def _refuse(self, name: str, reason: str) -> tuple[()]:
        if self.problems.get(name) != reason:
            log.warning(f"There is no link to {name}, because {reason}.")
        self.problems[name] = reason
        return ()

    def _read(self, link: StreamLink, frames: Iterator[bytes], seconds: float) -> None:
        mesh = self._mesh
        with mesh.changed:
            if self._closed.is_set() or not self._is_listed(link):
                return
            mesh.attach(link, seconds)
        try:
            for data in frames:
                mesh.receive(link, data)
        except rpc.RpcError:
            pass
        finally:
            mesh.detach(link)
