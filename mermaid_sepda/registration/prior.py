"""Gaussian priors of a transform's unknowns, as products with their precision and their square root."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor


class Prior(ABC):
    """A Gaussian law with mean zero and covariance C = L L^T."""

    @abstractmethod
    def precision(self, unknowns: Float[Tensor, "n size"]) -> Float[Tensor, "n size"]:
        """C^-1 times each row."""

    @abstractmethod
    def root(self, white: Float[Tensor, "n rank"]) -> Float[Tensor, "n size"]:
        """L times each row, which turns white noise into draws."""


@dataclass(frozen=True, eq=False)
class DiagonalPrior(Prior):
    """Independent unknowns with these standard deviations."""

    sd: Float[Tensor, " size"]

    def precision(self, unknowns: Tensor) -> Tensor:
        return unknowns / self.sd.square()

    def root(self, white: Tensor) -> Tensor:
        return white * self.sd


@dataclass(frozen=True, eq=False)
class LowRankPrior(Prior):
    """C = diag(`variances`) + `factors`^T `factors`, in float64, inverted by Woodbury's identity."""

    variances: Float[Tensor, " size"]
    factors: Float[Tensor, "m size"]

    def precision(self, unknowns: Tensor) -> Tensor:
        rows = unknowns.double()
        return torch.addmm(rows / self.variances, rows @ self.relief.T, self.relief, alpha=-1).to(unknowns)

    def root(self, white: Tensor) -> Tensor:
        own, shared = white.double().split([len(self.variances), len(self.factors)], 1)
        return torch.addmm(own * self.variances.sqrt(), shared, self.factors).to(white)

    def precision_block(self, index: Int[Tensor, " m"]) -> Float[Tensor, "m m"]:
        relief = self.relief[:, index]
        return torch.addmm(torch.diag(1 / self.variances[index]), relief.T, relief, alpha=-1)

    def variance_along(self, directions: Float[Tensor, "size r"]) -> Float[Tensor, " r"]:
        return self.variances @ directions.square() + (self.factors @ directions).square().sum(0)

    @cached_property
    def relief(self) -> Float[Tensor, "m size"]:
        """R, with C^-1 = diag(1 / `variances`) - R^T R."""
        weighted = self.factors / self.variances
        inner = weighted @ self.factors.T + torch.diag(torch.ones_like(weighted[:, 0]))
        relief: Tensor = torch.linalg.solve_triangular(torch.linalg.cholesky(inner), weighted, upper=False)
        return relief
