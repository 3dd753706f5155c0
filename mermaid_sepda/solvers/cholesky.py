"""Positive definite matrices that are dense in some rows and diagonal in the rest, as preconditioners."""

from copy import copy
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

INVERTED_ROWS = 40
"""For this many rows at a time, a product with the inverse is quicker than two triangular solves."""
INVERTED_SIZE = 700
"""Past this size, inverting costs more than a registration's solves would save."""


class BlockCholesky:
    """One matrix for all rows, or one for each. `dense` holds the rows and columns `index`, or else all of them."""

    def __init__(
        self,
        dense: Float[Tensor, "g m m"],
        like: Tensor,
        index: Int[Tensor, " m"] | None = None,
        diagonal: Float[Tensor, " k"] | None = None,
    ) -> None:
        self.factor, self.index, self.diagonal = torch.linalg.cholesky(dense).to(like), index, diagonal

    def to(self, like: Tensor) -> "BlockCholesky":
        """In another precision."""
        other = copy(self)
        vars(other).pop("_inverse", None)
        other.factor, other.diagonal = self.factor.to(like), None if self.diagonal is None else self.diagonal.to(like)
        return other

    def solve(self, rows: Float[Tensor, "n k"]) -> Float[Tensor, "n k"]:
        """Applies the inverse."""
        if self.index is None or self.diagonal is None:
            return self._solve(rows)
        return (rows / self.diagonal).index_copy_(1, self.index, self._solve(rows.index_select(1, self.index)))

    def draws(self, white: Float[Tensor, "n k"]) -> Float[Tensor, "n k"]:
        """From white noise, Gaussian draws whose covariance is the inverse."""
        if self.index is None or self.diagonal is None:
            return self._back(self._columns(white))
        dense = self._back(self._columns(white.index_select(1, self.index)))
        return (white * self.diagonal.rsqrt()).index_copy_(1, self.index, dense)

    def _solve(self, rows: Tensor) -> Tensor:
        if len(self.factor) == 1 and len(rows) > INVERTED_ROWS and rows.shape[1] <= INVERTED_SIZE:
            return rows @ self._inverse
        return self._back(torch.linalg.solve_triangular(self.factor, self._columns(rows), upper=False))

    def _columns(self, rows: Tensor) -> Tensor:
        return rows.reshape(len(self.factor), len(rows) // len(self.factor), rows.shape[1]).mT

    def _back(self, columns: Tensor) -> Tensor:
        solved: Tensor = torch.linalg.solve_triangular(self.factor.mT, columns, upper=True)
        return solved.mT.flatten(0, 1)

    @cached_property
    def _inverse(self) -> Tensor:
        return torch.cholesky_inverse(self.factor[0].double()).to(self.factor)


class Downdated:
    """B - R^T R for one block matrix B in float64 and a few rows R, by Woodbury's identity:

    (B - R^T R)^-1 = B^-1 + U^T U,    U = chol(I - R B^-1 R^T)^-1 R B^-1.
    """

    def __init__(self, block: BlockCholesky, rows: Float[Tensor, "m k"], like: Tensor) -> None:
        solved = block.solve(rows)
        inner = torch.linalg.cholesky(torch.diag(torch.ones_like(rows[:, 0])) - rows @ solved.T)
        self.extra = torch.linalg.solve_triangular(inner, solved, upper=False).to(like)
        self.block = block.to(like)

    def solve(self, rows: Float[Tensor, "n k"]) -> Float[Tensor, "n k"]:
        return self.block.solve(rows).addmm_(rows @ self.extra.T, self.extra)

    def draws(self, white: Float[Tensor, "n k+m"]) -> Float[Tensor, "n k"]:
        own, shared = white.split([self.extra.shape[1], len(self.extra)], 1)
        return self.block.draws(own).addmm_(shared, self.extra)
