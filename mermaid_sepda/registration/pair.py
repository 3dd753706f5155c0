"""The two images of a registration, and where each holds data."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from ..geometry import separable
from ..geometry.foreground import foreground
from ..geometry.grid import Grid, mesh, per_axis
from ..geometry.pyramid import Level
from ..geometry.spline import Spline
from .moments import Moments
from .problem import Images

COARSEST = {2: 32, 3: 16}
"""Cells along the longest side of the first level: about the fewest that show an organ's parts."""
FILL_WIDTHS = 1.0, 3.0, 9.0
"""In voxels. What a mask hides is filled from ever farther away, so that no step there rings through the spline."""


@dataclass(frozen=True)
class View:
    """The `images` at one pyramid level, and how far the source holds data there, or None if it does throughout."""

    images: Images
    known: Spline | None

    @cached_property
    def positions(self) -> Float[Tensor, "d *points"]:
        return mesh(self.images.level.axes, self.images.target)

    def thinned(self, points: float) -> Self:
        images = self.images.thinned(points)
        return self if images is self.images else replace(self, images=images)

    def covered(self, points: Float[Tensor, "n d *points"]) -> Float[Tensor, "n *points"]:
        """From 1 where the source holds data at `points` to 0 where it does not. Its outer half voxel fades out."""
        grid = self.images.level.grid
        half, step = per_axis(grid.extent, points) / 2, per_axis(grid.step, points)
        inside = (points - half).abs_().sub_(half).div_(step).amax(1).mul_(-2).add_(1).clamp_(0, 1)
        return inside if self.known is None else inside.mul_((self.known(points) * 4 - 3).clamp_(0, 1))

    def overlap(self, points: Float[Tensor, "n d *points"]) -> Images:
        """With no weight where the maps `points` leave the source's data."""
        weight = self.covered(points).mul_(self.images.weight)
        return replace(self.images, target=self.images.target.expand_as(weight), weight=weight)

    def moments(self, points: Float[Tensor, "n d *points"]) -> Moments:
        return Moments(self.overlap(points).compare(points))


@dataclass(frozen=True)
class Pair:
    """Standardised images. A mask is 1 for the voxels that count, or None for all."""

    grid: Grid
    source: Tensor
    target: Tensor
    source_mask: Tensor | None = None
    target_mask: Tensor | None = None
    _views: dict[tuple[int, ...], View] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def swapped(self) -> Self:
        return type(self)(self.grid, self.target, self.source, self.target_mask, self.source_mask)

    @cached_property
    def tissue(self) -> list[NDArray[Any]]:
        """The intensities of the source's anatomy and of the target's, at the second level. Masks are left out."""
        level, tissue = Level.tiling(self.grid, 2 * COARSEST[self.grid.dim]), []
        for image, mask in ((self.source, self.source_mask), (self.target, self.target_mask)):
            values, weight = level.observe(image[None], None if mask is None else mask[None])
            tissue.append(values[0].cpu().numpy()[anatomy(values[0], weight[0] > 0.5)])
        return tissue

    def view(self, resolution: float = math.inf) -> View:
        """With `resolution` cells along the longest side, or at the voxels if those are no finer."""
        level = Level.tiling(self.grid, resolution)
        if level.shape not in self._views:
            mask, source, known = self.source_mask, self.source, None
            if mask is not None:
                coverage = level.reduce(mask[None])
                source, known = _filled(source, mask), level.sampled(coverage / coverage.max().clamp_min(1e-3))
            counted = None if self.target_mask is None else self.target_mask[None]
            self._views[level.shape] = View(Images.at(level, source[None], self.target[None], counted), known)
        return self._views[level.shape]


def anatomy(image: Tensor, mask: Tensor | None = None) -> NDArray[np.bool_]:
    """All of the `mask` but the background, which may be dark or bright: it is what the image's faces show."""
    faces = torch.cat([image.select(axis, end).flatten() for axis in range(image.dim()) for end in (0, -1)])
    upright = image if faces.median() <= image.mean() else -image
    return foreground(upright.cpu().numpy(), None if mask is None else mask.cpu().numpy())


def _filled(image: Tensor, mask: Tensor) -> Tensor:
    """By normalised convolution."""
    both = torch.stack([image * mask, mask])
    filled = torch.zeros_like(image)
    for width in FILL_WIDTHS[::-1]:
        total, share = separable.blurred(both, [width] * image.dim())
        filled = (total + 1e-3 * filled) / (share + 1e-3)
    return torch.where(mask > 0, image, filled)
