"""Cauchy residuals whose variance v is measured at each point over many subjects:

    loss = sum(c^2 / 2 * log(1 + (warped - target)^2 / (c^2 v))) / area.

What registration cannot remove is pixel noise, and anatomy that a subject does not share with its reference. Under
these heavy tails a lesion or an extra sulcus does not drag the tissue around it.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from .likelihood import Comparison, Likelihood, Misfit

LEAST_SD = 0.03
"""As a share of the images' standard deviation. It stands for the errors of interpolation and blurring."""
OUTLYING = 2.0
"""c, in standard deviations: such a residual has half weight. It keeps 92% of the efficiency on Gaussian noise."""
POOLED_POINTS = 2.0
"""The variance is pooled over a Gaussian this wide, which gives it about 50 points of each subject in 2D."""
COMMON_SHARE = 0.2
"""Of the mean variance in each point's, so that no place outweighs the typical one more than fivefold."""
OVERLAP = 1.8
"""Blurring makes neighbouring points share their residuals, over this many widths along each axis."""


@dataclass(frozen=True, eq=False)
class Cauchy(Likelihood):
    """`steepness` is the loss's mean curvature as a share of its curvature at zero, and `level` the mean variance."""

    variance: Tensor = field(default_factory=lambda: torch.tensor(1.0))
    level: float = 1.0
    area: float = 1.0
    steepness: float = 1.0
    widening: Tensor | float = 1.0
    """For each image, a factor of c^2."""

    def __call__(self, at: Comparison) -> Misfit:
        residual, weight = at.warped - at.target, at.weight / self.area
        reach = OUTLYING**2 * residual.new_ones(len(residual)) * self.widening
        scaled = residual * (1 / self.variance)
        inflation = residual.mul_(scaled).mul_(1 / reach.view(-1, *[1] * (residual.dim() - 1))).add_(1)
        gradient = scaled.mul_(weight).div_(inflation)
        return Misfit(
            _sums(inflation.log_(), weight) * (reach / 2), gradient, weight * (self.steepness / self.variance)
        )

    def fitted(self, at: Comparison, degrees: float) -> Self:
        """A residual counts by its leverage, as it does in the fit."""
        squares, grid = (at.warped - at.target).square_(), at.level.grid
        known = self.variance.shape == squares.shape[1:] and degrees > 0
        ratio = squares / (OUTLYING**2 * self.variance) if known else squares.new_zeros(())
        sums = torch.stack([(at.leverage * x).sum(0) for x in (1.0, squares, (1 - ratio) / (1 + ratio) ** 2)])
        leverage, total, curvature = sums.flatten(1).sum(1).clamp_min(1e-30).tolist()
        level, pooled = total / leverage, separable.blurred(sums[:2], [POOLED_POINTS] * grid.dim)
        guard = 0.05 * leverage * len(at.weight) / at.weight.sum()
        local = (pooled[1] + guard * level) / (pooled[0] + guard)
        variance = (1 - COMMON_SHARE) * local + COMMON_SHARE * level + LEAST_SD**2
        shared = zip(at.level.widths, grid.step, at.level.step, strict=True)
        area = math.prod(OVERLAP * width * h / gap if width else 1 for width, h, gap in shared)
        return type(self)(variance, level + LEAST_SD**2, area, max(0.3, curvature / leverage))

    def excess(self, at: Comparison) -> Float[Tensor, " n"]:
        squares = _sums((at.warped - at.target).square_().mul_(at.leverage), 1 / self.variance[None])
        return squares / at.leverage.flatten(1).sum(1).clamp_min(1e-30)

    def relaxed(self, excess: Tensor) -> Self:
        return replace(self, widening=excess.clamp_min(1))

    @property
    def noise(self) -> tuple[float, float]:
        return self.level, self.area


def _sums(fields: Float[Tensor, "n *points"], weight: Float[Tensor, "#n *points"]) -> Float[Tensor, " n"]:
    return fields.flatten(1) @ weight.flatten() if len(weight) == 1 else (fields * weight).flatten(1).sum(1)
