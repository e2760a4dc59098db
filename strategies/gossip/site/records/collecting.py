"""Brings every node's record to the process that writes the checkpoint, which need not have the memory for all."""

import mmap
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from litflock.common.checkpoints import map_scratch_file, on_cpu
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.site.store import NodeState

#: The nodes of several processes go through a scratch file where all together take more than this.
IN_MEMORY_BYTES = 2**26
_ALIGNMENT = 64


def collect_records(
    own: Mapping[int, NodeState], channel: Channel, folder: Path | None, through_file: bool | None
) -> dict[int, NodeState]:
    """Copies of all living nodes' records on the first process, and nothing elsewhere. Every process must call it.

    Args:
        folder: Where the scratch file goes. By default into the system's temporary folder.
        through_file: Whether the nodes come one at a time, and wait on the disk. By default they do if they are large.
    """
    if through_file is None:
        through_file = channel.size > 1 and sum(channel.all_gather("checkpoint", _size_of(own))) > IN_MEMORY_BYTES
    if through_file and not channel.may_lose_processes:
        return _through_file(own, channel, folder)
    return on_cpu({node: record for part in channel.gather("checkpoint", own) for node, record in part.items()})


def _through_file(own: Mapping[int, NodeState], channel: Channel, folder: Path | None) -> dict[int, NodeState]:
    arrivals = (
        channel.deliver("checkpoint", {0: own[node]} if node in own else {}, as_views=True)
        for node in range(len(channel.ranks))
    )
    if not channel.is_first:
        for _ in arrivals:
            pass
        return {}
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
    # It has no name, so a kill leaves nothing behind, and it lasts as long as the tensors that map it.
    with tempfile.TemporaryFile(dir=folder) as file:
        outlines = [_written(arrived.popitem()[1], file) for arrived in arrivals]
        file.write(bytes(1))
        file.flush()
        return dict(enumerate(_mapped(outlines, map_scratch_file(file))))


def _written(record: NodeState, file: IO[bytes]) -> NodeState:
    """Append the tensors to the file, and keep only their shapes."""

    def write(tensor: Tensor) -> Tensor:
        file.write(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
        file.write(bytes(-tensor.nbytes % _ALIGNMENT))
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    return apply_to_collection(record, Tensor, write)


def _mapped(outlines: list[NodeState], memory: mmap.mmap) -> list[NodeState]:
    start = 0

    def read(outline: Tensor) -> Tensor:
        nonlocal start
        if not outline.numel():
            return torch.empty_like(outline, device="cpu")
        flat = torch.frombuffer(memory, dtype=outline.dtype, count=outline.numel(), offset=start)
        start += flat.nbytes + -flat.nbytes % _ALIGNMENT
        return flat.view(outline.shape)

    return apply_to_collection(outlines, Tensor, read)


def _size_of(content: Any) -> int:
    sizes: list[int] = []
    apply_to_collection(content, Tensor, lambda tensor: sizes.append(tensor.nbytes))
    return sum(sizes)
