"""Keeps Gaussian draws of a map from folding, at the least cost to their spread."""

from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from ..geometry.grid import Grid
from ..geometry.jacobian import jacobian_determinant

FLOOR = 0.1  # of the central map's own determinant
WIDTH = 0.02  # units
LOCAL_TRIES = 20


def unfolded(centre: Float[Tensor, "d *grid"], changes: Float[Tensor, "n d *grid"], grid: Grid) -> Iterator[Tensor]:
    """`centre + change` for each change, smoothed around any fold, and shrunk as a last resort."""
    floor = FLOOR * jacobian_determinant(centre, grid)
    maps = centre + changes
    folds = (jacobian_determinant(maps, grid) < floor).flatten(1).any(1).tolist()
    for drawn, change, folded in zip(maps, changes, folds, strict=True):
        yield _repaired(centre, change, floor, grid) if folded else drawn


def _repaired(centre: Tensor, change: Tensor, floor: Tensor, grid: Grid) -> Tensor:
    blurs = separable.tensors(separable.blurs(grid.shape, [max(1, WIDTH / h) for h in grid.step]), centre)
    for attempt in range(10 * LOCAL_TRIES):
        margin = jacobian_determinant(centre + change, grid) / floor
        if (margin >= 1).all():
            return centre + change
        if attempt < LOCAL_TRIES:
            near = separable.apply(blurs, (margin < 3).to(change))
            change = torch.lerp(change, separable.apply(blurs, change), (2 * near / near.max()).clamp_max(1))
        else:
            change = 0.9 * change
    return centre
