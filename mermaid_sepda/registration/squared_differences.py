"""Gaussian residuals, at the gain and offset that fit each image best:

    loss = |F (gain * warped + offset - target)|^2 / (2 variance area).

F turns down the long waves of shading. `area` is the number of points over which the residual is correlated along
the edges, so variance * area is that of the white noise that would disturb the map as much.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from scipy.fft import next_fast_len
from torch import Tensor

from ..geometry import separable
from .likelihood import Comparison, Likelihood, Misfit
from .whitening import Whitening

QUIETEST = 3e-3
"""The least noise, as a share of the target's standard deviation: about the rounding of an 8-bit image."""
LEAST_LEFT = 0.3
"""Of the noise, after the fit has absorbed its share. Any less would amplify the error of `degrees`."""
LAG_WINDOW = 0.1
"""In units. Longer lags hold little but sampling error, once `Whitening` has removed the longer waves."""
APPROACH = 10.0
"""A given variance is reached by steps of this factor, since a far too tight fit has many local minima."""


@dataclass(frozen=True, eq=False)
class SquaredDifferences(Likelihood):
    """A given `noise_sd` declares the noise white, and holds wherever the images are not blurred."""

    noise_sd: float | None = None
    variance: float = 1.0
    area: float = 1.0
    whitening: Whitening | None = None

    def __call__(self, at: Comparison) -> Misfit:
        residual, gain, root = regress(at, self.whitening)
        scale = gain * root
        loss = residual.square().flatten(1).sum(1, dtype=torch.float64) / (2 * self.variance * self.area)
        precise = scale / (self.variance * self.area)
        filtered = residual if self.whitening is None else self.whitening(residual)
        return Misfit(loss, filtered.mul_(precise), scale.mul_(precise), self.whitening)

    def fitted(self, at: Comparison, degrees: float) -> Self:
        """Shading is told from deformation only once some has been fitted, which `degrees` shows."""
        residual, gain, root = regress(at, None)
        whitening = Whitening.fitted(at.level, residual) if degrees and self.noise_sd is None else None
        if whitening is not None:
            residual, gain, root = regress(at, whitening)
        slopes = at.slopes * (gain * root)[:, None]
        variance, area = _noise(at, residual, slopes if whitening is None else whitening(slopes), degrees)
        if self.noise_sd is not None and not any(at.level.widths):
            variance, area = max(self.noise_sd**2, min(variance * area, self.variance * self.area) / APPROACH), 1.0
        return replace(self, variance=variance, area=area, whitening=whitening)

    @property
    def noise(self) -> tuple[float, float]:
        return self.variance, self.area


def regress(at: Comparison, whitening: Whitening | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted, filtered residual at the best gain and offset; that gain; and the root of the weights."""
    root, points = at.weight.sqrt(), tuple(range(1, at.weight.dim()))

    def inner(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(points, keepdim=True)

    parts = [root, at.warped * root, at.target * root]
    constant, warped, target = parts if whitening is None else map(whitening, parts)
    size = inner(constant, constant)
    for image in (warped, target):
        image.addcmul_(constant, inner(image, constant) / size, value=-1)
    gain = inner(warped, target) / inner(warped, warped).clamp_min(1e-6 * size)
    return warped.mul_(gain).sub_(target), gain, root


def unexplained(at: Comparison) -> Float[Tensor, " n"]:
    """The share of each target's variance that no gain and offset of its warped source account for."""
    weight = at.weight.flatten(1) / at.weight.flatten(1).sum(1, keepdim=True)
    x, y = (v - (v * weight).sum(1, keepdim=True) for v in (at.warped.flatten(1), at.target.flatten(1)))
    xx, xy, yy = ((a * b * weight).sum(1, dtype=torch.float64) for a, b in ((x, x), (x, y), (y, y)))
    return (1 - xy**2 / (xx * yy).clamp_min(1e-24)).clamp_min(0)


def _noise(at: Comparison, residual: Tensor, slopes: Tensor, degrees: float) -> tuple[float, float]:
    """The variance on the edges, and the sum over lags of the residual's autocorrelation times the gradient's.

    Each degree of freedom has absorbed about one point's worth of noise, on the edges.
    """
    edges, squares, weight = slopes.square().sum(1), residual.square(), at.weight.expand_as(residual)
    count, degrees = float(weight.sum()), degrees * len(residual)
    mean = (at.target * weight).sum() / count
    floor = QUIETEST**2 * float(((at.target - mean).square() * weight).sum()) / count
    on_edges = float((edges * squares).sum() / (edges * weight).sum().clamp_min(1e-30))
    edge_count = float(edges.sqrt().sum().square() / edges.sum().clamp_min(1e-30))
    estimates = (on_edges, edge_count), (float(squares.sum()) / count, count)
    variance = max(x / max(1 - degrees / max(n, 1), LEAST_LEFT) for x, n in estimates)
    if variance <= floor or not edge_count:
        return max(variance, floor), 1.0
    sizes = [next_fast_len(n) for n in at.level.shape]
    lagged = _autocorrelation(residual, sizes) * _autocorrelation(slopes.flatten(0, 1), sizes)
    lags = [np.fft.fftfreq(n, 1 / n) * h for n, h in zip(sizes, at.level.step, strict=True)]
    window = [np.exp(-((lag[None] / LAG_WINDOW) ** 2) / 2) for lag in lags]
    return variance, max(1.0, float(separable.apply(separable.tensors(window, residual), lagged)))


def _autocorrelation(fields: Tensor, cells: list[int]) -> Tensor:
    spectrum = torch.fft.rfftn(fields, s=cells)
    lagged: Tensor = torch.fft.irfftn((spectrum.real.square() + spectrum.imag.square()).sum(0), s=cells)
    return lagged / lagged.flatten()[0]
