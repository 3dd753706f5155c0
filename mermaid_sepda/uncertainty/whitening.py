"""A filter that turns down the long waves of a residual.

Real pairs differ by shading as well as by noise, and a map that is left to explain shading slides along edges. The
noise is therefore given the spectrum 1 + excess * bell(k), and residuals are divided by its square root. The filter
differs from the identity in a few cosine modes only, so it is cheap on any grid.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..geometry import separable
from ..geometry.grid import Grid

WIDTH = 0.12  # units; the bell is the spectrum of a Gaussian this wide
TOP_WAVE = 6  # to a unit; the bell is below 2e-4 there
MAX_EXCESS = 30.0
CHANCE = 1.5  # how much more power white noise may show in the long waves


@dataclass(frozen=True)
class Whitening:
    """For images on `cells` that tile `grid`. `cosines` are the leading rows of an orthonormal transform."""

    grid: Grid
    cells: tuple[int, ...]
    cosines: list[Tensor]
    bell: Tensor
    excess: float = 0.0

    @classmethod
    def none(cls, grid: Grid, cells: tuple[int, ...], like: Tensor) -> "Whitening":
        """The filter that changes nothing."""
        counts = [max(1, min(n // 2, math.ceil(2 * TOP_WAVE * p))) for n, p in zip(cells, grid.period, strict=True)]
        bells = [
            np.exp(-((np.pi * WIDTH * np.arange(m) / p) ** 2) / 2) for m, p in zip(counts, grid.period, strict=True)
        ]
        bell = torch.from_numpy(reduce(np.multiply.outer, bells)).to(like)
        return cls(grid, cells, separable.tensors(_cosines(counts, cells, cells), like), bell)

    def __call__(self, fields: Tensor) -> Tensor:
        if not self.excess:
            return fields
        change = separable.apply(self.cosines, fields) * self._cut
        return separable.apply(self._back, change).add_(fields)

    def fitted(self, residual: Tensor) -> "Whitening":
        """The filter for a residual that has not been whitened."""
        low = (separable.apply(self.cosines, residual).square() * self.bell).sum()
        rest = (residual.square().sum() - low) / (residual.numel() - self.bell.sum())
        excess = float(low / self.bell.sum() / rest.clamp_min(1e-12)) - CHANCE
        return replace(self, excess=min(max(0.0, excess), MAX_EXCESS))

    def loss(self, cells: tuple[int, ...]) -> tuple[list[Tensor], Tensor]:
        """The cosines read on other cells, and the share of its power that each loses."""
        cosines = separable.tensors(_cosines(self.bell.shape, self.cells, cells), self.bell)
        return cosines, 1 - 1 / (1 + self.excess * self.bell)

    @cached_property
    def _cut(self) -> Tensor:
        return (1 + self.excess * self.bell).rsqrt() - 1

    @cached_property
    def _back(self) -> list[Tensor]:
        return separable.transposed(self.cosines)


def _cosines(counts: Sequence[int], own: Sequence[int], cells: Sequence[int]) -> list[NDArray[np.float64]]:
    """Read on `cells`, and of unit length on `own` cells."""
    matrices = []
    for count, size, n in zip(counts, own, cells, strict=True):
        k = np.arange(count)[:, None]
        matrices.append(np.cos(np.pi * k * (np.arange(n) + 0.5) / n) * np.sqrt(np.where(k, 2, 1) / size))
    return matrices
