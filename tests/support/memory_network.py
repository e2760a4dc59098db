"""Members of one process whose links are queues, so that a test can cut any of them at any frame."""

import itertools
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch

from litflock.strategies.gossip.net.living.line import Line
from litflock.strategies.gossip.net.living.member import Member
from litflock.strategies.gossip.net.living.notices import Notice
from litflock.strategies.gossip.net.living.quorum import Quorum

SECONDS = 60


class _End:
    def __init__(self, network, link_id, near, far):
        self._network, self.id, self.near, self.peer, self.name = network, link_id, near, far.token, far.name
        self.other = None

    def send(self, frame, is_urgent):
        self._network.frames.put((self, frame.packed()))

    def close(self):
        self._network.frames.put((self, None))


class Network:
    """`links` are pairs of names, and by default all. Those in `listeners` serve the sums."""

    def __init__(self, names, links=None, least=None, listeners=None, patience=SECONDS, timeout=SECONDS):
        self.names, self.frames, self.lines, self._ends = names, queue.SimpleQueue(), {}, {}
        self._least, self._listeners = least or len(names) // 2 + 1, listeners or names
        self._times, self._numbers = (timeout, patience), itertools.count()
        #: Gets the sender's name, the receiver's and the bytes. Returns the bytes that arrive, or None.
        self.meddle = lambda sender, receiver, data: data
        self._pool = ThreadPoolExecutor(4 * len(names))
        threading.Thread(target=self._deliver, daemon=True).start()
        for name in names:
            self.revive(name)
        for pair in itertools.combinations(names, 2) if links is None else links:
            self.link(*pair)

    def revive(self, name):
        quorum = Quorum(nodes=dict.fromkeys(self.names, 1), least=self._least, least_to_start=len(self.names))
        own = Notice(token=f"{name}{next(self._numbers)}", name=name, listens=name in self._listeners)
        self.lines[name] = Line(Member(own, quorum, *self._times), SECONDS)

    def link(self, one, other):
        link_id, near, far = str(next(self._numbers)), self.lines[one].member, self.lines[other].member
        ends = _End(self, link_id, near, far), _End(self, link_id, far, near)
        ends[0].other, ends[1].other = ends[1], ends[0]
        self._ends[frozenset((one, other))] = ends
        with near.changed, far.changed:
            for end in ends:
                end.near.mesh.attach(end)

    def cut(self, one, other):
        for end in self._ends.pop(frozenset((one, other)), ()):
            end.near.mesh.detach(end)

    def isolate(self, *names):
        for one, other in itertools.product(names, set(self.names) - set(names)):
            self.cut(one, other)

    def kill(self, name):
        self.isolate(name)
        self.lines[name].member.is_closed = True

    def begin(self, work, names=None):
        """`work(name, line)` in a thread for each. Returns the futures by name."""
        return {name: self._pool.submit(work, name, self.lines[name]) for name in names or self.names}

    def each(self, work, names=None):
        return {name: future.result(SECONDS) for name, future in self.begin(work, names).items()}

    def members_at(self, name):
        return "".join(self.lines[name].member.membership.view.members.values())

    def __enter__(self):
        self.each(lambda _, line: line.start())
        return self

    def __exit__(self, *_):
        for line in self.lines.values():
            line.member.is_closed = True
        self.frames.put(None)
        self._pool.shutdown()

    def _deliver(self):
        for end, data in iter(self.frames.get, None):
            if data is None:
                if end.id in end.other.near.mesh.links:
                    end.other.near.mesh.detach(end.other)
            elif (data := self.meddle(end.near.name, end.name, data)) is not None:
                end.other.near.mesh.receive(end.other, data)


def sum_of(name, line, length=4):
    """Each member gives a bit of its own, so the sum spells who is in it."""
    _, total = line.add_up("exchange", torch.full([length], 2.0 ** (ord(name) - ord("a"))), True)
    assert len(total.unique()) == 1
    return "".join(chr(ord("a") + bit) for bit in range(16) if int(total[0]) >> bit & 1)


def until(condition):
    deadline = time.monotonic() + SECONDS
    while True:
        with suppress(AssertionError):
            if condition():
                return
        assert time.monotonic() < deadline
        time.sleep(0.005)
