"""A server's sums, made by the processes among themselves, so that none of them is a bottleneck."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from litflock.strategies.gossip.net.channel import Channel


def weighted_sum(rows: Tensor, weights: NDArray[np.float64]) -> Tensor:
    """As [M + 1]: the weighted sum of rows [k, M], and then the sum of the weights."""
    dtype = torch.promote_types(rows.dtype, torch.float32)
    factors = torch.as_tensor(weights, dtype=dtype).to(rows.device, non_blocking=True)
    # A GPU may round a matrix product to TF32.
    return torch.cat([(factors[:, None] * rows).sum(0), factors.sum().view(1)])


def add_up_in_slices(channel: Channel, values: Tensor) -> Tensor:
    """The sum of `values` over the processes. Each serves one slice, which takes two hops however many they are."""
    padded = torch.nn.functional.pad(values, (0, -len(values) % channel.size)).view(channel.size, -1)
    received, others = padded.clone(), _others(channel)
    channel.post({rank: padded[rank] for rank in others}, {rank: received[rank] for rank in others})()
    received[channel.rank] = received.sum(0)
    channel.post(dict.fromkeys(others, received[channel.rank]), {rank: received[rank] for rank in others})()
    return received.view(-1)[: len(values)]


def add_up_coded(
    channel: Channel, payload: Tensor, own_sum: Tensor, weights: NDArray[np.float64], decode: Callable[[Tensor], Tensor]
) -> Tensor:
    """`weighted_sum` over all nodes, where every process sends its nodes' coded messages to every other."""
    shares = {rank: weights[channel.ranks == rank] for rank in _others(channel)}
    received = {rank: payload.new_empty(len(share), *payload.shape[1:]) for rank, share in shares.items()}
    channel.post(dict.fromkeys(shares, payload.contiguous()), received)()
    total = torch.zeros_like(own_sum)
    # In one order on every process, so that all round alike.
    for rank in range(channel.size):
        total += own_sum if rank == channel.rank else weighted_sum(decode(received[rank]), shares[rank])
    return total


def _others(channel: Channel) -> list[int]:
    return [rank for rank in range(channel.size) if rank != channel.rank]
