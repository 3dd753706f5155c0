"""The two images at one resolution, and what is left of the target once the source is read through a map."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from ..geometry.grid import MIN_SIDE, Grid, mesh, per_axis
from ..geometry.spline import Spline

BLUR = 0.6  # of a cell


@dataclass(frozen=True)
class Residual:
    """`values` = gain * source(map) + offset - target, and its derivative in the map. Both are zero off the mask."""

    values: Float[Tensor, "*cells"]
    slopes: Float[Tensor, "d *cells"]
    gain: Tensor
    offset: Tensor


class Pair:
    """Images on cells that tile `grid`, `resolution` of them to a unit; on the voxels if those are no finer."""

    def __init__(self, grid: Grid, source: Tensor, target: Tensor, mask: Tensor, resolution: float = np.inf) -> None:
        self.grid = grid
        wanted = [max(2 * MIN_SIDE, resolution * p / max(grid.period)) for p in grid.period]
        self.cells = tuple(round(m) if m < 0.8 * n else n for m, n in zip(wanted, grid.shape, strict=True))
        self.axes = grid.cells(self.cells)
        if self.cells != grid.shape:
            axes = zip(grid.shape, self.cells, self.axes, grid.step, strict=True)
            blurs = [separable.gaussian_blur(n, x / h, BLUR * n / m * (m < n)) for n, m, x, h in axes]
            source, target, mask = separable.apply(
                separable.tensors(blurs, source), torch.stack([source, target, mask])
            )
        self.source, self.target, self.weight = source, target, mask.sqrt()
        self.spline = Spline(source)
        self.count = mask.sum()
        self.step = tuple(p / m for p, m in zip(grid.period, self.cells, strict=True))
        self.positions = mesh(self.axes, source)
        self._origin, self._step = per_axis([x[0] for x in self.axes], source), per_axis(self.step, source)
        self._target_mean, self._centred_target = self._centre(target)
        self.variance = float(self._centred_target.square().sum() / self.count)

    def residual(self, points: Float[Tensor, "d *cells"]) -> Residual:
        """At the gain and offset that fit best, so that the images need not share an intensity scale."""
        (values,), (slopes,) = self.spline.value_and_gradient(((points - self._origin) / self._step)[None])
        mean, centred = self._centre(values)
        power = centred.square().sum().clamp_min(torch.finfo(values.dtype).tiny)
        gain = (centred * self._centred_target).sum() / power
        left = gain * centred - self._centred_target
        return Residual(left, slopes * (gain / self._step) * self.weight, gain, self._target_mean - gain * mean)

    def _centre(self, image: Tensor) -> tuple[Tensor, Tensor]:
        mean = (image * self.weight.square()).sum() / self.count
        return mean, (image - mean) * self.weight
