"""Variance components of small Gaussian vectors by Fisher scoring, with dense algebra (Searle et al., chapter 6).

Group g has `counts` vectors whose outer products add up to `scatter`, each with covariance sum(variance_j K_gj).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..solvers.bounded import newton

TOLERANCE = 1e-3
"""In nats."""


@dataclass(frozen=True)
class Components:
    """The negative log likelihood at `variances`. `fixed` is a part of the covariance that is not fitted."""

    kernels: Float[Tensor, "g q m m"]
    fixed: Float[Tensor, "g m m"]
    scatter: Float[Tensor, "g m m"]
    counts: Float[Tensor, " g"]
    variances: Float[Tensor, " q"]

    def fitted(self, free: Bool[Tensor, " q"]) -> Self:
        """At the most likely non-negative variances, from the present ones. Those not `free` are zero."""

        return newton(lambda x: replace(self, variances=x), self.variances * free, lambda _: TOLERANCE, free)[1]

    @cached_property
    def _factor(self) -> tuple[Tensor, bool]:
        factor, failed = torch.linalg.cholesky_ex(
            torch.tensordot(self.variances, self.kernels, ([0], [1])) + self.fixed
        )
        return factor, bool(failed.any())

    @cached_property
    def precision(self) -> Float[Tensor, "g m m"]:
        return torch.cholesky_inverse(self._factor[0])

    @cached_property
    def value(self) -> Tensor:
        if self._factor[1]:
            return self.counts.new_tensor(torch.inf)
        return self.counts @ self._factor[0].diagonal(0, 1, 2).log().sum(1) + (self.precision * self.scatter).sum() / 2

    @cached_property
    def gradient(self) -> Float[Tensor, " q"]:
        excess = self.counts[:, None, None] * self.precision - self.precision @ self.scatter @ self.precision
        return (self.kernels * excess[:, None]).sum((0, 2, 3)) / 2

    @cached_property
    def hessian(self) -> Float[Tensor, "q q"]:
        solved = self.precision[:, None] @ self.kernels
        return torch.einsum("g,gaij,gbji->ab", self.counts, solved, solved) / 2
