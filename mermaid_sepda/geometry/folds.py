"""A flow never folds, but where it draws out a filament thinner than a voxel, its samples at the voxels can."""

import torch
from jaxtyping import Float
from torch import Tensor

from . import separable
from .grid import Grid
from .jacobian import jacobian_determinant

MOST_FOLDED = 0.005
"""Of the voxels. With more, the map is too fine for the image, and smoothing would change what it says."""
TRIES = 40
"""Together they blur by up to six voxels."""


def folded(maps: Float[Tensor, "n d *grid"], grid: Grid) -> Float[Tensor, "n *grid"]:
    return ~(jacobian_determinant(maps, grid) > 0)


def smoothed_over(map: Float[Tensor, "d *grid"], grid: Grid) -> Float[Tensor, "d *grid"] | None:
    """The map, blurred a voxel at a time around its folds until it has none; None if they are too many."""
    widths, identity = [1.0] * grid.dim, grid.identity(map)
    near = torch.zeros_like(map[0])
    for _ in range(TRIES):
        folds = folded(map[None], grid)[0]
        if not folds.any():
            return map
        if folds.sum() > MOST_FOLDED * folds.numel():
            break
        near = separable.blurred(torch.maximum(near, folds.to(map) * 6.0**grid.dim), widths).clamp_max(1)
        map = torch.lerp(map, identity + separable.blurred(map - identity, widths), near)
    return None
