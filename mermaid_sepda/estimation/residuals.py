"""What registration cannot remove: pixel noise, and anatomy that a subject does not share with its reference.

Its size varies over the image, so it is measured point by point. Its tails are heavy, so the loss is Cauchy's: a
lesion or an extra sulcus does not drag the tissue around it.
"""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable

LEAST_SD = 0.03
"""As a share of the images' standard deviation. It stands for the errors of interpolation and blurring."""
OUTLYING = 2.0
"""In standard deviations: a residual of this size has half weight."""
POOLED_POINTS = 2.0
COMMON_SHARE = 0.2


@dataclass(frozen=True)
class Residuals:
    """Their `variance` at each point of a view and its mean, and the `weight` that a point has.

    `steepness` is the loss's mean curvature as a share of its curvature at zero.
    """

    variance: Tensor
    level: float
    weight: Tensor
    steepness: float
    leniency: Tensor | float = 1.0
    """For each image, how many times larger a squared residual must be to count as outlying."""

    @property
    def precision(self) -> Tensor:
        return self.weight * self.steepness / self.variance

    def excess(self, residual: Float[Tensor, "n *points"], leverage: Tensor) -> Float[Tensor, " n"]:
        """Each image's squared residual over the usual, where it has edges."""
        squares = residual.square().mul_(leverage).flatten(1) @ (self.weight / self.variance).flatten()
        return squares / (leverage.flatten(1) @ self.weight.flatten()).clamp_min(1e-30)

    def lenient(self, excess: Float[Tensor, " n"]) -> "Residuals":
        """For images that are still far from registered, whose every edge would otherwise be taken for an outlier."""
        return replace(self, leniency=excess.clamp_min(1))

    def loss(self, residual: Float[Tensor, "n *points"]) -> tuple[Float[Tensor, " n"], Tensor]:
        """The negative log likelihood of each image's residual, and its derivative."""
        reach = OUTLYING**2 * residual.new_ones(len(residual)) * self.leniency
        scaled = residual * (1 / self.variance)
        inflation = (scaled * residual).mul_(1 / reach.view(-1, *[1] * self.weight.dim())).add_(1)
        derivative = scaled.mul_(self.weight).div_(inflation)
        return inflation.log_().flatten(1) @ self.weight.flatten() * (reach / 2), derivative


def tally(
    residual: Float[Tensor, "n *points"], leverage: Tensor, known: Residuals | None
) -> Float[Tensor, "3 *points"]:
    """Sums over subjects for `measure`. A residual counts by its leverage, as it does in the fit."""
    squares = residual.square()
    ratio = torch.zeros_like(squares) if known is None else squares / (OUTLYING**2 * known.variance)
    return torch.stack([(leverage * x).sum(0) for x in (1.0, squares, (1 - ratio) / (1 + ratio) ** 2)])


def measure(sums: Float[Tensor, "3 *points"], weight: Tensor) -> Residuals:
    sums = sums * weight
    leverage, squares, curvature = sums.flatten(1).sum(1).clamp_min(1e-30).tolist()
    level = squares / leverage
    blurs = separable.blurs(weight.shape, [POOLED_POINTS] * weight.dim())
    pooled = separable.apply(separable.tensors(blurs, sums), sums[:2])
    guard = 0.05 * leverage / weight.sum()
    local = (pooled[1] + guard * level) / (pooled[0] + guard)
    variance = (1 - COMMON_SHARE) * local + COMMON_SHARE * level + LEAST_SD**2
    return Residuals(variance, level + LEAST_SD**2, weight, max(0.3, curvature / leverage))
