"""The marginal likelihood of the squared amplitudes, and its maximum by Fisher scoring with secant corrections."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from scipy.linalg import solve_triangular
from scipy.optimize import nnls
from torch import Tensor

from ..errors import ConvergenceError
from .design import Design
from .evidence import Evidence
from .marginal import Marginal

ITERATIONS = 100
TOLERANCE = 0.002
"""The fall in the negative log likelihood that may be left, for each parameter."""
FAR = 2.0
"""While a step promises this much for each parameter, the Fisher information is worked out afresh."""


@dataclass(frozen=True)
class Slope:
    """The negative log likelihood and its derivatives: each subject's gradient, and the Fisher information."""

    value: Tensor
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

    def marginals(self, parameters: Tensor) -> Iterator[Marginal]:
        for group, fields in zip(self.groups, self.fields, strict=True):
            yield Marginal(group, fields, self.design.freedom.exposure(group.time, parameters), parameters)

    def __call__(self, parameters: Tensor) -> Tensor:
        """The negative log likelihood, up to a constant. It is differentiable."""
        return torch.stack([law.value() for law in self.marginals(parameters)]).sum()

    def slope(self, parameters: Tensor, informed: bool = True) -> Slope:
        """Unless `informed`, the information is left at zero."""
        values, gradients, information = [], [], parameters.new_zeros(len(parameters), len(parameters))
        for law in self.marginals(parameters):
            values.append(law.value())
            gradients.append(law.gradients())
            if informed:
                information += law.information()
        return Slope(torch.stack(values).sum(), torch.cat(gradients), information)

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

    def maximise(self, start: Tensor | None = None, free: Tensor | None = None, tolerance: float = TOLERANCE) -> Tensor:
        """The most likely non-negative parameters, with those that are not `free` at zero.

        Where the layout is not the true one the Fisher information misjudges the curvature, and scoring alone
        zigzags. So near the maximum it is corrected by BFGS, which is cheaper too.
        """
        point = self.first_guess() if start is None else start
        free = torch.ones_like(point, dtype=torch.bool) if free is None else free
        point = point * free
        here = self.slope(point)
        hessian = here.information
        for _ in range(ITERATIONS):
            gradient, step = here.gradients.sum(0), torch.zeros_like(point)
            step[free] = bounded_step(hessian[free][:, free], gradient[free], point[free])
            promised = float(-(gradient @ step))
            if promised < tolerance * len(point):
                return point
            far = promised > FAR * len(point)
            for length in (1.0, 0.6, 0.3, 0.05, 0.01, 1e-3):
                there = self.slope(trial := (point + length * step).clamp_min(0), informed=far)
                if there.value < here.value - 0.1 * length * promised:
                    break
            else:
                return point
            hessian = (
                there.information if far else _corrected(hessian, trial - point, there.gradients.sum(0) - gradient)
            )
            point, here = trial, there
        raise ConvergenceError("The fit of the amplitudes did not converge: try fewer or narrower profiles.")


def _corrected(hessian: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """The BFGS update, with Powell's damping to keep it positive."""
    expected = hessian @ step
    assumed, seen = float(step @ expected), float(step @ change)
    if seen < 0.2 * assumed:
        change = torch.lerp(expected, change, 0.8 * assumed / (assumed - seen))
    return hessian + torch.outer(change, change) / (step @ change) - torch.outer(expected, expected) / assumed


def bounded_step(hessian: Tensor, gradient: Tensor, point: Tensor) -> Tensor:
    """The Newton step that keeps `point` non-negative."""
    scale = hessian.diagonal().clamp_min(1e-100).sqrt()
    matrix, slope, here = (x.cpu().numpy() for x in (hessian / scale / scale[:, None], gradient / scale, point * scale))
    factor = np.linalg.cholesky(matrix + 1e-6 * np.eye(len(matrix)))
    there = nnls(factor.T, factor.T @ here - solve_triangular(factor, slope, lower=True), maxiter=30 * len(here))[0]
    return torch.from_numpy(there - here).to(point) / scale
