"""Keeps Gaussian draws of a map from folding, at the least cost to their spread."""

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from ..geometry.grid import Grid
from ..geometry.jacobian import jacobian_determinant

FLOOR = 0.1  # of the central map's own determinant
WIDTH = 0.02  # units
LOCAL_TRIES = 20


class Unfolding:
    """Around the map `centre`."""

    def __init__(self, centre: Float[Tensor, "d *grid"], grid: Grid) -> None:
        self.centre, self.grid, self.floor = centre, grid, FLOOR * jacobian_determinant(centre, grid)
        self.widths = [max(1, WIDTH / h) for h in grid.step]

    def __call__(self, changes: Float[Tensor, "n d *grid"]) -> Float[Tensor, "n d *grid"]:
        """`centre + change` for each change, smoothed around any fold, and shrunk as a last resort."""
        maps = self.centre + changes
        margins = self._margin(maps)
        for i in (~(margins.flatten(1).amin(1) >= 1)).nonzero().flatten().tolist():
            maps[i] = self._repaired(changes[i], margins[i])
        return maps

    def _repaired(self, change: Tensor, margin: Tensor) -> Tensor:
        for attempt in range(10 * LOCAL_TRIES):
            if attempt < LOCAL_TRIES:
                near = separable.blurred((margin < 3).to(change), self.widths)
                change = torch.lerp(
                    change, separable.blurred(change, self.widths), (2 * near / near.max()).clamp_max(1)
                )
            else:
                change = 0.9 * change
            margin = self._margin(drawn := self.centre + change)
            if margin.min() >= 1:
                return drawn
        return self.centre

    def _margin(self, maps: Tensor) -> Tensor:
        return jacobian_determinant(maps, self.grid).div_(self.floor)
