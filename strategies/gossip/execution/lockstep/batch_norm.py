"""BatchNorm with the statistics of all nodes' batches. Autograd sends the two pooled means back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from litflock.strategies.gossip.algorithms.precision import wide_dtype, widest_dtype
from litflock.strategies.gossip.site.tensors import NodeTensors


@dataclass
class BatchNormCall:
    """The arguments of `torch.nn.functional.batch_norm`."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    @property
    def channels(self) -> int:
        return self.input.shape[1]

    def pooled(self, shares: Tensor | float, add_up: Callable[[Tensor], Tensor]) -> Tensor:
        """The layer's output. Each row counts by its share, and `add_up` sums a vector over all who take part."""
        x, channels = self.input, self.channels
        per_channel, spatial = (channels, *[1] * (x.dim() - 2)), tuple(range(2, x.dim()))
        exact = widest_dtype(x.device)
        # Sums of squares lose no digits around the batch's own mean.
        centre = x.detach().mean((0, *spatial), dtype=wide_dtype(x)).nan_to_num_()
        centred = x - centre.view(per_channel)
        rows = torch.as_tensor(shares, dtype=exact, device=x.device).expand(len(x)).unsqueeze(1)
        first, second = (((each.sum(spatial) if spatial else each) * rows).sum(0) for each in (centred, centred**2))
        centre, mass = centre.to(exact), rows.sum(0) * x.shape[2:].numel()
        count = torch.full_like(mass, x.numel() // channels)
        sums = torch.cat([first + mass * centre, second + (2 * first + mass * centre) * centre, mass, count])

        total, total_of_squares, mass, count = add_up(sums).split([channels, channels, 1, 1])
        mean = total / mass
        variance = (total_of_squares / mass - mean**2).clamp(min=0)
        self._track(mean, variance * count / (count - 1).clamp(min=1))
        scale = (variance + self.eps).rsqrt()
        scale = scale if self.weight is None else scale * self.weight
        shift = (centre - mean) * scale
        shift = shift if self.bias is None else shift + self.bias
        scale, shift = (each.to(centred.dtype).view(per_channel) for each in (scale, shift))
        return torch.addcmul(shift, centred, scale).to(x.dtype)

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        for running, value in (self.running_mean, mean), (self.running_var, variance):
            if running is not None:
                # As in torch's kernel, this does not count as an edit to a tensor that a graph has saved.
                running.data.lerp_(value.to(running.dtype), self.momentum)


def spread_statistics(tensors: NodeTensors, layers: Iterable[nn.Module]) -> None:
    """Give all nodes the counter, means and variances of the one whose layer has seen the most batches."""
    by_tensor = {id(entry.tensor): tensors.stacks[entry.name][:-1] for entry in tensors.own_buffers()}
    for layer in layers:
        keys = [id(getattr(layer, name)) for name in ("num_batches_tracked", "running_mean", "running_var")]
        if by_tensor.keys() >= set(keys):
            latest = by_tensor[keys[0]].argmax(0, keepdim=True)
            for key in keys:
                by_tensor[key].copy_(by_tensor[key].index_select(0, latest))
