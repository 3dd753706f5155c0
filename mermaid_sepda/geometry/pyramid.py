"""The levels of an image pyramid: where images are compared, and how much they are blurred first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from . import separable
from .grid import MIN_SIDE, Axes, Grid
from .spline import Spline

Box = Sequence[tuple[int, int]]
"""The first and last voxel along each axis."""

BLUR = 0.5
"""In steps between points. It leaves 30% of the shortest wave that they hold, and 1% of one half as long."""
RIM_POWER = 4
"""A point that averages over the rim of the data compares unlike things, so it counts as its coverage to this power."""


@dataclass(frozen=True, eq=False)
class Level:
    """Points on the tensor product of `axes`, `step` apart in units, after a Gaussian blur of `widths` voxels."""

    grid: Grid
    axes: Axes
    step: tuple[float, ...]
    widths: tuple[float, ...]
    _matrices: dict[object, list[separable.Banded]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def tiling(cls, grid: Grid, resolution: float = math.inf) -> Self:
        """Cells that tile the image, `resolution` of them along its longest side; the voxels if those are no finer."""
        wanted = [max(2 * MIN_SIDE, resolution * p / max(grid.period)) for p in grid.period]
        cells = [round(m) if m < 0.8 * n else n for m, n in zip(wanted, grid.shape, strict=True)]
        step = tuple(p / m for p, m in zip(grid.period, cells, strict=True))
        widths = tuple(BLUR * n / m * (m < n) for n, m in zip(grid.shape, cells, strict=True))
        return cls(grid, grid.cells(cells), step, widths)

    @classmethod
    def strided(cls, grid: Grid, box: Box, strides: Sequence[float], widths: Sequence[float]) -> Self:
        """Points `strides` voxels apart in `box`."""
        parts = list(zip(box, strides, grid.step, strict=True))
        axes = [np.arange(low + (high - low) % s // 2, high + 0.5, s) * h for (low, high), s, h in parts]
        return cls(grid, axes, tuple(s * h for _, s, h in parts), tuple(widths))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    def thinned(self, share: float) -> tuple[Self, tuple[Tensor, ...]]:
        """About a `share` of the points, evenly spread, and their index among all."""
        counts = [min(n, max(2 * MIN_SIDE, round(n * share ** (1 / self.grid.dim)))) for n in self.shape]
        kept = [((np.arange(m) + 0.5) * n / m).astype(int) for m, n in zip(counts, self.shape, strict=True)]
        step = tuple(h * n / m for h, n, m in zip(self.step, self.shape, counts, strict=True))
        level = replace(self, axes=[x[i] for x, i in zip(self.axes, kept, strict=True)], step=step)
        return level, tuple(torch.from_numpy(i) for i in np.ix_(*kept))

    def reduce(self, images: Float[Tensor, "... grid"]) -> Float[Tensor, "... points"]:
        """The blurred images at the points."""
        if self.shape == self.grid.shape and not any(self.widths):
            return images
        if (key := (images.dtype, images.device)) not in self._matrices:
            parts = zip(self.grid.shape, self.axes, self.grid.step, self.widths, strict=True)
            blurs = [separable.gaussian_blur(n, x / h, width) for n, x, h, width in parts]
            self._matrices[key] = separable.banded(blurs, images)
        return separable.apply(self._matrices[key], images)

    def from_level(self, finer: "Level", values: Tensor) -> Tensor:
        """As `reduce`, from values at the points of a finer level, whose own blur counts towards this one's."""
        parts = zip(self.axes, self.widths, finer.axes, finer.widths, finer.step, self.grid.step, strict=True)
        blurs = [
            separable.gaussian_blur(len(y), (x - y[0]) / gap, max(0.0, wide**2 - narrow**2) ** 0.5 * h / gap)
            for x, wide, y, narrow, gap, h in parts
        ]
        return separable.apply(separable.tensors(blurs, values), values)

    def at_voxels(self, values: Float[Tensor, "... points"]) -> Float[Tensor, "... grid"]:
        """By cubic spline, and constant beyond the points."""
        return separable.apply(self._to_voxels(values), values)

    def gathered(self, image: Float[Tensor, "... grid"]) -> Float[Tensor, "... points"]:
        """The adjoint of `at_voxels`, which keeps an image's sum."""
        return separable.apply(separable.transposed(self._to_voxels(image)), image)

    def _to_voxels(self, like: Tensor) -> list[separable.Banded]:
        if (key := ("voxels", like.dtype, like.device)) not in self._matrices:
            parts = zip(self.axes, self.grid.axes, strict=True)
            self._matrices[key] = separable.banded(
                [separable.spline_within(len(x), y, (x[0], x[-1])) for x, y in parts], like
            )
        return self._matrices[key]

    def observe(self, images: Float[Tensor, "n *grid"], known: Tensor | None) -> tuple[Tensor, Tensor]:
        """As `reduce`, from the `known` voxels alone, and a weight from 0 to 1 for each point.

        `known` is 1 or 0, `[1 or n, *grid]`, or None for all. The weights have as many rows.
        """
        if known is None:
            return self.reduce(images), images.new_ones(1, *self.shape)
        coverage = self.reduce(known)
        best = coverage.amax(tuple(range(1, coverage.dim())), keepdim=True).clamp_min(1e-3)
        return self.reduce(images * known) / coverage.clamp_min(1e-3), (coverage / best) ** RIM_POWER

    def spline(self, images: Float[Tensor, "n *grid"], at_voxels: bool = False) -> Spline:
        """The blurred images, to be read at positions in units. Sampling them `at_voxels` avoids all aliasing."""
        level = replace(self, axes=self.grid.axes, step=self.grid.step) if at_voxels else self
        return level.sampled(level.reduce(images))

    def sampled(self, values: Float[Tensor, "n *points"]) -> Spline:
        """The spline through values at the points."""
        return Spline(values, self.grid.dim, [float(x[0]) for x in self.axes], self.step)
