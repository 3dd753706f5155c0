"""Registers every subject to its reference, learning the residuals' size and the prior on the way."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..parallel import in_order
from .batch import Problem, Results, Stage, approach, settle, teach, testify
from .evidence import Evidence
from .prior import Prior
from .residuals import Residuals, measure, tally
from .study import Study
from .view import Reference, View

MATRIX_VALUES = 2**22
POINTS_AT_ONCE = 2**18


class Alignment:
    """The state of all subjects' registrations.

    `references` is one standardised image for all, or gives those of a list of subjects.
    """

    noise: Residuals

    def __init__(
        self, study: Study, view: View, references: Tensor | Callable[[Sequence[int]], Tensor], prior: Prior
    ) -> None:
        self.study, self.cohort, self.references, self.prior = study, study.images, references, prior
        self.spans = study.times / study.time
        self.parameters = self.cohort.like.new_zeros(len(self.cohort), view.size)
        self.drift = self.spans.new_zeros(view.moving)
        self.excess = self.cohort.like.new_zeros(len(self.cohort))
        self.history: list[float] = []

    def enter(self, view: View, subjects: Sequence[int]) -> None:
        """Measures the residuals on another view."""
        sums = view.weight.new_zeros(3, *view.weight.shape)
        for reference, batch in self.pairs(view, subjects):
            at = reference.compare(self.parameters[batch], self.observed(view, batch))
            sums += tally(at.residual, at.leverage, None)
        self.noise = measure(sums, view.weight)
        self.history.append(self.noise.level)

    def sweep(self, view: View, subjects: Sequence[int], roughly: bool) -> None:
        """Improves the registrations of `subjects`; `roughly` if a finer view is to follow."""
        for _ in self._register(approach if roughly else settle, self._shared(view), view, subjects):
            pass

    def learn(self, view: View, subjects: Sequence[int]) -> None:
        """As `sweep`, and then updates the residuals' size, the drift and the prior."""
        sums, recovered = view.weight.new_zeros(3, *view.weight.shape), torch.zeros_like(self.prior.probes())
        for batch, (tallied, probed) in self._register(teach, self._shared(view), view, subjects):
            sums += tallied
            recovered += probed * (len(batch) / len(subjects))
        self.noise = measure(sums, view.weight)
        self.history.append(self.noise.level)
        spans, moves = self.spans[list(subjects), None], self.parameters[list(subjects), : view.moving].double()
        self.drift = moves.sum(0) / (spans.sum() + 1)
        self.prior.update((moves - spans * self.drift) / spans.sqrt(), recovered, self.noise.level)

    def evidence(self, view: View, progress: Callable[[float], object]) -> list[Evidence]:
        """Finishes every subject's registration."""
        everyone, shared, times = list(range(len(self.cohort))), self._shared(view), self.study.times.tolist()
        groups = []
        for batch, (excess, *parts) in self._register(testify, shared, view, everyone):
            self.excess[batch] = excess
            groups += [Evidence([s], times[s], *parts[3 * i : 3 * i + 3]) for i, s in enumerate(batch) if parts]
            progress((batch[-1] + 1) / len(everyone))
        if isinstance(shared, Problem):
            return [Evidence(everyone, times[0], *shared.weighed(0, self.parameters, self.spans[0]))]
        return groups

    def observed(self, view: View, batch: Sequence[int]) -> Tensor:
        parts = [self.cohort.standardise(view.observe(self.cohort.raw(i)), i) for i in self.cohort.batches(batch)]
        return torch.cat(parts)

    def pairs(self, view: View, subjects: Sequence[int]) -> Iterator[tuple[Reference, list[int]]]:
        """Batches of subjects, each with its references."""
        if isinstance(self.references, Tensor):
            shared = Reference(view, self.references[None])
            return ((shared, batch) for batch in self._batches(view, subjects))
        own = self.references
        return ((Reference(view, own(batch)), batch) for batch in self._batches(view, subjects))

    def _batches(self, view: View, subjects: Sequence[int]) -> list[list[int]]:
        room = 1 if self.cohort.like.is_cpu else 32
        if not isinstance(self.references, Tensor):
            return self.cohort.batches(subjects, room * MATRIX_VALUES // view.size**2)
        size = min(256 * room, max(4, room * POINTS_AT_ONCE // view.weight.numel()))
        return [list(subjects[i : i + size]) for i in range(0, len(subjects), size)]

    def _shared(self, view: View) -> Stage | Problem:
        stage = Stage(view, self.noise, self.prior, self.drift)
        return Problem(stage, self.references[None], self.spans[:1]) if isinstance(self.references, Tensor) else stage

    def _register(
        self, task: Callable[..., Results], shared: Stage | Problem, view: View, subjects: Sequence[int]
    ) -> Iterator[tuple[list[int], list[Tensor]]]:
        batches, own = self._batches(view, subjects), self.references

        def gathered(b: list[int]) -> tuple[object, ...]:
            references = None if isinstance(own, Tensor) else own(b)
            return shared, references, self.parameters[b], self.spans[b], self.observed(view, b)

        results = in_order(task, map(gathered, batches), len(batches), self.parameters, self.study.client)
        for batch, (found, *rest) in zip(batches, results, strict=True):
            self.parameters[batch] = found
            yield batch, rest
