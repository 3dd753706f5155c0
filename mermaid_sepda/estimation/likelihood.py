"""The marginal likelihood of the squared amplitudes, and its maximum by Fisher scoring.

A subject's readings are Gaussian with covariance

    (1/4 + noise) I + roughness * time * diag(strengths) + G diag(variances) G^T,

where G holds the noise fields as the readings see them. `roughness` stands for deformation that the fields cannot
make, and `noise` corrects the precision that the readings claim; both are fitted, so neither is taken for noise amplitude.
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
TOLERANCE = 0.02
LEAST_NOISE = 0.25


@dataclass(frozen=True)
class Slope:
    """Derivatives of the negative log likelihood: each subject's gradient, and the Fisher information."""

    gradients: Float[Tensor, "n q"]
    information: Float[Tensor, "q q"]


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

    def factors(self, parameters: Tensor) -> Iterator[tuple[Evidence, Tensor, Tensor, Tensor]]:
        """For each group: its fields, their variances `[components]`, and its covariance's Cholesky factor."""
        for group, fields in zip(self.groups, self.fields, strict=True):
            exposure = self.design.freedom.exposure(group.time, parameters)
            variances = exposure @ parameters[:-2].view(len(exposure), -1)
            diagonal = LEAST_NOISE + parameters[-1] + parameters[-2] * group.time * group.strengths
            covariance = torch.addmm(
                torch.diag(diagonal), (fields * variances[:, None]).flatten(1), fields.flatten(1).T
            )
            yield group, fields, variances, torch.linalg.cholesky(covariance)

    def __call__(self, parameters: Tensor) -> Tensor:
        """The negative log likelihood, up to a constant. It is differentiable."""
        total = parameters.new_zeros(())
        for group, _, _, factor in self.factors(parameters):
            white = torch.linalg.solve_triangular(factor, group.readings.T, upper=False)
            total = total + white.square().sum() / 2 + len(group.subjects) * factor.diagonal().log().sum()
        return total

    def slope(self, parameters: Tensor) -> Slope:
        gradients, information = [], parameters.new_zeros(len(parameters), len(parameters))
        for group, fields, _, factor in self.factors(parameters):
            inverse, shape = torch.cholesky_inverse(factor), fields.shape[1:]
            diagonals = torch.stack([group.time * group.strengths, torch.ones_like(group.strengths)], 1)
            weighted, solved = inverse @ fields.flatten(1), group.readings @ inverse
            overlap = fields.flatten(1).T @ weighted
            of_fields = (overlap.diagonal() - (group.readings @ weighted).square()).unflatten(1, shape).sum(2)
            of_diagonals = (inverse.diagonal() - solved.square()) @ diagonals
            across = (weighted.square().T @ diagonals).unflatten(0, shape).sum(1)
            among = overlap.square().view(*shape, *shape).sum((1, 3))
            exposure = self.design.freedom.exposure(group.time, parameters)
            across = torch.kron(exposure[:, None], across)
            top = torch.cat([torch.kron(torch.outer(exposure, exposure), among), across], 1)
            bottom = torch.cat([across.T, diagonals.T @ inverse.square() @ diagonals], 1)
            information += torch.cat([top, bottom]) * (len(group.subjects) / 2)
            gradients.append(torch.cat([torch.kron(exposure[None], of_fields), of_diagonals], 1) / 2)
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
            if -(gradient @ step) < tolerance:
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
