"""Gaussian residuals, at the gain and offset that fit each image best:

    loss = |F (gain * warped + offset - target)|^2 / (2 variance area).

F turns down the long waves of shading. `area` is the number of points over which the residual is correlated along
the edges, so variance * area is that of the white noise that would disturb the map as much.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from .dispersion import dispersion
from .likelihood import Comparison, Likelihood, Misfit
from .whitening import Whitening

QUIETEST = 3e-3
"""The least noise, as a share of the target's standard deviation: about the rounding of an 8-bit image."""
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
        weight = at.weight.expand_as(residual) / at.weight.expand_as(residual).sum()
        floor = QUIETEST**2 * float(((at.target - (at.target * weight).sum()).square() * weight).sum())
        variance, area = dispersion(at, residual, slopes if whitening is None else whitening(slopes), degrees, floor)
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


def unexplained(warped: Tensor, target: Tensor, weight: Tensor) -> Float[Tensor, " n"]:
    """The share of each target's variance that no gain and offset of its warped source account for."""
    xx, xy, yy = covariances(warped, target, weight)
    return (1 - xy**2 / (xx * yy).clamp_min(1e-24)).clamp_min(0)


def covariances(x: Tensor, y: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted variance of each image of `x`, its covariance with that of `y`, and the variance of that."""
    both, weight = torch.stack(torch.broadcast_tensors(x, y), 1).flatten(2), weight.flatten(1)[:, None]
    weight = weight / weight.sum(2, keepdim=True).clamp_min(1e-20)
    both -= both @ weight.mT
    xx, xy, _, yy = ((both * weight) @ both.mT).flatten(1).double().T
    return xx, xy, yy
