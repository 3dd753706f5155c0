"""Mutual information as a likelihood (Roche, Malandain and Ayache, 2000): each target intensity t is drawn from a law
that depends on the warped source's w alone,

    loss = -sum of log p(t | w) / dispersion.

p is a Parzen estimate from the joint histogram, renewed between solves. The weights are its Fisher information.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import separable
from ..geometry.spline import Spline
from .dispersion import calibration
from .likelihood import Comparison, Likelihood, Misfit

BINS, PARZEN = 64, 1.5
"""Along each axis of the histogram, and the standard deviation of its blur in bins: about the noise of a scan."""
RANGE = 5.0
"""In standard deviations. Brighter and darker voxels share the outer bins, so that a few cannot crowd out the rest."""
STRAYS = 0.01
"""The share of each law that is uniform, which bounds the cost of an unmatched voxel."""


@dataclass(frozen=True, eq=False)
class MutualInformation(Likelihood):
    """`surprise` is each image's -log p at (w, t), and `fisher` the information in each of its rows."""

    surprise: Spline | None = None
    fisher: Float[Tensor, "n bins"] | None = None
    variance: float = 1.0
    area: float = 1.0

    across_contrasts = True

    def __call__(self, at: Comparison) -> Misfit:
        assert self.surprise is not None and self.surprise.frame is not None and self.fisher is not None
        value, slopes = self.surprise.value_and_gradient(torch.stack([at.warped, at.target], 1))
        weight, (origin, step) = at.weight / (self.variance * self.area), self.surprise.frame
        row = ((at.warped - origin[0]) / step[0]).round_().nan_to_num_().clamp_(0, BINS - 1).long()
        loss = (value * weight).flatten(1).sum(1, dtype=torch.float64)
        return Misfit(loss, slopes[:, 0] * weight, self.fisher.gather(1, row.flatten(1)).view_as(row).mul_(weight))

    def fitted(self, at: Comparison, degrees: float) -> Self:
        joint, low, step = _histograms(at)
        chance = joint / joint.sum(2, keepdim=True)
        surprise = -chance.log()
        fisher = (chance * torch.gradient(surprise, dim=1)[0].square()).sum(2) / step[0] ** 2
        plain = type(self)(Spline(surprise, 2, low, step), fisher + STRAYS * fisher.mean(1, keepdim=True))
        variance, area = calibration(at, plain(at), degrees)
        return replace(plain, variance=variance, area=area)

    def unmatched(self, at: Comparison) -> Tensor:
        """The chance that a voxel is one of the strays."""
        assert self.surprise is not None
        return (self.surprise(torch.stack([at.warped, at.target], 1)).exp() * (STRAYS / BINS)).clamp_max(1)

    @property
    def noise(self) -> tuple[float, float]:
        """No variance is fitted, so that of the standardised target stands in."""
        return 1.0, self.area


def mutual_information(at: Comparison) -> Float[Tensor, " n"]:
    """Summed over each image's points, in nats."""
    joint = _histograms(at)[0]
    apart = joint.sum(1, keepdim=True) * joint.sum(2, keepdim=True) / joint.sum((1, 2), keepdim=True)
    return (joint * (joint / apart).log()).sum((1, 2))


def _histograms(at: Comparison) -> tuple[Float[Tensor, "n bins bins"], list[float], list[float]]:
    """Blurred and with the strays added; and the first bin and the step between bins, of w and of t."""
    both = torch.stack([at.warped, at.target.expand_as(at.warped)]).flatten(2).clamp_(-RANGE, RANGE)
    low, high = (x.view(2, 1, 1) for x in both.flatten(1).aminmax(dim=1))
    step = (high - low).clamp_min(1e-6) / (BINS - 1)
    row, column = ((both - low) / step).round_().long()
    weight = at.weight.expand_as(at.warped).flatten(1)
    counts = both.new_zeros(len(row), BINS**2).scatter_add_(1, row * BINS + column, weight).view(-1, BINS, BINS)
    joint = separable.blurred(counts, [PARZEN] * 2)
    joint += STRAYS * (joint.mean(2, keepdim=True) + joint.mean() / 10 + 1e-10)  # An empty row is all strays.
    return joint, low.flatten().tolist(), step.flatten().tolist()
