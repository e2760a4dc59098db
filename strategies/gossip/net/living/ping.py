"""What `litflock ping` asks of another site, and what a site answers, in training or not."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import litflock
from litflock.strategies.gossip.net.living import rpc
from litflock.strategies.gossip.net.roster.cards import Card
from litflock.strategies.gossip.net.roster.folder import Roster

_ROUND_TRIPS, _MEASURING_SECONDS = 5, 0.5
_FIRST_BYTES, _MOST_BYTES, _CHUNK_BYTES = 2**16, 2**26, 2**18
#: A request that is not one of these two is filling, and gets no answer.
_ECHO, _SEND = b"?", b"<"


@dataclass(frozen=True, kw_only=True)
class Answer:
    version: str
    round_trip_seconds: float
    bytes_per_second_up: float
    bytes_per_second_down: float


def answer_ping(requests: Iterator[bytes], *_: Any) -> Iterator[bytes]:
    for request in requests:
        if request == _ECHO:
            yield litflock.__version__.encode()
        elif request == _SEND:
            yield bytes(_FIRST_BYTES)


def ping(roster: Roster, card: Card, seconds: float) -> Answer | str:
    """The answer of a site that listens, or why there is none within about so many seconds."""
    assert card.address is not None
    requests: SimpleQueue[bytes | None] = SimpleQueue()
    with rpc.dial(card.address, roster, card, seconds) as channel:
        replies = channel.stream_stream(f"/{rpc.SERVICE}/Ping")(iter(requests.get, None), timeout=seconds + 60)

        def timed(*sent: bytes) -> float:
            began = time.perf_counter()
            for request in sent:
                requests.put(request)
            for _ in range(sum(request in (_ECHO, _SEND) for request in sent)):
                next(replies)
            return time.perf_counter() - began

        def rate(is_up: bool, trip: float) -> float:
            size = _FIRST_BYTES
            while True:
                filling = [bytes(min(size, _CHUNK_BYTES))] * max(1, size // _CHUNK_BYTES)
                spent = timed(*filling, _ECHO) if is_up else timed(*[_SEND] * (size // _FIRST_BYTES))
                if spent > _MEASURING_SECONDS + 2 * trip or size >= _MOST_BYTES:
                    return size / max(spent - trip, spent / 2)
                size *= 4

        try:
            requests.put(_ECHO)
            version = "".join(filter(str.isprintable, next(replies)[:40].decode(errors="replace")))
            trip = min(timed(_ECHO) for _ in range(_ROUND_TRIPS))
            up, down = rate(True, trip), rate(False, trip)
            return Answer(version=version, round_trip_seconds=trip, bytes_per_second_up=up, bytes_per_second_down=down)
        except rpc.RpcError as error:
            return rpc.explained(error, card.address, card.name, roster.name)
        except StopIteration:
            return "it hangs up"
        finally:
            requests.put(None)
