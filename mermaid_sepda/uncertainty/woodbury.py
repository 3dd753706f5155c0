"""The Laplace covariance of the map from a few eigenpairs of the Hessian.

With H = V^T diag(l) V, the Woodbury identity gives the whitened unknowns the covariance

    (I + H)^-1 = V^T diag(1 / (1 + l)) V + (I - V^T V),

and the map has J (I + H)^-1 J^T. That is summed as squares, so nothing cancels where the images say most.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from ..parallel import in_order
from .hessian import Hessian

ROWS = 128
"""Of the square root, in one task."""


@dataclass(frozen=True)
class Woodbury:
    hessian: Hessian
    values: Float[Tensor, " rank"]
    vectors: Float[Tensor, "rank size"]

    def distance_to_mode(self, gradient: Float[Tensor, "1 size"]) -> float:
        """How far a Newton step would move the fit, in posterior standard deviations for each degree of freedom."""
        step = self.root(gradient * self.hessian.stage.sd)
        return float((step.square().sum() / (1 + (self.values / (1 + self.values)).sum())).sqrt())

    def root(self, rows: Float[Tensor, "n size"]) -> Float[Tensor, "n size"]:
        """The covariance's square root, which turns white noise into posterior draws."""
        return rows + (rows @ self.vectors.mT * ((1 + self.values).rsqrt() - 1)) @ self.vectors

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
