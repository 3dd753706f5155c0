"""The two images at one resolution, and what is left of the target once the source is read through a map."""

from copy import copy
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from ..geometry.grid import MIN_SIDE, Axes, Grid, mesh, per_axis
from ..geometry.spline import Spline
from .whitening import Whitening

BLUR = 0.5  # of a cell
WORTH_THINNING = 0.35  # the share of the cells that would be kept


@dataclass(frozen=True)
class Residual:
    """What one reading of the source leaves. Voxels off the mask count as zero."""

    warped: Float[Tensor, "*cells"]  # source(map)
    values: Float[Tensor, "*cells"]  # gain * warped + offset - target, whitened
    gradient: Float[Tensor, "d *cells"]  # of the source where it was read, per cell
    slopes: Float[Tensor, "d *cells"]  # the derivative of `values` in the map, before whitening
    gain: Tensor


class Pair:
    """Images on cells that tile `grid`, `resolution` of them to a unit; on the voxels if those are no finer."""

    def __init__(self, grid: Grid, source: Tensor, target: Tensor, mask: Tensor, resolution: float = np.inf) -> None:
        self.grid = grid
        wanted = [max(2 * MIN_SIDE, resolution * p / max(grid.period)) for p in grid.period]
        self.cells = tuple(round(m) if m < 0.8 * n else n for m, n in zip(wanted, grid.shape, strict=True))
        self.axes: Axes = grid.cells(self.cells)
        if self.cells != grid.shape:
            axes = zip(grid.shape, self.cells, self.axes, grid.step, strict=True)
            blurs = separable.tensors(
                [separable.gaussian_blur(n, x / h, BLUR * n / m * (m < n)) for n, m, x, h in axes], source
            )
            source, target, mask = separable.apply(blurs, torch.stack([source, target * mask, mask]))
            target = target / mask.clamp_min(1e-3)  # Nothing off the mask may leak in,
            mask = (mask / mask.max()) ** 4  # so cells that straddle its rim compare unlike things and count less.
        self.source, self.spline = source, Spline(source)
        self._origin = per_axis([x[0] for x in self.axes], source)
        self._step = per_axis([p / m for p, m in zip(grid.period, self.cells, strict=True)], source)
        self._compare_at(self.axes, target, mask.sqrt())

    def thinned(self, points: int) -> "Pair":
        """The same images, compared at only about so many of the cells that count, if those are many more."""
        share = points / self.count
        if share > WORTH_THINNING:
            return self
        counts = [min(n, max(2 * MIN_SIDE, round(n * share ** (1 / self.grid.dim)))) for n in self.cells]
        kept = [((np.arange(m) + 0.5) * n / m).astype(int) for m, n in zip(counts, self.cells, strict=True)]
        pair, index = copy(self), tuple(torch.from_numpy(i) for i in np.ix_(*kept))
        pair._compare_at([x[i] for x, i in zip(self.axes, kept, strict=True)], self.target[index], self.weight[index])
        return pair if pair.count > points / 2 else self

    def residual(self, points: Float[Tensor, "d *cells"]) -> Residual:
        """At the gain and offset that fit best, so that the images need not share an intensity scale."""
        read, gradient = self.spline.value_and_gradient((points - self._origin).div_(self._step)[None])
        return self._residual(read[0], gradient[0])

    def difference(self, residual: Residual) -> Float[Tensor, "*cells"]:
        """The residual as it would be without whitening."""
        warped = _less(residual.warped * self.weight, self.weight)
        return (warped * _gain(warped, self._plain_target, self.count)).sub_(self._plain_target)

    def whitened_for(self, residual: Residual) -> tuple["Pair", Residual]:
        """The same images with the filter that suits this residual, and the residual under it."""
        pair = copy(self)
        pair._whiten_by(self.whitening.fitted(self.difference(residual)))
        return pair, pair._residual(residual.warped, residual.gradient)

    def _residual(self, warped: Tensor, gradient: Tensor) -> Residual:
        centred = self._centre(warped)
        gain = _gain(centred, self._centred_target, self.count)
        slopes = (gradient * (gain / self._step)).mul_(self.weight)
        return Residual(warped, centred.mul_(gain).sub_(self._centred_target), gradient, slopes, gain)

    def _compare_at(self, axes: Axes, target: Tensor, weight: Tensor) -> None:
        self.axes, self.cells, self.target, self.weight = axes, tuple(target.shape), target, weight
        self.step = tuple(p / m for p, m in zip(self.grid.period, self.cells, strict=True))
        self.positions, self.count = mesh(axes, target), float(weight.square().sum())
        self._whiten_by(Whitening.none(self.grid, self.cells, target))
        self._plain_target = self._centred_target
        self.variance = float(self._plain_target.square().sum()) / self.count

    def _whiten_by(self, whitening: Whitening) -> None:
        self.whitening = whitening
        self._constant = whitening(self.weight)
        self._centred_target = self._centre(self.target)

    def _centre(self, image: Tensor) -> Tensor:
        return _less(self.whitening(image * self.weight), self._constant)


def _less(image: Tensor, pattern: Tensor) -> Tensor:
    """Takes the multiple of `pattern` that fits best out of `image`, in place."""
    return image.addcmul_(pattern, (image * pattern).sum() / pattern.square().sum(), value=-1)


def _gain(image: Tensor, target: Tensor, count: float) -> Tensor:
    return (image * target).sum() / image.square().sum().clamp_min(1e-6 * count)
