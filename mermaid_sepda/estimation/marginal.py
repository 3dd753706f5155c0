"""The Gaussian law of one group's whitened observations, and the derivatives of its likelihood.

A subject's observations have covariance D + G V G^T. G holds the random effects as the observations see them, V their
variances, and

    D = (LEAST_NOISE + noise) I + remainder * time * diag(eigenvalues).

`remainder` stands for deformation that the effects cannot make, and `noise` corrects the precision that the
observations claim. Both are fitted, so neither is taken for amplitude. Woodbury's identity keeps the solves as small as
the part of V that is not zero.
"""

from functools import cached_property
from typing import NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor

from .observations import Observations

LEAST_NOISE = 0.01
"""Keeps D invertible for images without noise."""


class Parameters(NamedTuple):
    """The variances of a mixed model: of its noise fields, of the pose's shifts and turns, and those in D."""

    fields: Float[Tensor, " q"]
    pose: Float[Tensor, " 2"]
    remainder: Float[Tensor, " 1"]
    noise: Float[Tensor, " 1"]

    @classmethod
    def of(cls, vector: Tensor) -> Self:
        """Views of the parts of a vector, or of a matrix's rows, in the order of `vector`."""
        return cls(*vector.split([len(vector) - 4, 2, 1, 1]))

    @property
    def vector(self) -> Tensor:
        return torch.cat(self)


class Marginal:
    """`effects` is G, and V is `loading` times the variances of the fields and the pose. `active` are those in use."""

    def __init__(
        self,
        group: Observations,
        effects: Float[Tensor, "r w"],
        loading: Float[Tensor, "w q+2"],
        parameters: Parameters,
    ) -> None:
        self.group, self.effects, self.loading = group, effects, loading
        variances = loading @ torch.cat([parameters.fields, parameters.pose])
        self.active = ((variances != 0) | variances.requires_grad).nonzero()[:, 0]
        self.variances, used = variances[self.active], effects[:, self.active]
        self.diagonal = LEAST_NOISE + parameters.noise + parameters.remainder * group.time * group.eigenvalues
        self.weighted = used / self.diagonal[:, None]
        self.overlap = used.T @ self.weighted
        inner = self.variances[:, None] * self.overlap + torch.diag(torch.ones_like(self.variances))
        self.factors = torch.linalg.lu_factor(inner)
        self.matched = group.values @ self.weighted
        self.predictions: Tensor = torch.linalg.lu_solve(*self.factors, (self.matched * self.variances).T).T
        """The posterior mean of each subject's active effects: for a field, its amplitude times its Wiener endpoint."""

    def distances(self) -> Float[Tensor, " n"]:
        """Each subject's squared Mahalanobis distance."""
        return self.group.values.square() @ (1 / self.diagonal) - (self.matched * self.predictions).sum(1)

    def value(self) -> Tensor:
        """The negative log likelihood, up to a constant."""
        log_determinant = self.diagonal.log().sum() + self.factors[0].diagonal().abs().log().sum()
        total: Tensor = (self.distances() + log_determinant).sum() / 2
        return total

    @cached_property
    def posterior(self) -> Tensor:
        """The covariance of the active effects given a subject's observations."""
        covariance: Tensor = torch.linalg.lu_solve(*self.factors, torch.diag(self.variances))
        return covariance

    def scores(self) -> Float[Tensor, "n parameters"]:
        """Each subject's part in the gradient of `value`."""
        solved = self.group.values / self.diagonal - self.predictions @ self.weighted.T
        of_effects = (self.effects * self._solved_effects).sum(0) - (solved @ self.effects).square()
        of_diagonals = (1 / self.diagonal - self._removed - solved.square()) @ self._diagonals
        return torch.cat([of_effects @ self.loading, of_diagonals], 1) / 2

    def information(self) -> Float[Tensor, "parameters parameters"]:
        """Fisher's: the expected Hessian of `value`."""
        solved, diagonals = self._solved_effects, self._diagonals
        among = self.loading.T @ (self.effects.T @ solved).square() @ self.loading
        across = self.loading.T @ (solved.square().T @ diagonals)
        loops = (self._spread.T * diagonals.T[:, None]) @ self.weighted
        corner = (diagonals.T * (1 / self.diagonal - 2 * self._removed) / self.diagonal) @ diagonals
        corner = corner + loops.flatten(1) @ loops.mT.flatten(1).T
        information = torch.cat([torch.cat([among, across], 1), torch.cat([across.T, corner], 1)])
        return information * (len(self.group.subjects) / 2)

    @cached_property
    def _spread(self) -> Tensor:
        return self.weighted @ self.posterior

    @cached_property
    def _removed(self) -> Float[Tensor, " r"]:
        """What the effects take from the diagonal of the inverse of D."""
        return (self._spread * self.weighted).sum(1)

    @cached_property
    def _solved_effects(self) -> Float[Tensor, "r w"]:
        """The inverse of the observations' covariance times all the effects."""
        return torch.addmm(
            self.effects / self.diagonal[:, None], self._spread, self.weighted.T @ self.effects, alpha=-1
        )

    @property
    def _diagonals(self) -> Float[Tensor, "r 2"]:
        """The derivatives of D in the remainder and the noise."""
        return torch.stack([self.group.time * self.group.eigenvalues, torch.ones_like(self.group.eigenvalues)], 1)
