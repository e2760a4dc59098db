"""What the sites pool about their inputs, and the Gaussian noise that is drawn from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

#: Band 0 is a sample's mean. The others are half an octave wide, from the highest frequency down.
_BANDS = 16
#: Up to this many channels count as colours, whose covariance is kept. With more, that could give a few rows away.
_MOST_COLOURS = 4


@dataclass(frozen=True)
class Moments:
    """Sums over samples `[channels, ...]`, on the host. They hold no phase, and so nothing of where a value lies."""

    #: [channels]
    total: Tensor
    #: [bands, groups, colours, colours] The products of the channels' Fourier coefficients, and [bands] their number.
    power: Tensor
    counts: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Moments":
        rows = rows.detach().cpu().double()
        means = rows.reshape(*rows.shape[:2], -1).mean(2)
        coefficients = _grouped(_fourier(rows))
        # A mean, unlike the coefficient of frequency 0, does not depend on the sample's size.
        coefficients[..., 0] = _grouped(means)
        products = torch.einsum("ngaf,ngbf->fgab", coefficients, coefficients.conj()).real
        bands = _bands(rows.shape[2:])
        power = products.new_zeros(_BANDS, *products.shape[1:]).index_add_(0, bands, products)
        return cls(means.sum(0), power, bands.bincount(minlength=_BANDS).double() * len(rows))

    @classmethod
    def assumed(cls, channels: int) -> "Moments":
        """Those of standard white noise, for where no site has samples enough to tell of."""
        groups, colours = _grouped(torch.empty(1, channels)).shape[1:]
        power = torch.eye(colours, dtype=torch.float64).repeat(_BANDS, groups, 1, 1)
        return cls(power.new_zeros(channels), power, power.new_ones(_BANDS))

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.total + other.total, self.power + other.power, self.counts + other.counts)

    def counting_as(self, samples: float) -> "Moments":
        factor = samples / self.counts[0]
        return Moments(self.total * factor, self.power * factor, self.counts * factor)

    def draw(self, rows: int, size: Sequence[int], seed: int) -> Tensor:
        """`[rows, channels, *size]`, whose mean and power at each frequency are the expected ones exactly."""
        mean = self.total / self.counts[0]
        # Samples of another size have frequencies in bands that are empty.
        filled = self.counts[1:].nonzero()[:, 0] + 1 if self.counts[1:].any() else torch.zeros(1, dtype=torch.int64)
        nearest = filled[(torch.arange(_BANDS)[:, None] - filled).abs().argmin(1)]
        nearest[0] = 0
        covariance = self.power[nearest] / self.counts[nearest].view(-1, 1, 1, 1)
        centre = _grouped(mean[None])[0]
        covariance[0] = (covariance[0] - centre[:, :, None] * centre[:, None]) * math.prod(size)
        values, vectors = torch.linalg.eigh(covariance)
        roots = (vectors * values.clamp(min=0).sqrt().unsqueeze(-2)) @ vectors.mT

        generator = torch.Generator().manual_seed(seed)
        white = torch.randn(rows, len(mean), *size, generator=generator, dtype=torch.float64, device="cpu")
        white = _fourier(white - white.mean(0))
        white = _grouped(white / white.abs().square().mean(0).sqrt())
        shaped = torch.einsum("fgab,ngbf->ngaf", roots[_bands(size)].to(white.dtype), white)
        shaped = shaped.reshape(rows, len(mean), *size)
        noise = torch.fft.ifftn(shaped, dim=tuple(range(2, shaped.dim())), norm="ortho") if size else shaped
        return noise.real + mean.view(-1, *[1] * len(size))


def _fourier(rows: Tensor) -> Tensor:
    """[rows, channels, frequencies]"""
    if rows.dim() == 2:
        return rows.unsqueeze(2).to(torch.complex128)
    return torch.fft.fftn(rows, dim=tuple(range(2, rows.dim())), norm="ortho").flatten(2)


def _grouped(rows: Tensor) -> Tensor:
    """[rows, groups, colours, ...] Only channels of one group are correlated."""
    return rows.unsqueeze(1 if rows.shape[1] <= _MOST_COLOURS else 2)


def _bands(size: Sequence[int]) -> Tensor:
    squares = torch.zeros((), dtype=torch.float64, device="cpu")
    for length in size:
        squares = squares.unsqueeze(-1) + torch.fft.fftfreq(length, dtype=torch.float64, device="cpu").square()
    # The margin keeps a power of two in one band, however its logarithm rounds.
    bands = (1e-6 - squares.log2()).floor().clamp(1, _BANDS - 1)
    return torch.where(squares > 0, bands, 0).long().flatten()
