"""The marginal likelihood of the squared amplitudes, and its maximum by Fisher scoring.

A subject's readings are Gaussian with covariance D + G V G^T. G holds the noise fields as the readings see them, V
their variances, and

    D = (LEAST_NOISE + noise) I + roughness * time * diag(strengths).

`roughness` stands for deformation that the fields cannot make, and `noise` corrects the precision that the readings
claim. Both are fitted, so neither is taken for amplitude. Woodbury's identity keeps all matrices as small as V.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from scipy.optimize import nnls
from torch import Tensor

from ..errors import ConvergenceError
from .design import Design
from .evidence import Evidence

ITERATIONS = 100
TOLERANCE = 0.002
"""The fall in the negative log likelihood that may be left, for each parameter."""
LEAST_NOISE = 0.01


@dataclass(frozen=True)
class Slope:
    """Derivatives of the negative log likelihood: each subject's gradient, and the Fisher information."""

    gradients: Float[Tensor, "n q"]
    information: Float[Tensor, "q q"]


class Marginal:
    """One group's Gaussian law at given parameters."""

    def __init__(self, group: Evidence, fields: Float[Tensor, "r c f"], exposure: Tensor, parameters: Tensor) -> None:
        self.group, self.exposure, self.shape = group, exposure, fields.shape[1:]
        self.variances = (exposure @ parameters[:-2].view(len(exposure), -1)).repeat_interleave(fields.shape[2])
        self.diagonal = LEAST_NOISE + parameters[-1] + parameters[-2] * group.time * group.strengths
        self.weighted = fields.flatten(1) / self.diagonal[:, None]
        self.overlap = fields.flatten(1).T @ self.weighted
        inner = self.variances[:, None] * self.overlap + torch.diag(torch.ones_like(self.variances))
        self.factors = torch.linalg.lu_factor(inner)
        self.matched = group.readings @ self.weighted
        self.endpoints: Tensor = torch.linalg.lu_solve(*self.factors, (self.matched * self.variances).T).T
        """The posterior mean of each subject's amplitude times Wiener endpoint, for each field."""

    def distances(self) -> Float[Tensor, " n"]:
        """Each subject's squared Mahalanobis distance."""
        return self.group.readings.square() @ (1 / self.diagonal) - (self.matched * self.endpoints).sum(1)

    def value(self) -> Tensor:
        log_determinant = self.diagonal.log().sum() + self.factors[0].diagonal().abs().log().sum()
        total: Tensor = (self.distances() + log_determinant).sum() / 2
        return total

    @cached_property
    def posterior(self) -> Tensor:
        """The covariance of `endpoints` given a subject's readings."""
        covariance: Tensor = torch.linalg.lu_solve(*self.factors, torch.diag(self.variances))
        return covariance

    def slope(self) -> Slope:
        group, exposure, shape, weighted = self.group, self.exposure, self.shape, self.weighted
        diagonals = torch.stack([group.time * group.strengths, torch.ones_like(group.strengths)], 1)
        spread = weighted @ self.posterior
        removed = (spread * weighted).sum(1)
        solved_fields = weighted - spread @ self.overlap
        overlap = self.overlap - self.overlap @ self.posterior @ self.overlap
        solved = group.readings / self.diagonal - self.endpoints @ weighted.T
        of_fields = (overlap.diagonal() - (self.matched - self.endpoints @ self.overlap).square()).unflatten(1, shape)
        of_diagonals = (1 / self.diagonal - removed - solved.square()) @ diagonals

        among = torch.kron(torch.outer(exposure, exposure), overlap.square().view(*shape, *shape).sum((1, 3)))
        across = torch.kron(exposure[:, None], (solved_fields.square().T @ diagonals).unflatten(0, shape).sum(1))
        loops = (spread.T * diagonals.T[:, None]) @ weighted
        corner = (diagonals.T * (1 / self.diagonal - 2 * removed) / self.diagonal) @ diagonals
        corner = corner + loops.flatten(1) @ loops.mT.flatten(1).T
        information = torch.cat([torch.cat([among, across], 1), torch.cat([across.T, corner], 1)])
        gradients = torch.cat([torch.kron(exposure[None], of_fields.sum(2)), of_diagonals], 1)
        return Slope(gradients / 2, information * (len(group.subjects) / 2))


