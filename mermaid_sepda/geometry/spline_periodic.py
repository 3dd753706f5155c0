"""Cubic interpolation of periodic vector fields, at positions in units."""

from functools import lru_cache

import numpy as np
import torch
from jaxtyping import Float
from scipy.ndimage import spline_filter1d
from torch import Tensor

from . import separable
from .grid import Grid
from .spline import MARGIN, Spline


@lru_cache(32)
def _prefilter(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """From samples to coefficients, which wrap round for `MARGIN` more at each end."""
    matrix = spline_filter1d(np.eye(size), axis=0, mode="grid-wrap")[np.arange(-MARGIN, size + MARGIN) % size]
    return separable.tensors([matrix], torch.empty(0, dtype=dtype, device=device))[0]


class PeriodicSpline:
    """The interpolant of a field `[channels, *cells]` on any cells that tile `grid`."""

    def __init__(self, field: Float[Tensor, "c *cells"], grid: Grid) -> None:
        cells = field.shape[1:]
        matrices = [_prefilter(n, field.dtype, field.device) for n in cells]
        self.spline = Spline.from_coefficients(separable.apply(matrices, field))
        self.half_voxel, self.period, self.cells = field.new_tensor([grid.step, grid.period, cells])[..., None]
        self.half_voxel = self.half_voxel / 2

    def __call__(self, points: Float[Tensor, "d *points"]) -> Float[Tensor, "c *points"]:
        turns = (points.flatten(1) + self.half_voxel) / self.period
        index = (turns - turns.floor()) * self.cells - 0.5
        return self.spline(index.expand(len(self.spline.coefficients), -1, -1)).reshape(-1, *points.shape[1:])
