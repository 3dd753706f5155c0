"""The smoothing kernel K that turns momentum into velocity, as a Fourier symbol."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from .grid import Grid


class Kernel(Protocol):
    """A periodic convolution that is even along each axis."""

    def symbol(self, grid: Grid, frequencies: Sequence[NDArray[np.int64]]) -> NDArray[np.float64]:
        """The eigenvalues on the tensor product of `frequencies`, which count waves per period."""
        ...


@dataclass(frozen=True)
class GaussianKernel:
    """A sum of Gaussians, each sampled on the grid with unit sum. The default is mermaid's default smoother.

    `weights` are in proportion to the widths unless given. Sampling cuts wide Gaussians at half the period, which
    leaves some eigenvalues slightly negative.
    """

    widths: Sequence[float] = (0.05, 0.1, 0.15, 0.2, 0.25)
    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        widths = np.atleast_1d(np.asarray(self.widths, float))
        weights = widths if self.weights is None else np.atleast_1d(np.asarray(self.weights, float))
        if widths.ndim != 1 or not widths.size or not (np.isfinite(widths) & (widths > 0)).all():
            raise InputError(f"The kernel's widths must be positive numbers, not {self.widths}.")
        if weights.shape != widths.shape or not (weights >= 0).all() or not 0 < weights.sum() < np.inf:
            raise InputError(f"The kernel needs one non-negative weight for each width, not {self.weights}.")
        object.__setattr__(self, "widths", tuple(widths.tolist()))
        object.__setattr__(self, "weights", tuple((weights / weights.sum()).tolist()))

    def symbol(self, grid: Grid, frequencies: Sequence[NDArray[np.int64]]) -> NDArray[np.float64]:
        def factor(width: float, size: int, step: float, k: NDArray[np.int64]) -> NDArray[np.float64]:
            samples = np.exp(-((np.fft.fftfreq(size, 1 / size) * step / width) ** 2) / 2)
            return np.asarray(np.fft.fft(samples / samples.sum()).real[k])

        axes = list(zip(grid.shape, grid.step, frequencies, strict=True))
        terms = [reduce(np.multiply.outer, [factor(width, *axis) for axis in axes]) for width in self.widths]
        return np.tensordot(np.asarray(self.weights), np.stack(terms), 1)


class TabulatedKernel:
    """Any smoother, given by its response to a unit impulse at voxel 0 of the image grid."""

    def __init__(self, response: NDArray[np.floating]) -> None:
        self.shape = response.shape
        self.table = np.fft.rfftn(np.asarray(response, float)).real

    def symbol(self, grid: Grid, frequencies: Sequence[NDArray[np.int64]]) -> NDArray[np.float64]:
        if grid.shape != self.shape:
            raise InputError(f"The kernel was tabulated for shape {self.shape}, not {grid.shape}.")
        return np.asarray(self.table[np.ix_(*frequencies)])


@dataclass(frozen=True)
class SobolevKernel:
    """The inverse of L = bending Laplacian^2 - membrane Laplacian + mass, with the weights of Kim and Mang.

    Derivatives are taken with the longest side of the image as 2 pi, so that whole waves have whole wavenumbers.
    """

    bending: float = 0.1
    membrane: float = 1.0
    mass: float = 1.0

    def __post_init__(self) -> None:
        if not (0 < self.bending < np.inf and 0 <= self.membrane < np.inf and 0 < self.mass < np.inf):
            raise InputError(f"The kernel needs bending > 0, membrane >= 0 and mass > 0, not {self}.")

    def symbol(self, grid: Grid, frequencies: Sequence[NDArray[np.int64]]) -> NDArray[np.float64]:
        waves = [(k * max(grid.period) / period) ** 2 for k, period in zip(frequencies, grid.period, strict=True)]
        laplacian = reduce(np.add.outer, waves)
        return np.asarray(1 / (self.bending * laplacian**2 + self.membrane * laplacian + self.mass))
