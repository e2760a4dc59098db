"""A sum of tiles over the nodes, in two hops: each server adds up one slice, and sends it to all."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from litflock.strategies.gossip.algorithms.auto.budget.tiles import Format
from litflock.strategies.gossip.algorithms.links import Links, Party

#: A message starts with a byte of what has gone wrong, one of the plan's check, and two of the other sums' size.
_TROUBLE, _CHECK, _OTHER, _NOTES = 0, 1, slice(2, 4), 4
_NOT_FINITE, _NOT_HEARD = 1, 2
_SIZES_PER_OCTAVE = 2048


def header_bytes(parameters: int, slices: int) -> int:
    """A slice also carries its share of one bit for each parameter, which tells whether it was used."""
    return _NOTES + math.ceil(parameters / (8 * slices))


def noted_size(size: int) -> int:
    """`size`, rounded up to one that two bytes can tell."""
    return _size_of(_code_of(size))


@dataclass(frozen=True, kw_only=True)
class Notes:
    """What the nodes tell each other beside the values."""

    #: [k, P] going out. [P] coming back, for any node.
    is_used: NDArray[np.bool_]
    is_finite: bool
    #: The size of the other sums that the step has made.
    other_bytes: int


@dataclass(frozen=True, kw_only=True)
class Result:
    """But for `own`, it is the same at all nodes that go on."""

    notes: Notes
    living: list[int]
    #: Whether all nodes have had one plan, and every message has arrived.
    is_whole: bool
    #: [servers, count, TILE], and [k, servers, count, TILE] of what each node has put into that.
    total: Tensor
    own: Tensor


class CodedSum:
    """Sends `values` [k, servers, count, TILE] at once. `check` stands for the plan."""

    def __init__(
        self, links: Links, party: Party, values: Tensor, bits: NDArray[np.int64], check: int, notes: Notes
    ) -> None:
        self._links = links
        self._party = party
        self._check = check % 256
        self._format = Format(bits, values.device)
        self._parameters = notes.is_used.shape[1]
        self._header_bytes = header_bytes(self._parameters, len(party.servers))
        self._has_served = False
        code = _code_of(notes.other_bytes)
        headers = np.empty((*values.shape[:2], self._header_bytes), dtype=np.uint8)
        headers[..., :_NOTES] = 0 if notes.is_finite else _NOT_FINITE, self._check, *divmod(code, 256)
        flags = np.zeros((len(values), headers[0, :, _NOTES:].size * 8), dtype=np.bool_)
        flags[:, : self._parameters] = notes.is_used
        headers[..., _NOTES:] = np.packbits(flags, axis=1).reshape(*values.shape[:2], -1)
        body, self._own = self._format.encode(values)
        self._under_way = links.send_slices(_joined(headers, body), party)

    def serve(self) -> None:
        """Wait for the first hop, and start the second."""
        if self._has_served:
            return
        self._has_served = True
        heard = self._under_way.merge()
        headers, parts = self._read(heard.rows)
        header = np.bitwise_or.reduce(headers, axis=1)
        header[:, _CHECK], header[:, _OTHER] = self._check, divmod(_largest_code(headers), 256)
        if not heard.is_whole or (headers[..., _CHECK] != self._check).any():
            header[:, _TROUBLE] |= _NOT_HEARD
        total = parts.sum(1)
        body, rounded = self._format.encode(total)
        # The node that rounds a sum answers for that, as if it had sent so much less itself.
        held, servers = self._links.nodes.tolist(), self._party.servers
        rows = [row for row, node in enumerate(held) if node in servers]
        self._own[rows, [servers.index(held[row]) for row in rows]] -= total.sub_(rounded)
        self._under_way = self._links.send_to_all(_joined(header, body), self._party)

    def finish(self) -> Result:
        self.serve()
        heard = self._under_way.merge()
        headers, total = self._read(heard.rows)
        trouble = int(np.bitwise_or.reduce(headers[:, _TROUBLE]))
        notes = Notes(
            is_used=np.unpackbits(headers[:, _NOTES:])[: self._parameters].astype(np.bool_),
            is_finite=not trouble & _NOT_FINITE,
            other_bytes=_size_of(_largest_code(headers)),
        )
        is_whole = heard.is_whole and not trouble & _NOT_HEARD
        return Result(notes=notes, living=heard.living, is_whole=is_whole, total=total, own=self._own)

    def _read(self, messages: Tensor) -> tuple[NDArray[np.uint8], Tensor]:
        headers, body = messages[..., : self._header_bytes], messages[..., self._header_bytes :]
        return headers.cpu().numpy(), self._format.decode(body, self._own.dtype)


def _joined(headers: NDArray[np.uint8], body: Tensor) -> Tensor:
    return torch.cat([torch.from_numpy(headers).to(body.device), body], -1)


def _largest_code(headers: NDArray[np.uint8]) -> int:
    return int((headers[..., _OTHER] @ np.array([256, 1])).max(initial=0))


def _code_of(size: int) -> int:
    return bisect_left(range(2**16 - 1), size, key=_size_of)


def _size_of(code: int) -> int:
    octave, step = divmod(code, _SIZES_PER_OCTAVE)
    return ((_SIZES_PER_OCTAVE + step) << octave) - _SIZES_PER_OCTAVE
