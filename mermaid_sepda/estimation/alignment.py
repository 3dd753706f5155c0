"""Registers every subject to its reference, learning the residuals' size and the prior on the way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from .cohort import Cohort
from .descent import descend
from .evidence import Evidence, weigh
from .prior import Prior
from .residuals import Residuals, measure, tally
from .view import Reference, View

GAIN_SD = 0.1
TOLERANCE = 0.01
"""The fall in negative log probability that may be left, for each parameter that the images determine."""
ITERATIONS = 25
MATRIX_VALUES = 2**22


@dataclass(frozen=True)
class Problem:
    """The posterior of the subjects who use `reference`: the data's Hessian and the Cholesky factor of the whole."""

    reference: Reference
    information: Float[Tensor, "g size size"]
    root: Float[Tensor, "g size size"]
    """The inverse of that factor, which whitens the parameters."""
    determined: float
    """How many parameters the images determine."""


class Alignment:
    """The state of all subjects' registrations.

    `references` is one standardised image for all, or gives those of a list of subjects, who then have `times`.
    """

    noise: Residuals

    def __init__(
        self,
        cohort: Cohort,
        view: View,
        references: Tensor | Callable[[Sequence[int]], Tensor],
        times: Tensor,
        prior: Prior,
    ) -> None:
        self.cohort, self.references, self.times, self.prior = cohort, references, times, prior
        self.spans = times / times.mean()
        self.parameters = cohort.like.new_zeros(len(cohort), view.size)
        self.drift = times.new_zeros(view.moving)
        gain = GAIN_SD**2 * np.prod(view.gain.knots) / len(view.gain)
        self.intensity_precision = 1 / times.new_tensor([10 * gain, *[gain] * (len(view.gain) - 1), 1.0])

    def enter(self, view: View, subjects: Sequence[int]) -> None:
        """Measures the residuals on another view."""
        sums = view.weight.new_zeros(3, *view.weight.shape)
        for reference, batch in self.pairs(view, subjects):
            residual, _, slope = reference.residual(self.parameters[batch], self.observed(view, batch))
            sums += tally(residual, slope, None)
        self.noise = measure(sums, view.weight)

    def sweep(self, view: View, subjects: Sequence[int], slack: float) -> None:
        """Improves the registrations of `subjects`, to `slack` times the tolerance."""
        for problem, batch in self._problems(view, subjects):
            self._solve(problem, batch, self.observed(view, batch), slack)

    def learn(self, view: View, subjects: Sequence[int], slack: float) -> None:
        """As `sweep`, and then updates the residuals' size, the drift and the prior."""
        k = view.moving
        sums, posterior = view.weight.new_zeros(3, *view.weight.shape), self.drift.new_zeros(k, k)
        for problem, batch in self._problems(view, subjects):
            observed = self.observed(view, batch)
            self._solve(problem, batch, observed, slack)
            residual, _, slope = problem.reference.residual(self.parameters[batch], observed)
            sums += tally(residual, slope, self.noise)
            roots = (problem.root[:, :, :k] / self.spans[batch[: len(problem.root)], None, None].sqrt()).flatten(0, 1)
            posterior += roots.T @ roots * (len(batch) / len(problem.root) / len(subjects))
        self.noise = measure(sums, view.weight)
        spans, moves = self.spans[list(subjects), None], self.parameters[list(subjects), :k].double()
        self.drift = moves.sum(0) / (spans.sum() + 1)
        self.prior.update((moves - spans * self.drift) / spans.sqrt(), posterior, self.noise.level)

    def evidence(self, view: View, progress: Callable[[float], object]) -> list[Evidence]:
        """Finishes every subject's registration."""
        everyone, groups = list(range(len(self.cohort))), []
        for problem, batch in self._problems(view, everyone):
            self._solve(problem, batch, self.observed(view, batch), 1.0)
            progress((batch[-1] + 1) / len(everyone))
            if not isinstance(self.references, Tensor):
                groups += [self._weigh([i], full) for i, full in zip(batch, problem.information, strict=True)]
        return groups or [self._weigh(everyone, problem.information[0])]

    def observed(self, view: View, batch: Sequence[int]) -> Tensor:
        return view.observe(self.cohort.standardised(batch))

    def pairs(self, view: View, subjects: Sequence[int]) -> Iterator[tuple[Reference, list[int]]]:
        """Batches of subjects, each with its references."""
        if isinstance(self.references, Tensor):
            shared = Reference(view, self.references[None])
            return ((shared, batch) for batch in self.cohort.batches(subjects))
        own, batches = self.references, self.cohort.batches(subjects, MATRIX_VALUES // view.size**2)
        return ((Reference(view, own(batch)), batch) for batch in batches)

    def _problems(self, view: View, subjects: Sequence[int]) -> Iterator[tuple[Problem, list[int]]]:
        problem, k = None, view.moving
        for reference, batch in self.pairs(view, subjects):
            if problem is None or problem.reference is not reference:
                information = reference.information(self.noise)
                hessian = information.clone()
                hessian[:, :k, :k] += self.prior.precision / self.spans[batch[: len(hessian)], None, None]
                hessian.diagonal(dim1=1, dim2=2)[:, k:] += self.intensity_precision
                eye = torch.eye(view.size, dtype=hessian.dtype, device=hessian.device)
                root = torch.linalg.solve_triangular(torch.linalg.cholesky(hessian), eye, upper=False)
                problem = Problem(reference, information, root, float((root[0] @ information[0] * root[0]).sum()))
            yield problem, batch

    def _solve(self, problem: Problem, batch: list[int], observed: Tensor, slack: float) -> None:
        start, spans, k = self.parameters[batch], self.spans[batch, None], len(self.drift)
        root = problem.root.to(start)

        def times(rows: Tensor, matrix: Tensor) -> Tensor:
            return (rows.view(len(matrix), -1, rows.shape[1]) @ matrix).view_as(rows)

        def objective(white: Tensor) -> tuple[Tensor, Tensor]:
            parameters = start + times(white, root)
            misfit, gradient = problem.reference.misfit(parameters, observed, self.noise)
            moves, intensity = parameters[:, :k] - spans * self.drift, parameters[:, k:]
            pull = torch.cat([moves @ self.prior.precision / spans, intensity * self.intensity_precision], 1)
            penalty = (pull * torch.cat([moves, intensity], 1)).sum(1) / 2
            return misfit + penalty.to(misfit), times(gradient + pull.to(gradient), root.mT)

        white = descend(objective, torch.zeros_like(start), slack * TOLERANCE * problem.determined, ITERATIONS)
        self.parameters[batch] = start + times(white, root)

    def _weigh(self, subjects: list[int], full: Tensor) -> Evidence:
        """Integrates out the gain and the offset."""
        k, span = len(self.drift), self.spans[subjects[0]]
        nuisance = full[k:, k:] + torch.diag(self.intensity_precision)
        information = full[:k, :k] - full[:k, k:] @ torch.linalg.solve(nuisance, full[k:, :k])
        moves = self.parameters[subjects, :k].double()
        pulls = (moves / span - self.drift) @ self.prior.precision
        return weigh(subjects, float(self.times[subjects[0]]), information, self.prior, moves, pulls)
