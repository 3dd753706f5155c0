"""The Laplace covariance of the map from a few eigenpairs of the Hessian.

With H = V^T diag(l) V, the Woodbury identity gives the whitened unknowns the covariance

    (I + H)^-1 = V^T diag(1 / (1 + l)) V + (I - V^T V),

and the map has J (I + H)^-1 J^T. That is summed as squares, so nothing cancels where the images say most.

If the true deformation has `prior_scale` times the prior's variance, the error of the fit has the variance
(prior_scale + l) / (1 + l)^2 in place of 1 / (1 + l).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from ..parallel import in_order
from .hessian import Hessian

ROWS = 128
"""Of the square root, in one task."""
HALF_DECIDED = 0.2, 5.0
"""Eigenvalues for which both the prior and the images matter, so that the prior's scale shows and counts."""
LEAST_DIRECTIONS = 20
"""Fewer give that scale to no better than a third."""
PRIOR_SCALES = 0.7, 3.0
"""Bounds on it. It may shrink the prior only a little, since too small an ellipse is the worse error."""


@dataclass(frozen=True)
class Woodbury:
    hessian: Hessian
    values: Float[Tensor, " rank"]
    vectors: Float[Tensor, "rank size"]
    prior_scale: float = 1.0

    def calibrated(self) -> "Woodbury":
        """With the likeliest scale of the prior, judged on the directions that the images only half decide."""
        half = (self.values > HALF_DECIDED[0]) & (self.values < HALF_DECIDED[1])
        if half.sum() < LEAST_DIRECTIONS:
            return self
        stage = self.hessian.stage
        values, seen = self.values[half], (self.vectors @ (stage.unknowns[0] / stage.sd))[half].square()
        choices = torch.linspace(*PRIOR_SCALES, 24).to(values)[:, None]
        expected = values * (1 + choices * values) / (1 + values).square()
        return replace(self, prior_scale=float(choices[(expected.log() + seen / expected).sum(1).argmin()]))

    def distance_to_mode(self, gradient: Float[Tensor, "1 size"]) -> float:
        """How far a Newton step would move the fit, in posterior standard deviations for each degree of freedom."""
        step = replace(self, prior_scale=1.0).root(gradient * self.hessian.stage.sd)
        return float((step.square().sum() / (1 + (self.values / (1 + self.values)).sum())).sqrt())

    def root(self, rows: Float[Tensor, "n size"]) -> Float[Tensor, "n size"]:
        """The covariance's square root, which turns white noise into posterior draws."""
        outside, along = float(self.prior_scale**0.5), (self.prior_scale + self.values).sqrt() / (1 + self.values)
        return outside * rows + (rows @ self.vectors.mT * (along - outside)) @ self.vectors

    def covariance(self, progress: Callable[[float], None]) -> Float[Tensor, "d d *cells"]:
        """Of the map at each of the Hessian's cells, in squared units and float64."""
        like, dim = self.values, len(self.hessian.cells)
        total = self.values.new_zeros(dim, dim, *self.hessian.cells, dtype=torch.float64)
        count = self.hessian.size
        tasks = zip(torch.eye(count).to(like).split(ROWS))
        for done, part in enumerate(in_order(self._squares, tasks, math.ceil(count / ROWS), like), 1):
            total += part
            progress(min(1.0, done * ROWS / count))
        return total

    def _squares(self, rows: Tensor) -> Float[Tensor, "d d *cells"]:
        dim = len(self.hessian.cells)
        total = rows.new_zeros(dim, dim, *self.hessian.cells)
        for fields in self.hessian.fields(self.root(rows)):
            for field in fields:
                total.addcmul_(field[:, None], field)
        return total
