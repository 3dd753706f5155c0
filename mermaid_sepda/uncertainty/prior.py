"""The unknowns of a registration and their Gaussian prior.

The unknowns form a table `[d, 1 + d + modes]`. Row i holds a shift along axis i, row i of a small matrix, and the
Fourier coefficients of the initial velocity's component i, from the longest wave to the shortest. Solvers see the
table divided by its prior standard deviations, which makes the prior a unit Gaussian.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from ..errors import InputError
from ..geometry import separable
from ..geometry.grid import Grid
from ..geometry.kernel import Kernel

NEGLIGIBLE_SYMBOL = 2e-5  # of the kernel's largest eigenvalue
MAX_MODES = {2: 1600, 3: 4000}
SHORTEST_WAVE = 4  # voxels
SHIFT_SD, MATRIX_SD = 0.5, 0.15


class Modes:
    """The real Fourier modes of the velocity: all waves down to the length at which the kernel has died away."""

    def __init__(self, grid: Grid, kernel: Kernel) -> None:
        self.grid, self.kernel = grid, kernel
        reach = 3 * MAX_MODES[grid.dim] ** (1 / grid.dim) / math.prod(grid.period) ** (1 / grid.dim)
        sizes = [min(n, 2 * math.ceil(reach * p / 2) + 1) for n, p in zip(grid.shape, grid.period, strict=True)]
        waves = [separable.frequencies(n) for n in sizes]
        symbol = kernel.symbol(grid, waves).ravel()
        if not (np.isfinite(symbol).all() and symbol[0] > 0):
            raise InputError("The kernel must be finite and must keep a constant field.")
        radius = np.sqrt(reduce(np.add.outer, [(k / p) ** 2 for k, p in zip(waves, grid.period, strict=True)])).ravel()
        held = reduce(np.logical_and.outer, [k * SHORTEST_WAVE <= n for k, n in zip(waves, grid.shape, strict=True)])
        order = np.argsort(radius, kind="stable")
        order = order[held.ravel()[order]]
        # A running median passes over the ripples that sampling leaves along the axes of a wide Gaussian's symbol.
        marks = np.unique(np.geomspace(8, 8 + min(len(order), MAX_MODES[grid.dim]), 80).astype(int))
        faded = [
            n
            for n in marks
            if n >= len(order) or np.median(symbol[order[n * 3 // 4 : n * 5 // 4]]) < NEGLIGIBLE_SYMBOL * symbol[0]
        ]
        last = order[min([*faded, marks[-1], len(order) - 1])]
        kept = order[(radius[order] <= radius[last]) & (abs(symbol[order]) > NEGLIGIBLE_SYMBOL / 4 * symbol[0])]

        self.rows = np.stack(np.unravel_index(kept, sizes))  # [d, modes], rows of `separable.fourier`
        self.radius, self.symbol = radius[kept], symbol[kept]  # waves per unit length, and eigenvalues of K
        self.outside = np.delete(symbol, kept)

    def __len__(self) -> int:
        return len(self.symbol)

    def box(self, count: int) -> tuple[int, ...]:
        """How many Fourier rows along each axis the first `count` modes use."""
        return tuple(int(top + 1) | 1 for top in self.rows[:, :count].max(1, initial=0))

    def place(self, count: int, box: tuple[int, ...], device: torch.device) -> Tensor:
        """Where the first `count` modes lie in a flattened table of Fourier coefficients."""
        return torch.from_numpy(np.ravel_multi_index(tuple(self.rows[:, :count]), box)).to(device)

    def synthesis(self, box: tuple[int, ...], cells: tuple[int, ...], like: Tensor) -> list[Tensor]:
        """Matrices from coefficients to values on `cells`. Each mode has a mean square of 1."""
        return separable.tensors([separable.fourier(n, m).T * n**0.5 for n, m in zip(cells, box, strict=True)], like)


@dataclass(frozen=True)
class Prior:
    """The energy alpha/2 <m, K m> when `exponent` is 1. A larger one gives the velocity the smoother spectrum K^p."""

    modes: Modes
    alpha: float
    exponent: float = 1.0
    affine: bool = True

    @cached_property
    def variances(self) -> NDArray[np.float64]:
        """Of each mode's coefficient in the initial velocity."""
        return self._spectrum(self.modes.symbol)

    def variance_outside(self, count: int) -> float:
        """What the waves beyond the first `count` modes add to each component of the displacement, in squared units."""
        symbol = np.append(self.modes.symbol[count:], self.modes.outside)
        return max(0.0, float(np.sign(symbol) @ self._spectrum(symbol)))  # The signs cancel a sampled kernel's ripples.

    def scaled_to(self, sd: float, strain: float) -> "Prior":
        """With the least alpha that keeps a velocity's standard deviation, and its gradient's, within these."""
        slopes = self.variances @ (2 * np.pi * self.modes.radius) ** 2
        return replace(self, alpha=self.alpha * float(max(self.variances.sum() / sd**2, slopes / strain**2)))

    def towards(self, other: "Prior", share: float) -> "Prior":
        """With the logarithm of each variance moved by `share` of the way."""
        alpha = other.alpha * (self.alpha / other.alpha) ** (1 - share)
        return replace(other, alpha=alpha, exponent=other.exponent + (1 - share) * (self.exponent - other.exponent))

    def sd(self, count: int, like: Tensor) -> Float[Tensor, " columns"]:
        """Of each column of the unknowns, up to `count` modes."""
        affine = np.array([SHIFT_SD] + [MATRIX_SD] * self.modes.grid.dim) * self.affine
        return torch.from_numpy(np.concatenate([affine, np.sqrt(self.variances[:count])])).to(like)

    def _spectrum(self, symbol: NDArray[np.float64]) -> NDArray[np.float64]:
        peak = self.modes.symbol[0]
        return np.asarray(peak * abs(symbol / peak) ** self.exponent / (self.alpha * math.prod(self.modes.grid.period)))
