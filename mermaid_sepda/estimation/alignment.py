"""Registers every subject to its reference, learning the residuals' size and the prior on the way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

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
    """The posterior of the subjects who use `reference`: the data's Hessian, and the Cholesky factor of the whole."""

    reference: Reference
    information: Float[Tensor, "g size size"]
    factor: Float[Tensor, "g size size"]

    def recovered(self, truths: Float[Tensor, "m size"]) -> Float[Tensor, "m size"]:
        """What the most probable parameters would be without noise, as a mean over the references."""
        white = torch.linalg.solve_triangular(self.factor, self.information @ truths.T, upper=False)
        solved: Tensor = torch.linalg.solve_triangular(self.factor.mT, white, upper=True)
        return solved.mean(0).T

    @cached_property
    def determined(self) -> float:
        """Roughly how many parameters the images determine."""
        signs = torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], (self.factor.shape[1], 2))).to(
            self.factor
        )
        draws = torch.linalg.solve_triangular(self.factor.mT, signs, upper=True)
        return float((draws * (self.information @ draws)).sum(1).mean())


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
        probes = torch.nn.functional.pad(self.prior.probes().flatten(0, 1), (0, view.size - k))
        sums, recovered = view.weight.new_zeros(3, *view.weight.shape), torch.zeros_like(probes)
        for problem, batch in self._problems(view, subjects):
            observed = self.observed(view, batch)
            self._solve(problem, batch, observed, slack)
            residual, _, slope = problem.reference.residual(self.parameters[batch], observed)
            sums += tally(residual, slope, self.noise)
            recovered += problem.recovered(probes) * (len(batch) / len(subjects))
        self.noise = measure(sums, view.weight)
        spans, moves = self.spans[list(subjects), None], self.parameters[list(subjects), :k].double()
        self.drift = moves.sum(0) / (spans.sum() + 1)
        self.prior.update(
            (moves - spans * self.drift) / spans.sqrt(), recovered[:, :k].view(2, -1, k), self.noise.level
        )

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
        problem, k, precision = None, view.moving, self.prior.precision
        for reference, batch in self.pairs(view, subjects):
            if problem is None or problem.reference is not reference:
                information = reference.information(self.noise)
                hessian = information.clone()
                hessian[:, :k, :k] += precision / self.spans[batch[: len(hessian)], None, None]
                hessian.diagonal(dim1=1, dim2=2)[:, k:] += self.intensity_precision
                problem = Problem(reference, information, torch.linalg.cholesky(hessian))
            yield problem, batch

    def _solve(self, problem: Problem, batch: list[int], observed: Tensor, slack: float) -> None:
        start, spans, k = self.parameters[batch], self.spans[batch, None], len(self.drift)
        factor = problem.factor.to(start)

        def solved(rows: Tensor, back: bool) -> Tensor:
            stacked = rows.view(len(factor), -1, rows.shape[1]).mT
            columns: Tensor = torch.linalg.solve_triangular(factor.mT if back else factor, stacked, upper=back)
            return columns.mT.reshape(rows.shape)

        def objective(white: Tensor) -> tuple[Tensor, Tensor]:
            parameters = start + solved(white, back=True)
            misfit, gradient = problem.reference.misfit(parameters, observed, self.noise)
            moves, intensity = parameters[:, :k] - spans * self.drift, parameters[:, k:]
            pull = torch.cat([self.prior.pull(moves) / spans, intensity * self.intensity_precision], 1)
            penalty = (pull * torch.cat([moves, intensity], 1)).sum(1) / 2
            return misfit + penalty.to(misfit), solved(gradient + pull.to(gradient), back=False)

        white = descend(objective, torch.zeros_like(start), slack * TOLERANCE * problem.determined, ITERATIONS)
        self.parameters[batch] = start + solved(white, back=True)

    def _weigh(self, subjects: list[int], full: Tensor) -> Evidence:
        """Integrates out the gain and the offset."""
        k, span = len(self.drift), self.spans[subjects[0]]
        nuisance = full[k:, k:] + torch.diag(self.intensity_precision)
        information = full[:k, :k] - full[:k, k:] @ torch.linalg.solve(nuisance, full[k:, :k])
        moves = self.parameters[subjects, :k].double()
        pulls = self.prior.pull(moves / span - self.drift)
        return weigh(subjects, float(self.times[subjects[0]]), information, self.prior, moves, pulls)
