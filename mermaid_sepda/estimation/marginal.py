"""The Gaussian law of one group's readings, and the derivatives of its likelihood.

A subject's readings have covariance D + G V G^T. G holds the noise fields as the readings see them, V their variances,
and

    D = (LEAST_NOISE + noise) I + roughness * time * diag(strengths).

`roughness` stands for deformation that the fields cannot make, and `noise` corrects the precision that the readings
claim. Both are fitted, so neither is taken for amplitude. Woodbury's identity keeps the solves as small as the part of
V that is not zero.
"""

from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from .evidence import Evidence

LEAST_NOISE = 0.01


class Marginal:
    """At the parameters `[variances by phase and component, roughness, noise]`. `active` are the fields in use."""

    def __init__(self, group: Evidence, fields: Float[Tensor, "r c f"], exposure: Tensor, parameters: Tensor) -> None:
        self.group, self.exposure, self.shape, self.fields = group, exposure, fields.shape[1:], fields.flatten(1)
        variances = (exposure @ parameters[:-2].view(len(exposure), -1)).repeat_interleave(fields.shape[2])
        self.active = ((variances != 0) | variances.requires_grad).nonzero()[:, 0]
        self.variances, used = variances[self.active], self.fields[:, self.active]
        self.diagonal = LEAST_NOISE + parameters[-1] + parameters[-2] * group.time * group.strengths
        self.weighted = used / self.diagonal[:, None]
        self.overlap = used.T @ self.weighted
        inner = self.variances[:, None] * self.overlap + torch.diag(torch.ones_like(self.variances))
        self.factors = torch.linalg.lu_factor(inner)
        self.matched = group.readings @ self.weighted
        self.endpoints: Tensor = torch.linalg.lu_solve(*self.factors, (self.matched * self.variances).T).T
        """The posterior mean of each subject's amplitude times Wiener endpoint, for each active field."""

    def distances(self) -> Float[Tensor, " n"]:
        """Each subject's squared Mahalanobis distance."""
        return self.group.readings.square() @ (1 / self.diagonal) - (self.matched * self.endpoints).sum(1)

    def value(self) -> Tensor:
        """The negative log likelihood, up to a constant."""
        log_determinant = self.diagonal.log().sum() + self.factors[0].diagonal().abs().log().sum()
        total: Tensor = (self.distances() + log_determinant).sum() / 2
        return total

    @cached_property
    def posterior(self) -> Tensor:
        """The covariance of `endpoints` given a subject's readings."""
        covariance: Tensor = torch.linalg.lu_solve(*self.factors, torch.diag(self.variances))
        return covariance

    def gradients(self) -> Float[Tensor, "n q"]:
        """Each subject's part in the gradient of `value`."""
        solved = self.group.readings / self.diagonal - self.endpoints @ self.weighted.T
        of_fields = ((self.fields * self._solved_fields).sum(0) - (solved @ self.fields).square()).unflatten(
            1, self.shape
        )
        of_diagonals = (1 / self.diagonal - self._removed - solved.square()) @ self._diagonals
        return torch.cat([torch.kron(self.exposure[None], of_fields.sum(2)), of_diagonals], 1) / 2

    def information(self) -> Float[Tensor, "q q"]:
        """Fisher's: the expected Hessian of `value`."""
        exposure, shape, solved, diagonals = self.exposure, self.shape, self._solved_fields, self._diagonals
        overlap = (self.fields.T @ solved).square().view(*shape, *shape).sum((1, 3))
        among = torch.kron(torch.outer(exposure, exposure), overlap)
        across = torch.kron(exposure[:, None], (solved.square().T @ diagonals).unflatten(0, shape).sum(1))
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
        """What the fields take from the diagonal of the inverse of D."""
        return (self._spread * self.weighted).sum(1)

    @cached_property
    def _solved_fields(self) -> Float[Tensor, "r fields"]:
        """The inverse of the readings' covariance times all the fields."""
        return torch.addmm(self.fields / self.diagonal[:, None], self._spread, self.weighted.T @ self.fields, alpha=-1)

    @property
    def _diagonals(self) -> Float[Tensor, "r 2"]:
        """The derivatives of D in the roughness and the noise."""
        return torch.stack([self.group.time * self.group.strengths, torch.ones_like(self.group.strengths)], 1)
