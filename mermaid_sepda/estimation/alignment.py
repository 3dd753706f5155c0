"""Registers every subject to its reference, learning the noise level and a stationary prior on the way.

This knows nothing of the noise fields. It leaves each subject's displacement and its precision as `Evidence`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from .basis import Basis
from .cohort import Cohort
from .descent import descend
from .evidence import Evidence, weigh
from .view import Reference, View, noise_variance

FIRST_DISPLACEMENT = 0.03
LEAST_NOISE = 0.04
"""As a share of the images' standard deviation. It stands for the errors of interpolation and blurring."""
GAIN_SD = 0.1
TOLERANCE = 0.01
"""The fall in negative log probability that may be left, for each parameter that the images determine."""
ITERATIONS = 25
CUT = 0.5
MATRIX_VALUES = 2**22


class Spectrum:
    """A stationary prior on displacements: one variance for each half octave of wavenumber."""

    def __init__(self, basis: Basis) -> None:
        k = basis.wavenumbers / basis.wavenumbers[basis.wavenumbers > 0].min()
        shells = np.unique(np.round(2 * np.log2(k.clip(0.5))), return_inverse=True)[1]
        shape = (1 + (k / 2) ** 2) ** (-basis.grid.dim / 2 - 1.5)
        shape *= FIRST_DISPLACEMENT**2 * np.prod(basis.knots) / shape.sum()
        self.shells, self.first = (
            torch.from_numpy(np.tile(x, basis.grid.dim)).to(basis.like.device) for x in (shells, shape)
        )
        self.variance = self.first

    def update(self, squares: Tensor, determined: Tensor) -> None:
        """MacKay's rule, from sums over subjects of squared coefficients and of how far the data determined each."""
        seen, expected = (torch.bincount(self.shells, x) + 2 for x in (squares / self.variance, determined))
        self.variance = (self.variance * (seen / expected).clamp(0.1, 10)[self.shells]).clamp(
            self.first * 1e-4, self.first * 1e3
        )


@dataclass(frozen=True)
class Problem:
    """The posterior of the subjects who use `reference`, with the factor that whitens it."""

    reference: Reference
    information: Float[Tensor, "g size size"]
    precision: Float[Tensor, "g size"]
    root: Float[Tensor, "g size size"]

    @property
    def determined(self) -> Float[Tensor, "g size"]:
        """For each parameter, the share of its prior variance that the data remove."""
        return 1 - self.precision * self.root.square().sum(1)


