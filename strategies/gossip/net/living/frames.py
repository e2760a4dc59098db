"""What one gRPC message holds: a header of plain values as JSON, and then up to a chunk of raw bytes."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from litflock.common.messages import MalformedMessageError

CHUNK_BYTES = 2**20
MOST_FRAME_BYTES = 4 * CHUNK_BYTES
ALIGNMENT = 16


class Frame(NamedTuple):
    """The parts are views of the sender's memory, which a link copies only as it sends them."""

    header: bytes
    parts: Sequence[Any] = ()

    @classmethod
    def of(cls, values: Sequence[Any], parts: Sequence[Any] = ()) -> "Frame":
        text = json.dumps(values, separators=(",", ":")).encode()
        return cls(text + b" " * (-(len(text) + 1) % ALIGNMENT) + b"\n", parts)

    def packed(self) -> bytes:
        return b"".join([self.header, *self.parts])


def unpack(data: bytes) -> tuple[list[Any], memoryview]:
    """The header's values, of which the first is the frame's kind, and the bytes that follow."""
    if len(data) > MOST_FRAME_BYTES:
        raise MalformedMessageError(f"it has a frame of {len(data):,} bytes, and the limit is {MOST_FRAME_BYTES:,}")
    end = data.find(b"\n")
    values = read_json(data[: max(end, 0)])
    if not (isinstance(values, list) and values and isinstance(values[0], str)):
        raise MalformedMessageError("its header names no kind of message")
    return values, memoryview(data)[end + 1 :]


def read_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise MalformedMessageError("it is not in litflock's format") from None


def chunks_of(buffers: Sequence[Any]) -> Iterator[list[memoryview]]:
    """The buffers' bytes as one run, cut into chunks with no copy. No bytes give one empty chunk."""
    chunk, room = list[memoryview](), CHUNK_BYTES
    for buffer in buffers:
        rest = memoryview(buffer)
        while len(rest):
            if not room:
                yield chunk
                chunk, room = [], CHUNK_BYTES
            chunk.append(rest[:room])
            rest, room = rest[room:], room - len(chunk[-1])
    yield chunk


def typed(kind: Any, value: Any) -> Any:
    """A value from JSON as the type that is expected, which may be a dataclass or a container. Else it is refused."""
    origin, arguments = _parts_of(kind)
    if kind is Any or type(value) is kind or (kind is float and type(value) is int):
        return value
    if origin is UnionType:
        return None if value is None else typed(arguments[0], value)
    if origin is list and type(value) is list:
        return [typed(arguments[0], each) for each in value]
    if origin is tuple and type(value) is list and len(value) == len(arguments):
        return tuple(map(typed, arguments, value))
    if origin is dict and type(value) is dict:
        return {key: typed(arguments[1], each) for key, each in value.items()}
    if (hints := _fields_of(kind)) and type(value) is dict and value.keys() == hints.keys():
        return kind(**{name: typed(hints[name], each) for name, each in value.items()})
    raise MalformedMessageError(f"it has a {type(value).__name__} in the place of a {getattr(kind, '__name__', kind)}")


@cache
def _parts_of(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(kind), get_args(kind)


@cache
def _fields_of(kind: Any) -> dict[str, Any]:
    if not is_dataclass(kind):
        return {}
    hints = get_type_hints(kind)
    return {each.name: hints[each.name] for each in fields(kind)}
