"""Messages between any two processes that some path joins. A chunk is sent again until its arrival is confirmed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from litflock.common.errors import UsageError
from litflock.common.messages import MalformedMessageError
from litflock.strategies.gossip.net.living.frames import CHUNK_BYTES, Frame, chunks_of, typed
from litflock.strategies.gossip.net.living.mesh import Link, Mesh, Path

#: What a message is for, and three numbers that tell it from the others of its kind.
Label = tuple[str, int, int, int]
Bytes = NDArray[np.uint8]

#: The most that a message may hold until a run says otherwise.
BASE_LIMIT_BYTES = 2**28
_MAIL = "mail"
#: The rest of the path, the sender, the chunks that the sender has got, and this chunk.
_HEADER = tuple[list[str], str, list[int], tuple[int, Label, Any, int, int] | None]
_SMALL_BYTES = 2**14


class Message(NamedTuple):
    #: Plain values.
    note: Any
    data: Bytes


@dataclass
class _Chunk:
    #: Its number, the message's label and note, its place in the message, and the message's size.
    about: list[Any]
    parts: list[memoryview]
    tag: str
    path: Path | None = None


@dataclass
class _Peer:
    sent: int = 0
    unconfirmed: dict[int, _Chunk] = field(default_factory=dict)
    #: All its chunks below this number have come, and these above it.
    floor: int = 0
    above: set[int] = field(default_factory=set)
    to_confirm: list[int] = field(default_factory=list)
    #: The messages that have come in part, each with the places of the chunks that it lacks.
    partial: dict[Label, tuple[Bytes, set[int]]] = field(default_factory=dict)


class Mail:
    """Hold the mesh's lock for every call."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._peers: defaultdict[str, _Peer] = defaultdict(_Peer)
        self.inbox: dict[tuple[str, Label], Message] = {}
        self.limit = BASE_LIMIT_BYTES
        mesh.readers[_MAIL] = self._read

    def send(self, token: str, label: Label, note: Any, buffers: Sequence[Any], tag: str) -> None:
        """The buffers are bytes, which arrive as one run. They must stay as they are until they have arrived."""
        peer, size = self._peers[token], sum(map(len, buffers))
        if size > self.limit:
            raise UsageError(f"A message of {size:,} bytes is more than the {self.limit:,} that the others accept.")
        for place, parts in enumerate(chunks_of(buffers)):
            peer.unconfirmed[peer.sent] = chunk = _Chunk([peer.sent, label, note, place, size], parts, tag)
            peer.sent += 1
            self._dispatch(token, chunk)

    def tend(self, wanted: Collection[str], is_due: bool) -> None:
        """Send again what went along a path that has broken. Confirmations wait until they are `is_due`."""
        mesh = self._mesh
        for token, peer in self._peers.items():
            if token not in wanted:
                peer.unconfirmed.clear()
            for chunk in peer.unconfirmed.values():
                if chunk.path is None or not self._stands(chunk.path):
                    self._dispatch(token, chunk)
            if peer.to_confirm and is_due and token in mesh.paths():
                self._dispatch(token, None)

    def discard(self, is_stale: Callable[[str, Label], bool]) -> None:
        for key in [key for key in self.inbox if is_stale(*key)]:
            del self.inbox[key]
        for token, peer in self._peers.items():
            for label in [label for label in peer.partial if is_stale(token, label)]:
                del peer.partial[label]

    def _stands(self, path: Path) -> bool:
        notices, here = self._mesh.notices, self._mesh.token
        for link in path:
            there = notices[here].links.get(link)
            if there not in notices or notices[there].links.get(link) != here:
                return False
            here = there
        return True

    def _dispatch(self, token: str, chunk: _Chunk | None) -> None:
        mesh, peer = self._mesh, self._peers[token]
        path = mesh.paths().get(token)
        if chunk is not None:
            chunk.path = path
        if path:
            frame = Frame.of([_MAIL, path[1:], mesh.token, peer.to_confirm, chunk and chunk.about])
            peer.to_confirm = []
            if chunk is None:
                mesh.send(path[0], frame, "control", True)
            else:
                mesh.send(path[0], frame._replace(parts=chunk.parts), chunk.tag, chunk.about[-1] < _SMALL_BYTES)

    def _read(self, link: Link, values: list[Any], payload: memoryview) -> None:
        path, sender, confirmed, about = typed(_HEADER, values)
        if about is not None:
            self._check(len(payload), *about[3:])
        if path:
            frame = Frame.of([_MAIL, path[1:], *values[1:]], [payload])
            self._mesh.send(path[0], frame, "relayed", len(payload) < _SMALL_BYTES)
            return
        peer = self._peers[sender]
        for number in confirmed:
            peer.unconfirmed.pop(number, None)
        if about is None:
            return
        number, label, note, place, size = about
        peer.to_confirm.append(number)
        if number >= peer.floor and number not in peer.above:
            peer.above.add(number)
            while peer.floor in peer.above:
                peer.above.remove(peer.floor)
                peer.floor += 1
            if (data := self._assemble(peer, label, place, size, payload)) is not None:
                self.inbox[sender, label] = Message(note, data)
                self._mesh.changed.notify_all()

    def _check(self, length: int, place: int, size: int) -> None:
        if size > self.limit:
            raise MalformedMessageError(f"it has {size:,} bytes, and the limit is {self.limit:,}")
        if place < 0 or length != min(CHUNK_BYTES, size - place * CHUNK_BYTES) or (place and not length):
            raise MalformedMessageError("its length is not what its header says")

    @staticmethod
    def _assemble(peer: _Peer, label: Label, place: int, size: int, payload: memoryview) -> Bytes | None:
        chunk = np.frombuffer(payload, np.uint8)
        if size <= CHUNK_BYTES:
            return chunk
        if label not in peer.partial:
            peer.partial[label] = np.empty(size, np.uint8), set(range(-(-size // CHUNK_BYTES)))
        data, lacking = peer.partial[label]
        if len(data) != size:
            raise MalformedMessageError("its chunks disagree on its size")
        data[place * CHUNK_BYTES :][: len(chunk)] = chunk
        lacking.discard(place)
        return None if lacking else peer.partial.pop(label)[0]
