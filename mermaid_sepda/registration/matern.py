"""The Matern prior (Stein, 1999), whose size, length and smoothness are all fitted to the pair:

    variance of a mode with k waves to a unit = (1 + (2 pi k length)^2)^-exponent / (alpha * volume).

That is the energy alpha / 2 <u, (1 - length^2 Laplacian)^exponent u>. An exponent of 2 penalises bending.
"""

import math
from dataclasses import astuple, dataclass, replace
from typing import Self

import numpy as np

from .deformation import Waves
from .spectrum import WORTH_MOVING, Estimate, Floats, Periodogram, Spectrum, least_variance

LENGTHS = np.geomspace(0.004, 0.5, 27)
"""In units, by factors of 1.4: from finer than any mode to half the image."""
EXPONENTS = np.array([2, 2.25, 2.5, 3, 3.5, 4, 5, 6.5, 9])
"""From bending, under which slopes are just square-integrable, to a spectrum that is nearly Gaussian."""
BENDING_LENGTH = 0.2
"""In units. Waves longer than the image level off, since the affine part stands for them."""
FIRST_SD, LOOSEST_SD = 0.02, 0.025
"""In units: of the velocity at the first level, and the most under a residual that is not noise. Anatomy differs by
about this much once it is aligned affinely, and a looser prior spends its freedom on what has no counterpart."""
STRAIN_MARGIN = 4.0
"""The prior's strain over the fit's. A fit shows only the part that the images decide, and that shrunk."""
SCORING_STEPS = 8
"""For alpha at each length and exponent. Each step about halves the error of its logarithm, or better."""


@dataclass(frozen=True)
class Matern(Spectrum):
    alpha: float
    length: float
    exponent: float
    tempered: bool = False
    texture = 2.3

    @classmethod
    def bending(cls, modes: Waves, sd: float = FIRST_SD) -> Self:
        """The prior of anatomy, with a standard deviation of `sd` units along each axis."""
        shape = cls(1.0, BENDING_LENGTH, 2.0)
        return replace(shape, alpha=float(shape.variances(modes).sum()) / sd**2)

    def variances(self, modes: Waves) -> Floats:
        return _shape(modes.radius, self.length, self.exponent) / (self.alpha * math.prod(modes.grid.period))

    def towards(self, other: Self, share: float) -> Self:
        if share == 1 or not (self.tempered and other.tempered):
            return other
        alpha, length, exponent = (
            a * (b / a) ** share for a, b in zip(astuple(self)[:3], astuple(other), strict=False)
        )
        return replace(other, alpha=alpha, length=length, exponent=exponent)

    def fitted(self, estimate: Estimate) -> Self:
        best = self._likeliest(estimate) if estimate.noisy else self._with_strain_of(estimate)
        total = float(best.variances(estimate.modes).sum())
        return replace(best, alpha=best.alpha * min(1.0, total / least_variance(estimate.modes)))

    def _with_strain_of(self, estimate: Estimate) -> Self:
        loosest, slopes = (
            self.bending(estimate.modes, LOOSEST_SD),
            estimate.modes.radius[: len(estimate.variances)] ** 2,
        )
        expected, seen = slopes @ loosest.variances(estimate.modes)[: len(slopes)], slopes @ estimate.power
        return replace(loosest, alpha=loosest.alpha * max(1.0, float(expected / (STRAIN_MARGIN * seen + 1e-30))))

    def _likeliest(self, estimate: Estimate) -> Self:
        modes, volume = estimate.modes, math.prod(estimate.modes.grid.period)
        seen = Periodogram.of(estimate, np.log1p(modes.radius[: len(estimate.variances)]))
        radius = np.expm1(seen.place)
        before = _shape(radius, self.length, self.exponent) / (self.alpha * volume)
        shapes = _shape(radius, LENGTHS[:, None, None], EXPONENTS[:, None])
        decided = seen.count * (before / (before + seen.noise)) ** 2 + 1e-30
        sizes = np.exp(np.log(before / shapes) @ decided / decided.sum())[..., None]
        for _ in range(SCORING_STEPS):
            total = sizes * shapes + seen.noise
            ratio = (seen.power * shapes / total**2).sum(-1) / (seen.count * shapes / total).sum(-1)
            sizes = (sizes * ratio[..., None].clip(0.1, 10)).clip(1e-20, 0.01)
        cost = seen.cost(sizes * shapes)
        if seen.cost(before) - cost.min() < WORTH_MOVING:
            return replace(self, tempered=True)
        i, j = np.unravel_index(cost.argmin(), cost.shape)
        return type(self)(1 / float(sizes[i, j, 0] * volume), float(LENGTHS[i]), float(EXPONENTS[j]), True)


def _shape(radius: Floats, length: Floats | float, exponent: Floats | float) -> Floats:
    return np.asarray(((1 + (2 * np.pi * radius * length) ** 2) ** -exponent).clip(1e-16))
