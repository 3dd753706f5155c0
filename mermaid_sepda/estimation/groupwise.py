"""Registers every subject to its reference, coarse to fine. A few pilot subjects first set the hyperparameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..registration.likelihood import Comparison, Likelihood
from ..registration.problem import Problem
from . import batch as tasks
from .dataset import Dataset
from .hyperprior import Hyperprior
from .reference import Hessian, Reference
from .space import Scale
from .sweeping import Observed, Own, sweep
from .template import unwarped_mean

References = Tensor | Own
"""One standardised image for all subjects, or what gives those of a list of subjects."""

MOST_ROUNDS, SETTLED = 6, 0.8
"""Rounds on a level go on while the residual variance falls to under this share."""
FINEST_ROUNDS = {2: 2, 3: 1}
"""Of flows. The template's shape has settled on two coarser levels, and only its edges still sharpen."""
PRIOR_MODES = 10
"""Principal components of the pilots' flows that join the prior. They lead it to severalfold changes of size."""


@dataclass(frozen=True, eq=False)
class Groupwise:
    """The registrations of a `dataset` on one `scale`. `drift` is the prior's mean, for the mean interval.

    `weight` is that of a typical subject's points, and `history` the residual variance after each round so far.
    """

    dataset: Dataset
    scale: Scale
    references: References
    likelihood: Likelihood
    hyperprior: Hyperprior
    unknowns: Float[Tensor, "n size"]
    drift: Float[Tensor, " moving"]
    weight: Float[Tensor, "1 *points"] | None = None
    history: tuple[float, ...] = ()
    typical: Float[Tensor, "g *grid"] | None = None
    """A few of the subjects' own references, whose mean Hessian preconditions them all."""
    sweeps: tuple[tasks.Sweep, ...] = ()
    """How subjects were registered on each scale that is done."""

    @property
    def velocities(self) -> Float[Tensor, "n moving"]:
        return self.unknowns[:, : self.scale.transform.size]

    @property
    def spans(self) -> Float[Tensor, " n"]:
        return self.dataset.times / self.dataset.time

    def hessian(self) -> Hessian:
        """That of a typical subject, when all share one."""
        assert self.weight is not None
        return Hessian(self._common, self.likelihood, self.hyperprior.prior, self.weight, self.spans[:1])

    @cached_property
    def _common(self) -> Reference:
        images = self.references[None] if isinstance(self.references, Tensor) else self.typical
        assert images is not None
        return Reference(self.scale, images)

    def compare(self, subjects: Sequence[int], unknowns: Tensor, observed: Observed) -> Comparison:
        """`subjects` at these unknowns, with their `observed` images."""
        scale, own = self.scale, self.references
        images = (self._common if isinstance(own, Tensor) else Reference(scale, own(subjects))).images(*observed)
        problem = Problem(images, scale.transform, self.likelihood, self.hyperprior.prior, shading=scale.shading)
        return problem.compare(unknowns)[1]

    def entered(self, scale: Scale, pilots: list[int], observed: Observed) -> Self:
        """On another scale, with the likelihood fitted to the residuals there."""
        state = replace(self, scale=scale, weight=observed[1].mean(0, keepdim=True))
        likelihood = self.likelihood.fitted(state.compare(pilots, self.unknowns[pilots], observed), 0.0)
        return replace(state, likelihood=likelihood, history=(*self.history, likelihood.noise[0]))

    def updated(self, pilots: list[int], observed: Observed) -> Self:
        """After registering the pilots, with the likelihood, the drift and the prior that they suggest."""
        state, results = self.swept(tasks.expectation, pilots, observed, self.hyperprior.probes)
        warped, slopes, target = (torch.cat([parts[i] for _, parts in results]) for i in range(3))
        at = Comparison(self.scale.level, warped, slopes, target, observed[1])
        likelihood = self.likelihood.fitted(at, float(results[0][1][4]))
        spans, moves = self.spans[pilots, None], state.velocities[pilots].double()
        drift, recovered = moves.sum(0) / (spans.sum() + 1), sum(parts[3] for _, parts in results) / len(pilots)
        moves = (moves - spans * drift) / spans.sqrt()
        assert isinstance(recovered, Tensor)
        hyperprior = self.hyperprior.updated(moves, recovered, likelihood.noise[0])
        if self.scale.transform.flows:
            leading = torch.linalg.eigh(moves @ moves.T).eigenvectors[:, -min(PRIOR_MODES, len(moves) // 4 + 1) :]
            hyperprior = hyperprior.with_factors(leading.T @ moves / len(moves) ** 0.5)
        history = (*self.history, likelihood.noise[0])
        return replace(state, likelihood=likelihood, hyperprior=hyperprior, drift=drift, history=history)

    def recentred(self, subjects: Sequence[int], strides: Sequence[int]) -> Self:
        """With the unwarped mean of `subjects` as the reference, placed so that they move by zero on average."""
        unknowns = self.unknowns.clone()
        unknowns[:, : self.scale.transform.size] -= self.velocities[list(subjects)].mean(0)
        assert isinstance(self.references, Tensor)
        around = (self.references, self.likelihood.noise[0]) if self.scale.transform.flows else None
        reference = unwarped_mean(self.dataset.images, self.scale, unknowns, subjects, strides, around)
        return replace(self, references=reference, unknowns=unknowns, drift=torch.zeros_like(self.drift))

    def swept(
        self,
        task: Callable[..., tasks.Results],
        subjects: Sequence[int],
        observed: Observed | None = None,
        *more: Tensor,
        progress: Callable[[float], object] = lambda done: None,
    ) -> tuple[Self, list[tuple[list[int], list[Tensor]]]]:
        """After running a task of `batch` on `subjects`; and each batch with the rest of its results."""
        own = None if isinstance(self.references, Tensor) else self.references
        unknowns, results = sweep(
            self.dataset, self.shared, task, subjects, self.unknowns, self.drift, own, observed, more, progress
        )
        return replace(self, unknowns=unknowns), results

    @property
    def shared(self) -> tasks.Sweep | Hessian:
        """What the tasks of all subjects have in common."""
        if isinstance(self.references, Tensor) or self.typical is not None:
            return self.hessian()
        return tasks.Sweep(self.scale, self.likelihood, self.hyperprior.prior)


def evenly(subjects: Sequence[int], count: int) -> list[int]:
    """Up to `count` of them, spread from the first to the last."""
    return [subjects[i] for i in sorted(set(np.linspace(0, len(subjects) - 1, count).round().astype(int).tolist()))]


def descend(
    dataset: Dataset,
    scales: Sequence[Scale],
    references: References,
    hyperprior: Hyperprior,
    pilots: list[int],
    others: Sequence[int] = (),
    learn_reference: bool = False,
    rounds: int = MOST_ROUNDS,
    typical: Tensor | None = None,
) -> Groupwise:
    """Goes down the pyramid. On the finest scale only the pilots have been registered; `others` are ready for it."""
    unknowns = dataset.images.like.new_zeros(len(dataset.images), scales[0].size)
    state = Groupwise(
        dataset, scales[0], references, dataset.likelihood, hyperprior, unknowns, 0 * hyperprior.first, typical=typical
    )
    for done, scale in enumerate(scales):
        observed = scale.observe(dataset.images, pilots)
        state = state.entered(scale, pilots, observed)
        settled = done >= 2 and scale is scales[-1] and scale.transform.flows
        most = min(rounds, FINEST_ROUNDS[dataset.grid.dim]) if settled else rounds
        for i in range(most):
            dataset.progress(0.4 * (done + i / rounds) / len(scales))
            state = state.updated(pilots, observed)
            last = i + 1 == most or (i > 0 and state.history[-1] > SETTLED * state.history[-2])
            if learn_reference:  # only as finely as it will next be seen
                steps = np.divide(scale.level.step, dataset.grid.step).round() // (1 + last)
                state = state.recentred(pilots, steps.clip(1).astype(int).tolist())
            if last:
                break
        state = replace(state, sweeps=(*state.sweeps, tasks.Sweep(scale, state.likelihood, state.hyperprior.prior)))
        if others and scale is not scales[-1]:
            state = state.swept(tasks.approach, others)[0]
    return state
