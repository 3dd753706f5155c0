"""Weighted least squares of many responses on one design."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from .covariates import Covariates

LEFT_OUT = 1e-10
"""The weight of a row that does not count, which keeps the design of full rank."""


@dataclass(frozen=True)
class Regression:
    """The first column of `design` is the intercept. Row i has a variance in proportion to 1 / `weights[i]`."""

    design: Float[Tensor, "n p"]
    weights: Float[Tensor, " n"]

    @classmethod
    def of(cls, covariates: Covariates | None, like: Float[Tensor, "n ..."], weights: Tensor | None = None) -> Self:
        ones = like.new_ones(len(like), 1)
        design = ones if covariates is None else torch.cat([ones, torch.from_numpy(covariates.values).to(ones)], 1)
        return cls(design, ones[:, 0] if weights is None else (weights / weights.mean()).to(ones))

    def among(self, counted: Bool[Tensor, " n"]) -> Self:
        """In float64, of the `counted` rows. A coefficient that only the others could give has a vast variance."""
        return type(self)(self.design.double(), self.weights.double() * torch.where(counted, 1, LEFT_OUT))

    @property
    def degrees(self) -> int:
        """Of freedom, in the residuals."""
        return max(1, int((self.weights > LEFT_OUT**0.5).sum()) - self.design.shape[1])

    @cached_property
    def covariance(self) -> Float[Tensor, "p p"]:
        """Of the coefficients, for residuals of unit variance."""
        design = self.design.double()
        return torch.cholesky_inverse(torch.linalg.cholesky(design.T * self.weights @ design)).to(self.design)

    def coefficients(self, responses: Float[Tensor, "n ..."]) -> Float[Tensor, "p ..."]:
        return torch.tensordot((self.covariance @ self.design.T * self.weights).to(responses), responses, 1)

    def residuals(self, responses: Float[Tensor, "n ..."]) -> Float[Tensor, "n ..."]:
        return responses - torch.tensordot(self.design.to(responses), self.coefficients(responses), 1)

    def variance(self, responses: Float[Tensor, "n ..."]) -> Tensor:
        """Of the residuals, at unit weight."""
        return torch.tensordot(self.weights.to(responses), self.residuals(responses).square_(), 1) / self.degrees

    def leverage(self, rows: Float[Tensor, "m p"]) -> Float[Tensor, " m"]:
        """The variance of the fitted mean at these rows of the design, over that of a subject."""
        return (rows @ self.covariance * rows).sum(1)