class Alignment:
    """The state of all subjects' registrations.

    `references` is one standardised image for all, or gives those of a list of subjects, who then have `times`.
    """

    def __init__(
        self, cohort: Cohort, view: View, references: Tensor | Callable[[Sequence[int]], Tensor], times: Tensor
    ) -> None:
        self.cohort, self.references, self.times = cohort, references, times
        self.spans = times / times.mean()
        self.spectrum = Spectrum(view.basis)
        self.parameters = cohort.like.new_zeros(len(cohort), view.size)
        self.drift = times.new_zeros(view.moving)
        self.noise = 1.0

    def enter(self, view: View, subjects: Sequence[int]) -> None:
        """Measures the noise level on another view."""
        sums = [
            r.noise_sums(self.parameters[i], view.observe(self.cohort.standardised(i)))
            for r, i in self.pairs(view, subjects)
        ]
        self._set_noise(sums)

    def sweep(self, view: View, subjects: Sequence[int], learn: bool, slack: float = 1.0) -> None:
        """Improves the registrations of `subjects`; with `learn`, the noise level, drift and prior as well."""
        sums, determined = [], torch.zeros_like(self.drift)
        for problem, batch in self._problems(view, subjects):
            observed = view.observe(self.cohort.standardised(batch))
            self._solve(problem, batch, observed, slack)
            if learn:
                sums.append(problem.reference.noise_sums(self.parameters[batch], observed))
                determined += problem.determined[:, : view.moving].mean(0) * len(batch)
        if learn:
            self._set_noise(sums)
            spans, moves = self.spans[list(subjects), None], self.parameters[list(subjects), : view.moving].double()
            self.drift = moves.sum(0) / (spans.sum() + 1)
            self.spectrum.update(((moves - spans * self.drift).square() / spans).sum(0), determined)

    def evidence(self, view: View) -> list[Evidence]:
        """Finishes every subject's registration."""
        everyone, groups, k = list(range(len(self.cohort))), [], view.moving
        for problem, batch in self._problems(view, everyone):
            self._solve(problem, batch, view.observe(self.cohort.standardised(batch)), 1.0)
            shared = isinstance(self.references, Tensor)
            if shared and batch[-1] != everyone[-1]:
                continue
            for i, subjects in enumerate([everyone] if shared else [[subject] for subject in batch]):
                full, precision, first = problem.information[i], problem.precision[i], subjects[0]
                nuisance = full[k:, k:] + torch.diag(precision[k:])
                information = full[:k, :k] - full[:k, k:] @ torch.linalg.solve(nuisance, full[k:, :k])
                prior = 1 / precision[:k], self.spans[first] * self.drift
                moves = self.parameters[subjects, :k].double()
                groups.append(weigh(subjects, float(self.times[first]), information, *prior, moves, CUT))
        return groups

    def pairs(self, view: View, subjects: Sequence[int]) -> Iterator[tuple[Reference, list[int]]]:
        """Batches of subjects, each with its references."""
        if isinstance(self.references, Tensor):
            shared = Reference(view, self.references[None])
            return ((shared, batch) for batch in self.cohort.batches(subjects))
        own, batches = self.references, self.cohort.batches(subjects, MATRIX_VALUES // view.size**2)
        return ((Reference(view, own(batch)), batch) for batch in batches)

    def _problems(self, view: View, subjects: Sequence[int]) -> Iterator[tuple[Problem, list[int]]]:
        problem = None
        for reference, batch in self.pairs(view, subjects):
            if problem is None or problem.reference is not reference:
                information = reference.information() / self.noise
                spans = self.spans[batch[: len(information)], None]
                gain = GAIN_SD**2 * np.prod(view.gain.knots) / len(view.gain)
                nuisance = spans.new_tensor([10 * gain, *[gain] * (len(view.gain) - 1), 1.0])
                precision = 1 / torch.cat([spans * self.spectrum.variance, nuisance.expand(len(spans), -1)], 1)
                factor = torch.linalg.cholesky(information + torch.diag_embed(precision))
                eye = torch.eye(view.size, dtype=factor.dtype, device=factor.device)
                problem = Problem(
                    reference, information, precision, torch.linalg.solve_triangular(factor, eye, upper=False)
                )
            yield problem, batch

    def _solve(self, problem: Problem, batch: list[int], observed: Tensor, slack: float) -> None:
        start = self.parameters[batch]
        root, precision = problem.root.to(start), problem.precision.to(start)
        centre = torch.nn.functional.pad(
            self.spans[batch, None] * self.drift, (0, start.shape[1] - len(self.drift))
        ).to(start)

        def times(rows: Tensor, matrix: Tensor) -> Tensor:
            return (rows.view(len(matrix), -1, rows.shape[1]) @ matrix).view_as(rows)

        def objective(white: Tensor) -> tuple[Tensor, Tensor]:
            parameters = start + times(white, root)
            misfit, gradient = problem.reference.misfit(parameters, observed)
            pull = (parameters - centre) * precision
            value = misfit / self.noise + (pull * (parameters - centre)).sum(1) / 2
            return value, times(gradient / self.noise + pull, root.mT)

        tolerance = slack * TOLERANCE * float(problem.determined.sum(1).mean())
        self.parameters[batch] = start + times(descend(objective, torch.zeros_like(start), tolerance, ITERATIONS), root)

    def _set_noise(self, sums: list[Tensor]) -> None:
        self.noise = noise_variance(torch.stack(sums).sum(0)) + LEAST_NOISE**2
