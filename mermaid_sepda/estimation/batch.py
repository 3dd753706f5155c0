"""Registers one batch of subjects. These functions are pure, so they can run in any thread or on any machine."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from .descent import descend
from .evidence import weigh
from .prior import Prior
from .residuals import Residuals, tally
from .view import Comparison, Reference, View

Results = tuple[Tensor, ...]

GAIN_SD = 0.1
TOLERANCE = 0.08
"""The fall in negative log probability that may be left, for each parameter that the images determine."""
ITERATIONS = 25
INVERTED_SIZE, FEW_ROWS = 700, 40
"""Up to this size, inverting a shared factor costs less than solving with it again and again for many rows."""
FAR_OFF, STRAGGLING = 2.0, 3.0
FIRST_ITERATIONS = 5


@dataclass(frozen=True)
class Stage:
    """What all subjects share in a sweep. `drift` is the prior's mean."""

    view: View
    noise: Residuals
    prior: Prior
    drift: Float[Tensor, " k"]

    @property
    def intensity_precision(self) -> Tensor:
        """Of the prior on the gain and the offset."""
        gain = self.view.gain
        variance = GAIN_SD**2 * np.prod(gain.knots) / len(gain)
        return 1 / self.drift.new_tensor([10 * variance, *[variance] * (len(gain) - 1), 1.0])


