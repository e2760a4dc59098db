"""The links of one process, and the map of all links that it gets from everybody's notices."""

import json
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Protocol

from litflock.common.messages import MalformedMessageError
from litflock.strategies.gossip.net.living.frames import CHUNK_BYTES, Frame, read_json, typed, unpack
from litflock.strategies.gossip.net.living.notices import WITNESS, Notice

#: The ids of the links that lead to a process.
Path = list[str]
_NEWS = "news"


class Link(Protocol):
    """Frames arrive whole and once, or the link breaks. No call blocks."""

    id: str
    #: The token and the name at its other end.
    peer: str
    name: str

    def send(self, frame: Frame, is_urgent: bool) -> None: ...

    def close(self) -> None: ...


class Mesh:
    """`changed` guards this and all that is built on it."""

    def __init__(self, own: Notice) -> None:
        self.token = own.token
        self.changed = threading.Condition()
        #: Set whenever a notice or a link has changed.
        self.has_news = threading.Event()
        self.notices = {own.token: own}
        self.links: dict[str, Link] = {}
        #: The bytes handed to links, by tag.
        self.sent: Counter[Any] = Counter()
        #: What reads each kind of frame.
        self.readers: dict[str, Callable[[Link, list[Any], memoryview], None]] = {_NEWS: self._read_news}
        #: Called with the token and the name of a process that has sent something wrong, and what that was.
        self.on_malformed: Callable[[str, str, str], None] = lambda *_: None
        #: The tokens that get no link any more.
        self.refused: set[str] = set()
        #: Each notice's version and bytes, and for those that are still to be passed on, who has them already.
        self._raw: dict[str, tuple[int, bytes]] = {}
        self._unsent: dict[str, str | None] = {own.token: None}
        self._new_links: set[str] = set()
        self._paths: dict[str, Path] | None = None

    @property
    def own(self) -> Notice:
        return self.notices[self.token]

    def announce(self, **changes: Any) -> None:
        with self.changed:
            if any(getattr(self.own, name) != value for name, value in changes.items()):
                self._put(replace(self.own, **changes), None)

    def paths(self) -> dict[str, Path]:
        """The shortest to each process within reach, over links that both ends vouch for."""
        if self._paths is None:
            self._paths, queue, known = {self.token: []}, deque([self.token]), set(self.own.knows)
            while queue:
                near = self.notices[queue.popleft()]
                relays = near is self.own or (near.card in known and near.role != WITNESS)
                for link, token in near.links.items() if relays else ():
                    far = self.notices.get(token)
                    if token not in self._paths and far and far.links.get(link) == near.token:
                        self._paths[token] = [*self._paths[near.token], link]
                        queue.append(token)
        return self._paths

    def send(self, link_id: str, frame: Frame, tag: str, is_urgent: bool = False) -> None:
        """All that leaves the process passes here. A frame for a link that has broken is lost."""
        if link := self.links.get(link_id):
            self.sent["control"] += len(frame.header)
            if size := sum(map(len, frame.parts)):
                self.sent[tag] += size
            link.send(frame, is_urgent)

    def spread_news(self) -> None:
        """A notice goes only to those that its author has no link to, since the author tells the others itself."""
        if self.token in self._unsent:
            version = self._raw.get(self.token, (0, b""))[0] + 1
            self._raw[self.token] = version, json.dumps(self.own, default=vars, separators=(",", ":")).encode()
        if not (self._unsent or self._new_links):
            return
        told = {token: set(self.notices[token].links.values()) for token in self._raw if token != self.token}
        for link in list(self.links.values()):
            due = self._raw if link.id in self._new_links else [t for t, by in self._unsent.items() if by != link.peer]
            self._send_news(
                link, (token for token in due if token != link.peer and link.peer not in told.get(token, ()))
            )
        self._unsent, self._new_links = {}, set()

    # For the links' threads

    def attach(self, link: Link, dialling_seconds: float = 0.0) -> None:
        with self.changed:
            if link.peer in self.refused or link.peer == self.token:
                link.close()
                return
            self.links[link.id] = link
            self._new_links.add(link.id)
            self.announce(links=self._link_ends(), dialling_seconds=round(dialling_seconds, 3))

    def detach(self, link: Link) -> None:
        with self.changed:
            link.close()
            if self.links.get(link.id) is link:
                del self.links[link.id]
                self.announce(links=self._link_ends())

    def receive(self, link: Link, data: bytes) -> None:
        try:
            values, payload = unpack(data)
            if values[0] not in self.readers:
                raise MalformedMessageError("it is of no known kind")
            with self.changed:
                if link.id in self.links:
                    self.readers[values[0]](link, values[1:], payload)
        except MalformedMessageError as error:
            self.refuse(link.peer, link.name, str(error))

    def refuse(self, token: str, name: str, reason: str) -> None:
        with self.changed:
            if token not in self.refused:
                self.refused.add(token)
                self.on_malformed(token, name, reason)
            for link in [link for link in self.links.values() if link.peer == token]:
                self.detach(link)

    def _link_ends(self) -> dict[str, str]:
        return {link.id: link.peer for link in self.links.values()}

    def _put(self, notice: Notice, told_by: str | None) -> None:
        before, self.notices[notice.token] = self.notices.get(notice.token), notice
        if before is None or (before.links, before.knows) != (notice.links, notice.knows):
            self._paths = None
        self._unsent[notice.token] = told_by
        self.has_news.set()

    def _send_news(self, link: Link, tokens: Iterable[str]) -> None:
        batches, room = list[list[str]](), 0
        for token in tokens:
            if (room := room - len(self._raw[token][1])) < 0:
                batches.append([])
                room = CHUNK_BYTES - len(self._raw[token][1])
            batches[-1].append(token)
        for batch in batches:
            index = [[token, self._raw[token][0], len(self._raw[token][1])] for token in batch]
            self.send(link.id, Frame.of([_NEWS, *index], [self._raw[token][1] for token in batch]), "control", True)

    def _read_news(self, link: Link, index: list[Any], payload: memoryview) -> None:
        for token, version, size in typed(list[tuple[str, int, int]], index):
            raw, payload = payload[:size], payload[size:]
            if token != self.token and version > self._raw.get(token, (0, b""))[0]:
                notice = typed(Notice, read_json(bytes(raw)))
                if notice.token != token or (token == link.peer and notice.name != link.name):
                    raise MalformedMessageError("its notice is in another's name")
                self._raw[token] = version, bytes(raw)
                self._put(notice, link.peer)
