"""The map of a geodesic, transported semi-Lagrangianly. That bears strong compression, and gives the inverse."""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry.band import Band
from ..geometry.grid import mesh
from ..geometry.spline_periodic import PeriodicSpline
from .runge_kutta import runge_kutta
from .shooting import Geodesic, stable_steps


class Characteristics:
    """The velocity along the geodesic from `momentum`, and the paths that points take through it."""

    def __init__(self, band: Band, momentum: Float[Tensor, "d *nodes"]) -> None:
        self.band = band
        self.steps = max(2, math.ceil(0.6 * stable_steps(band, momentum)))
        # Each step along a path also reads the velocity halfway.
        momenta = Geodesic(band, 2 * self.steps, momentum, mapped=False).momenta
        self.velocities = [PeriodicSpline(band.smooth(m), band.grid) for m in momenta]

    def displacement(self, cells: Sequence[int], inverse: bool = False) -> Float[Tensor, "d *cells"]:
        """Of the map, traced from time 1 back to 0, or of its inverse, traced forwards."""
        start = mesh(self.band.grid.cells(cells), self.band.like)
        velocities = self.velocities if inverse else self.velocities[::-1]
        stages = (velocities[2 * step + half] for step in range(self.steps) for half in (0, 1, 1, 2))
        state = [torch.zeros_like(start)]
        for _ in range(self.steps):
            state = runge_kutta(lambda s: [next(stages)(start + s[0])], state, (-1 if inverse else 1) / self.steps)
        return state[0]