class Likelihood:
    """A function of `[variances by phase and component, roughness, noise]`. The readings must have mean zero."""

    def __init__(self, groups: Sequence[Evidence], design: Design) -> None:
        self.groups, self.design = [group for group in groups if group.subjects and len(group.strengths)], design
        if not self.groups:
            raise ConvergenceError("The images say nothing about deformation: they are too noisy or too flat.")
        self.count = sum(len(group.subjects) for group in self.groups)

    @cached_property
    def fields(self) -> list[Float[Tensor, "r components fields"]]:
        columns = (self.design.columns(group.time) for group in self.groups)
        return [g.project(c.flatten(1)).unflatten(1, c.shape[1:]) for g, c in zip(self.groups, columns, strict=True)]

    def marginals(self, parameters: Tensor) -> Iterator[Marginal]:
        for group, fields in zip(self.groups, self.fields, strict=True):
            yield Marginal(group, fields, self.design.freedom.exposure(group.time, parameters), parameters)

    def __call__(self, parameters: Tensor) -> Tensor:
        """The negative log likelihood, up to a constant. It is differentiable."""
        return torch.stack([law.value() for law in self.marginals(parameters)]).sum()

    def slope(self, parameters: Tensor) -> Slope:
        gradients, information = [], parameters.new_zeros(len(parameters), len(parameters))
        for law in self.marginals(parameters):
            slope = law.slope()
            gradients.append(slope.gradients)
            information += slope.information
        return Slope(torch.cat(gradients), information)

    def first_guess(self) -> Tensor:
        """Equal variances that would give the readings their observed size."""
        pairs = list(zip(self.groups, self.fields, strict=True))
        seen = torch.stack([g.readings.square().sum() for g in self.groups]).sum()
        made = torch.stack([len(g.subjects) * g.time * f.square().sum() for g, f in pairs]).sum()
        rough = torch.stack([len(g.subjects) * g.time * g.strengths.sum() for g in self.groups]).sum()
        size = self.design.freedom.phases * self.fields[0].shape[1]
        return torch.cat(
            [(seen / made.clamp_min(1e-6 * rough)).expand(size), torch.stack([1e-3 * seen / rough, seen**0])]
        )

    def maximise(
        self, start: Tensor | None = None, free: Tensor | None = None, tolerance: float = TOLERANCE
    ) -> tuple[Tensor, Slope]:
        """The most likely non-negative parameters, with those that are not `free` at zero."""
        point = self.first_guess() if start is None else start
        free = torch.ones_like(point, dtype=torch.bool) if free is None else free
        point = point * free
        value = self(point)
        for _ in range(ITERATIONS):
            slope = self.slope(point)
            gradient = slope.gradients.sum(0)
            step = torch.zeros_like(point)
            step[free] = bounded_step(slope.information[free][:, free], gradient[free], point[free])
            if -(gradient @ step) < tolerance * len(point):
                return point, slope
            for length in (1.0, 0.7, 0.4, 0.2, 0.05, 0.01, 1e-3):
                trial = (point + length * step).clamp_min(0)
                if (new_value := self(trial)) < value + 0.1 * length * (gradient @ step):
                    break
            else:
                return point, slope
            point, value = trial, new_value
        raise ConvergenceError("The fit of the amplitudes did not converge: try fewer or narrower profiles.")


def bounded_step(hessian: Tensor, gradient: Tensor, point: Tensor) -> Tensor:
    """The Newton step that keeps `point` non-negative."""
    scale = hessian.diagonal().clamp_min(1e-100).sqrt()
    matrix, slope, here = (x.cpu().numpy() for x in (hessian / scale / scale[:, None], gradient / scale, point * scale))
    factor = np.linalg.cholesky(matrix + 1e-6 * np.eye(len(matrix)))
    there = nnls(factor.T, factor.T @ here - np.linalg.solve(factor, slope), maxiter=30 * len(here))[0]
    return torch.from_numpy(there - here).to(point) / scale
