"""A filter that turns down the long waves of a residual.

Real pairs differ by shading as well as by noise, and a map that is left to explain shading slides along edges. The
noise is therefore given the spectrum 1 + excess * bell(k), and residuals are divided by its square root. The filter
differs from the identity in a few cosine modes only, so it is cheap on any grid.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from ..geometry import separable
from ..geometry.pyramid import Level

WIDTH = 0.12
"""In units: the bell is the spectrum of a Gaussian this wide, which is the scale of a scanner's bias field."""
TOP_WAVE = 6
"""To a unit. The bell is below 2e-4 there."""
MAX_EXCESS = 30.0
"""Long waves keep a little weight, since misalignment has them too."""
CHANCE = 1.5
"""How much more power white noise may show in the few long waves."""


@dataclass(frozen=True)
class Whitening:
    """For images of `shape`. `cosines` are the leading rows of an orthonormal transform, `power` their noise's."""

    shape: tuple[int, ...]
    cosines: list[Tensor]
    power: Tensor

    @classmethod
    def fitted(cls, level: Level, residuals: Float[Tensor, "n *points"]) -> Self | None:
        """The filter for residuals that have not been whitened, or None if they are white."""
        sides = [n * h for n, h in zip(level.shape, level.step, strict=True)]
        counts = [max(1, min(n // 2, math.ceil(2 * TOP_WAVE * p))) for n, p in zip(level.shape, sides, strict=True)]
        bells = [np.exp(-((np.pi * WIDTH * np.arange(m) / p) ** 2) / 2) for m, p in zip(counts, sides, strict=True)]
        bell = torch.from_numpy(reduce(np.multiply.outer, bells)).to(residuals)
        cosines = separable.tensors(_cosines(counts, level.shape, level.shape), residuals)
        low, waves = (separable.apply(cosines, residuals).square() * bell).sum(), len(residuals) * bell.sum()
        rest = (residuals.square().sum() - low) / (residuals.numel() - waves)
        excess = float(low / waves / rest.clamp_min(1e-12)) - CHANCE
        return cls(level.shape, cosines, 1 + min(excess, MAX_EXCESS) * bell) if excess > 0 else None

    def __call__(self, fields: Tensor) -> Tensor:
        return self._filter(fields, self._cut)

    def undo(self, fields: Tensor) -> Tensor:
        return self._filter(fields, self.power.sqrt() - 1)

    def loss(self, cells: tuple[int, ...]) -> tuple[list[Tensor], Tensor]:
        """The cosines read on other cells, and the share of its power that each loses."""
        return separable.tensors(_cosines(self.power.shape, self.shape, cells), self.power), 1 - 1 / self.power

    def _filter(self, fields: Tensor, change: Tensor) -> Tensor:
        return separable.apply(self._back, separable.apply(self.cosines, fields) * change).add_(fields)

    @cached_property
    def _cut(self) -> Tensor:
        return self.power.rsqrt() - 1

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
