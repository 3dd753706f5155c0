"""The two images at one resolution, and what is left of the target once the source is read through a map."""

from copy import copy
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from ..geometry.grid import MIN_SIDE, Grid, mesh, per_axis
from ..geometry.spline import Spline
from .whitening import Whitening

BLUR = 0.5  # of a cell


@dataclass(frozen=True)
class Residual:
    """What one reading of the source leaves. Voxels off the mask count as zero."""

    warped: Float[Tensor, "*cells"]  # source(map)
    values: Float[Tensor, "*cells"]  # gain * warped + offset - target, whitened
    slopes: Float[Tensor, "d *cells"]  # its derivative in the map, before whitening
    gain: Tensor


def straight_line(x: Tensor, y: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gain and offset that take `x` closest to `y`."""
    mean_x, mean_y = ((v * weight).sum() / weight.sum() for v in (x, y))
    lever = (x - mean_x) * weight
    gain = (lever * (y - mean_y)).sum() / (lever * (x - mean_x)).sum().clamp_min(torch.finfo(x.dtype).tiny)
    return gain, mean_y - gain * mean_x


class Pair:
    """Images on cells that tile `grid`, `resolution` of them to a unit; on the voxels if those are no finer."""

    def __init__(self, grid: Grid, source: Tensor, target: Tensor, mask: Tensor, resolution: float = np.inf) -> None:
        self.grid = grid
        wanted = [max(2 * MIN_SIDE, resolution * p / max(grid.period)) for p in grid.period]
        self.cells = tuple(round(m) if m < 0.8 * n else n for m, n in zip(wanted, grid.shape, strict=True))
        self.axes = grid.cells(self.cells)
        if self.cells != grid.shape:
            axes = zip(grid.shape, self.cells, self.axes, grid.step, strict=True)
            blurs = separable.tensors(
                [separable.gaussian_blur(n, x / h, BLUR * n / m * (m < n)) for n, m, x, h in axes], source
            )
            source, target, mask = separable.apply(blurs, torch.stack([source, target * mask, mask]))
            target = target / mask.clamp_min(1e-3)  # Nothing off the mask may leak in,
            mask = (mask / mask.max()) ** 4  # so cells that straddle its rim compare unlike things and count less.
        self.source, self.target, self.weight = source, target, mask.sqrt()
        self.spline = Spline(source)
        self.count = mask.sum()
        self.step = tuple(p / m for p, m in zip(grid.period, self.cells, strict=True))
        self.positions = mesh(self.axes, source)
        self._origin, self._step = per_axis([x[0] for x in self.axes], source), per_axis(self.step, source)
        self.variance = float(((target - (target * mask).sum() / self.count).square() * mask).sum() / self.count)
        self._whiten_by(Whitening.none(grid, self.cells, source))

    def residual(self, points: Float[Tensor, "d *cells"]) -> Residual:
        """At the gain and offset that fit best, so that the images need not share an intensity scale."""
        (read,), (slopes,) = self.spline.value_and_gradient(((points - self._origin) / self._step)[None])
        centred = self._centre(read)
        gain = (centred * self._centred_target).sum() / centred.square().sum().clamp_min(1e-6 * self.count)
        return Residual(read, gain * centred - self._centred_target, slopes * (gain / self._step) * self.weight, gain)

    def difference(self, residual: Residual) -> Float[Tensor, "*cells"]:
        """The residual as it would be without whitening."""
        gain, offset = straight_line(residual.warped, self.target, self.weight.square())
        return (gain * residual.warped + offset - self.target) * self.weight

    def whitened_for(self, residual: Residual) -> "Pair":
        """The same images, with the filter that suits this residual."""
        pair = copy(self)
        pair._whiten_by(self.whitening.fitted(self.difference(residual)))
        return pair

    def _whiten_by(self, whitening: Whitening) -> None:
        self.whitening = whitening
        self._constant = whitening(self.weight)
        self._averager = self._constant / self._constant.square().sum()
        self._centred_target = self._centre(self.target)

    def _centre(self, image: Tensor) -> Tensor:
        image = self.whitening(image * self.weight)
        return image - (image * self._averager).sum() * self._constant