class Problem:
    """The posterior of the subjects who use one of `references`, whose intervals are `spans` times the mean."""

    def __init__(self, stage: Stage, references: Float[Tensor, "g *grid"], spans: Float[Tensor, " g"]) -> None:
        self.stage, self.reference, k = stage, Reference(stage.view, references), stage.view.moving
        self.information = self.reference.information(stage.noise)
        hessian = self.information.clone()
        hessian[:, :k, :k] += stage.prior.precision / spans[:, None, None]
        hessian.diagonal(dim1=1, dim2=2)[:, k:] += stage.intensity_precision
        self.factor = torch.linalg.cholesky(hessian).to(references)
        signs = torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], (2 * len(spans), len(hessian[0]))))
        draws = torch.linalg.solve_triangular(
            self.factor.mT, signs.to(references).view(len(spans), 2, -1).mT, upper=True
        )
        self.determined = float((self.information @ draws.double() * draws).sum(1).mean())
        """Roughly how many parameters the images determine."""

    def solved(self, rows: Float[Tensor, "n size"]) -> Float[Tensor, "n size"]:
        """Applies the inverse of the Hessian."""
        if len(self.factor) == 1 and len(rows) > FEW_ROWS and rows.shape[1] <= INVERTED_SIZE:
            return rows @ self._inverse
        half = torch.linalg.solve_triangular(
            self.factor, rows.view(len(self.factor), -1, rows.shape[1]).mT, upper=False
        )
        columns: Tensor = torch.linalg.solve_triangular(self.factor.mT, half, upper=True)
        return columns.mT.reshape(rows.shape)

    def solve(
        self, start: Float[Tensor, "n size"], spans: Tensor, observed: Tensor, roughly: bool = False
    ) -> tuple[Tensor, Comparison]:
        """The most probable parameters, and the comparison there.

        Subjects whose residuals are still large first take a few lenient steps. The batch stops when it has converged
        on average, so those that are left far behind go on by themselves. `roughly` stops after the lenient steps
        if those leave no subject behind, which is near enough to start a finer view from.
        """
        noise, compare = self.stage.noise, self.reference.compare
        at = compare(start, observed)
        if (excess := self.excess(at)).clamp_min(1).mean() > FAR_OFF:
            start = self._descend(start, spans, at, noise.lenient(excess), FIRST_ITERATIONS)
            at = compare(start, observed)
            if roughly and self.excess(at).max() < STRAGGLING:
                return start, at
        found = self._descend(start, spans, at, noise, ITERATIONS)
        excess = self.excess(at := compare(found, observed))
        behind = excess > STRAGGLING * excess.median().clamp_min(1)
        if len(self.factor) == 1 and behind.any():
            again = found[behind]
            for loss in (noise.lenient(excess[behind]), noise):
                again = self._descend(again, spans[behind], compare(again, observed[behind]), loss, ITERATIONS)
            found[behind] = again
            at = compare(found, observed)
        return found, at

    def excess(self, at: Comparison) -> Float[Tensor, " n"]:
        return self.stage.noise.excess(at.residual, at.leverage)

    def _descend(self, start: Tensor, spans: Tensor, at: Comparison, noise: Residuals, iterations: int) -> Tensor:
        """`at` is the comparison at `start`."""
        stage, k = self.stage, self.stage.view.moving
        centre, spans, firmness = spans[:, None] * stage.drift, spans[:, None], stage.intensity_precision

        def measured(parameters: Tensor, there: Comparison) -> tuple[Tensor, Tensor]:
            misfit, gradient = self.reference.misfit(there, noise)
            moves, intensity = parameters[:, :k] - centre, parameters[:, k:]
            pull = torch.cat([stage.prior.pull(moves) / spans, intensity * firmness], 1)
            penalty = (pull * torch.cat([moves, intensity], 1)).sum(1) / 2
            return misfit + penalty.to(misfit), gradient.add_(pull.to(gradient))

        def objective(parameters: Tensor) -> tuple[Tensor, Tensor]:
            return measured(parameters, self.reference.compare(parameters, at.observed))

        return descend(objective, (start, *measured(start, at)), self.solved, TOLERANCE * self.determined, iterations)

    @cached_property
    def _inverse(self) -> Tensor:
        return torch.cholesky_inverse(self.factor[0].double()).to(self.factor)

    def recovered(self) -> Float[Tensor, "2 probes k"]:
        """What registration would recover of the prior's probes without noise, as a mean over the references."""
        probes = self.stage.prior.probes()
        k = probes.shape[2]
        pushed = (probes.flatten(0, 1) @ self.information[:, :k]).flatten(0, 1).to(self.factor)
        found = self.solved(pushed)
        return found[:, :k].unflatten(0, (-1, *probes.shape[:2])).mean(0).double()

    def weighed(
        self, reference: int, parameters: Float[Tensor, "n size"], span: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The evidence of the subjects of one reference, with the gain and the offset integrated out."""
        stage, k, full = self.stage, self.stage.view.moving, self.information[reference]
        nuisance = full[k:, k:] + torch.diag(stage.intensity_precision)
        information = full[:k, :k] - full[:k, k:] @ torch.linalg.solve(nuisance, full[k:, :k])
        moves = parameters[:, :k].double()
        readings, rows, strengths = weigh(information, stage.prior, moves, stage.prior.pull(moves / span - stage.drift))
        return readings, rows * stage.view.damping, strengths


# The tasks. Each takes what all subjects share, the subjects' own references unless they share one, their parameters so
# far, their spans and their images. It returns their new parameters first.


def approach(shared: Stage | Problem, own: Tensor | None, start: Tensor, spans: Tensor, seen: Tensor) -> Results:
    return (_problem(shared, own, spans).solve(start, spans, seen, roughly=True)[0],)


def settle(shared: Stage | Problem, own: Tensor | None, start: Tensor, spans: Tensor, seen: Tensor) -> Results:
    return (_problem(shared, own, spans).solve(start, spans, seen)[0],)


def teach(shared: Stage | Problem, own: Tensor | None, start: Tensor, spans: Tensor, seen: Tensor) -> Results:
    """Then the residuals' tally, and the recovered probes."""
    problem = _problem(shared, own, spans)
    found, at = problem.solve(start, spans, seen)
    return found, tally(at.residual, at.leverage, problem.stage.noise), problem.recovered()


def testify(shared: Stage | Problem, own: Tensor | None, start: Tensor, spans: Tensor, seen: Tensor) -> Results:
    """Then the residuals' excess, and the three tensors of evidence for each subject that has its own reference."""
    problem = _problem(shared, own, spans)
    found, at = problem.solve(start, spans, seen)
    each = () if own is None else enumerate(spans)
    return found, problem.excess(at), *[part for i, span in each for part in problem.weighed(i, found[i : i + 1], span)]


def _problem(shared: Stage | Problem, own: Tensor | None, spans: Tensor) -> Problem:
    if isinstance(shared, Problem):
        return shared
    assert own is not None
    return Problem(shared, own, spans)
