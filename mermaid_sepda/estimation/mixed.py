"""The linear mixed model of a cohort's whitened observations, and its maximum likelihood by Fisher scoring."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import ConvergenceError
from ..solvers.bounded import newton
from .design import Design
from .marginal import Marginal, Parameters
from .observations import Observations

TOLERANCE = 0.002
"""In nats for each parameter, which leaves it a sixteenth of a standard error from the maximum."""
ROUGHLY = 0.05
"""The same for a fit that only starts or guides another: a third of a standard error."""
FAR = 2.0
"""In nats for each parameter. Nearer than two standard errors, BFGS corrects the information: it misjudges the
curvature where the layout is not the true one, and scoring alone then zigzags."""


@dataclass(frozen=True)
class Scoring:
    """The negative log likelihood at one point, each subject's score, and the Fisher information."""

    model: "MixedModel"
    parameters: Parameters

    @cached_property
    def _totals(self) -> tuple[Tensor, Tensor, list[Marginal]]:
        laws = [(law.value(), law.scores(), law) for law in self.model.marginals(self.parameters)]
        return torch.stack([x[0] for x in laws]).sum(), torch.cat([x[1] for x in laws]), [x[2] for x in laws]

    @property
    def value(self) -> Tensor:
        return self._totals[0]

    @property
    def scores(self) -> Float[Tensor, "n parameters"]:
        return self._totals[1]

    @property
    def gradient(self) -> Tensor:
        return self.scores.sum(0)

    @cached_property
    def hessian(self) -> Tensor:
        first, *others = self._totals[2]
        return sum((law.information() for law in others), first.information())


class MixedModel:
    """The `groups` must have mean zero. `design` gives the random effects."""

    def __init__(self, groups: Sequence[Observations], design: Design) -> None:
        self.groups, self.design = [group for group in groups if group.subjects and len(group.eigenvalues)], design
        if not self.groups:
            raise ConvergenceError("The images say nothing about deformation: they are too noisy or too flat.")
        self.count = sum(len(group.subjects) for group in self.groups)

    @cached_property
    def effects(self) -> list[Float[Tensor, "r w"]]:
        return [group.project(self.design.effects(group.time).T) for group in self.groups]

    @cached_property
    def loadings(self) -> dict[float, Tensor]:
        return {time: self.design.loading(time) for time in {group.time for group in self.groups}}

    def marginals(self, parameters: Parameters) -> Iterator[Marginal]:
        for group, effects in zip(self.groups, self.effects, strict=True):
            yield Marginal(group, effects, self.loadings[group.time], parameters)

    def __call__(self, parameters: Parameters) -> Tensor:
        """The negative log likelihood, up to a constant. It is differentiable."""
        return torch.stack([law.value() for law in self.marginals(parameters)]).sum()

    def first_guess(self) -> Parameters:
        """Equal variances that would give the observations their size."""
        pairs, fields = list(zip(self.groups, self.effects, strict=True)), len(self.design.owners)
        seen = torch.stack([g.values.square().sum() for g in self.groups]).sum()
        made = torch.stack([len(g.subjects) * g.time * f[:, :fields].square().sum() for g, f in pairs]).sum()
        white = torch.stack([len(g.subjects) * g.time * g.eigenvalues.sum() for g in self.groups]).sum()
        variances = (seen / made.clamp_min(1e-6 * white)).expand(self.design.size)
        shift = seen.new_full((2,), float(seen / white) * bool(len(self.design.pose)))
        return Parameters(variances, shift, 1e-3 * seen[None] / white, seen.new_ones(1))

    def maximise(
        self, start: Parameters | None = None, fields: Tensor | None = None, tolerance: float = TOLERANCE
    ) -> Scoring:
        """The most likely non-negative parameters. Of the fields' variances, only those marked differ from zero."""
        start = self.first_guess() if start is None else start
        free = Parameters.of(torch.ones_like(start.vector, dtype=torch.bool))
        free.fields[:], free.pose[:] = True if fields is None else fields, bool(len(self.design.pose))
        size = len(free.vector)
        _, found, converged = newton(
            lambda vector: Scoring(self, Parameters.of(vector)),
            start.vector * free.vector,
            lambda _: tolerance * size,
            free.vector,
            secant_below=FAR * size,
        )
        if not converged:
            raise ConvergenceError("The fit of the amplitudes did not converge: try fewer or narrower profiles.")
        return found
