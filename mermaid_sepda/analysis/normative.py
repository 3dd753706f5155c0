"""What is normal for a cohort: its local tests, calibrated on subjects who had no part in their covariance.

A fitted subject was measured just as a new one is, by the same noisy registration. So cross-validated statistics count
the error of the registration and of the fit, and a new normal subject is exchangeable with them.
"""

from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from ..estimation.regression import Regression
from ..registration.prior import LowRankPrior
from .cohort import CohortEffects
from .local import LocalTests

FOLDS = 6
"""Each covariance then lacks a sixth of the subjects, which makes the test a little cautious."""
MOST_CALIBRATED = 600
"""Subjects whose statistics make the null distribution. They give a 5% limit to better than 1%."""
SHIFT_HANDICAP = 0.8
"""In z. Shifts are three times as many tests as dilations, and this keeps them to a small part of the false alarms."""


@dataclass(frozen=True, eq=False)
class Normative:
    """`sd` is that of each test in normal subjects, and `null` their largest z."""

    tests: LocalTests
    covariance: LowRankPrior
    sd: Float[Tensor, "tests *knots"]
    inside: Tensor
    null: Float[Tensor, " n"]

    @classmethod
    def of(cls, cohort: CohortEffects) -> Self:
        tests, regression, velocities = LocalTests(cohort.atlas), cohort.regression, cohort.velocities
        folds, products = torch.arange(len(velocities), device=velocities.device) % FOLDS, []
        spread = cohort.spread(regression.design)[:, None]
        for fold in range(FOLDS):
            others, own = folds != fold, (folds == fold).nonzero()[: MOST_CALIBRATED // FOLDS, 0]
            covariance = tests.precision(cohort.residuals[others] / spread[others])
            products.append(_products(tests, covariance, _deleted(regression, cohort.residuals, own) / spread[own]))
        every, inside = torch.cat(products), cohort.inside
        # The scale comes from the fourth moment, 3 sd^4, so that places with heavy tails do not own the largest z.
        pooled = tests.pooled((every / every.std(0).mean()).pow_(4)) / 3
        total, count, unit = pooled.sum(0), len(every), every.std(0).mean()
        z = every.div_((total - pooled).clamp_min_(1e-30).div_(count - 1).pow_(0.25).mul_(unit))
        covariance = tests.precision(cohort.residuals / spread)
        sd = (total / count).clamp_min(1e-30) ** 0.25 * unit
        return cls(tests, covariance, sd, inside, cls.largest(z, inside))

    def z(self, residuals: Float[Tensor, "n size"]) -> Float[Tensor, "n tests *knots"]:
        """Dilations of each width, and then shifts."""
        return _products(self.tests, self.covariance, residuals) / self.sd

    @staticmethod
    def largest(z: Float[Tensor, "n tests *knots"], inside: Tensor) -> Float[Tensor, " n"]:
        sizes, widths = z.abs()[..., inside].amax(2), z.shape[1] // (z.dim() - 1)
        return torch.maximum(sizes[:, :widths].amax(1), sizes[:, widths:].amax(1) - SHIFT_HANDICAP)


def _products(tests: LocalTests, covariance: LowRankPrior, residuals: Tensor) -> Tensor:
    """(S d)^T C^-1 v. A registration shows a pattern d as S d, with S = (H + P)^-1 H for its Hessian and prior."""
    solved, hessian = covariance.precision(residuals), tests.atlas.hessians[-1]
    size = solved.shape[1]
    padded = torch.nn.functional.pad(solved, (0, hessian.reference.scale.size - size))
    solved = hessian.apply_information(hessian.factor.solve(padded))[:, :size]
    return torch.cat([tests.dilations(solved), tests.shifts(solved)], 1)


def _deleted(regression: Regression, residuals: Tensor, rows: Tensor) -> Tensor:
    """With the variance of a subject about the true mean, which fitting the mean has lowered."""
    return residuals[rows] / (1 - regression.leverage(regression.design[rows])).clamp_min(0.05).sqrt()[:, None]
