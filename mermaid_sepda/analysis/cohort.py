"""The fitted subjects who count, as the responses of a linear model in their covariates."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..errors import InputError
from ..estimation.atlas import Atlas, Registered
from ..estimation.covariance import measure
from ..estimation.fit import FittedModel
from ..estimation.pose import pose_fields
from ..estimation.regression import Regression
from ..estimation.space import knot_level
from ..geometry.foreground import foreground
from .subjects import atlas_of

MOSTLY = 0.9
"""The share of subjects, or of a label, that must have data. Elsewhere the prior fills in, and a group whose scans stop
short would seem to differ."""
SPREAD_EVIDENCE = 3.0
"""Standard errors by which a covariate must change the variability for draws and scores to follow it."""


@dataclass(frozen=True, eq=False)
class CohortEffects:
    fit: FittedModel

    @property
    def atlas(self) -> Atlas:
        return atlas_of(self.fit)

    @cached_property
    def registered(self) -> Registered:
        """In a longitudinal fit, each person once."""
        atlas_of(self.fit)
        assert self.fit.registered is not None
        if self.fit.change is not None:
            return self.fit.registered
        return self.fit.registered[[i for i in range(len(self.fit.registered)) if i not in self.fit.left_out]]

    @cached_property
    def velocities(self) -> Float[Tensor, "n size"]:
        return self.without_pose(self.registered.velocities)

    @cached_property
    def shrinkage(self) -> Float[Tensor, "n size"]:
        """What the prior took from each subject's velocity. Effects would be too small without it."""
        return self.atlas.hessians[-1].shrinkage(self.registered.velocities, len(self.registered))

    def log_jacobians(self, rows: slice) -> Float[Tensor, "n *lattice"]:
        """With the shrinkage put back."""
        return self.atlas.log_jacobians(self.registered[rows]).add_(self.atlas.log_rates(self.shrinkage[rows]))

    @cached_property
    def regression(self) -> Regression:
        return Regression.of(self.fit.covariates, self.velocities)

    @cached_property
    def coefficients(self) -> Float[Tensor, "p size"]:
        return self.regression.coefficients(self.velocities)

    @cached_property
    def residuals(self) -> Float[Tensor, "n size"]:
        return self.regression.residuals(self.velocities)

    @cached_property
    def anatomy(self) -> Bool[Tensor, "*grid"]:
        """On the reference's grid: its foreground, where the displacement is measured."""
        reference, measured = self.atlas.reference, torch.as_tensor(self.fit.measured)
        region = torch.from_numpy(foreground(reference.cpu().numpy())).to(reference.device)
        return region & measured if (region & measured).any() else region

    @cached_property
    def inside(self) -> Bool[Tensor, "*knots"]:
        return self._at_knots(self.anatomy)

    @cached_property
    def covered(self) -> Bool[Tensor, "*grid"]:
        """Where `MOSTLY` all subjects have data."""
        counts = torch.as_tensor(self.fit.subject_counts)
        return counts >= MOSTLY * counts.max()

    @cached_property
    def tested(self) -> Bool[Tensor, "*grid"]:
        """Where effects are tested: the anatomy that is covered."""
        return both if (both := self.anatomy & self.covered).any() else self.covered

    @cached_property
    def compared(self) -> Bool[Tensor, "*knots"]:
        """The same at the knots."""
        return self._at_knots(self.tested)

    def _at_knots(self, region: Tensor) -> Bool[Tensor, "*knots"]:
        shares = knot_level(self.atlas.basis).reduce(region.to(self.atlas.reference))
        return shares > shares.max() / 2

    def log_sizes(self, regression: Regression, velocities: Tensor) -> Float[Tensor, " n"]:
        """Of each subject's deformation, less what the covariates predict."""
        basis, kept = self.atlas.basis, 1 / regression.weights - regression.leverage(regression.design)
        sizes = (
            measure(basis.vectors(regression.residuals(velocities), basis.at_knots), self.atlas.metric).square().sum(1)
        )
        return (sizes / kept.clamp_min(0.05)).clamp_min(1e-30).log() / 2

    def spread(self, design: Float[Tensor, "m p"]) -> Float[Tensor, " m"]:
        """How much subjects with these covariates vary, over how much the cohort does."""
        return (design @ self._spreading).exp() / (2 * self.regression.design @ self._spreading).exp().mean().sqrt()

    @cached_property
    def _spreading(self) -> Float[Tensor, " p"]:
        regression, sizes = self.regression, self.log_sizes(self.regression, self.velocities)
        slopes, errors = (
            regression.coefficients(sizes),
            (regression.covariance.diagonal() * regression.variance(sizes)).sqrt(),
        )
        return slopes * (slopes.abs() > SPREAD_EVIDENCE * errors)

    def design(self, covariates: Any, count: int) -> Float[Tensor, "count p"]:
        """The rows for other subjects."""
        ones, known = self.velocities.new_ones(count, 1), self.fit.covariates
        if known is None and covariates is not None:
            raise InputError("This fit was made without covariates, so it cannot use any.")
        if known is None:
            return ones
        if covariates is None:
            raise InputError(f"This fit needs the subjects' covariates: {', '.join(known.levels)}.")
        return torch.cat(
            [ones, torch.from_numpy(known.rows(covariates, [f"row {i}" for i in range(count)])).to(ones)], 1
        )

    def without_pose(self, velocities: Float[Tensor, "n size"]) -> Tensor:
        """Less the rigid motion that fits best over the anatomy."""
        basis = self.atlas.basis
        fields = pose_fields(basis, self.atlas.motion)
        if not len(fields):
            return velocities
        moves, motions = (basis.vectors(x, basis.at_knots)[..., self.inside].flatten(1) for x in (velocities, fields))
        return velocities - moves @ torch.linalg.pinv(motions) @ fields
