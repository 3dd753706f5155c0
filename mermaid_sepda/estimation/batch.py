"""Registers one batch of subjects. These functions are pure, so they can run in any thread or on any machine."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from .descent import descend
from .evidence import weigh
from .prior import Prior
from .residuals import Residuals, tally
from .view import Reference, View

GAIN_SD = 0.1
TOLERANCE = 0.08
"""The fall in negative log probability that may be left, for each parameter that the images determine."""
ITERATIONS = 25
INVERTED_SIZE = 700
"""Up to this size, inverting a shared factor costs less than solving with it again and again."""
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
        self.inverse: Tensor | None = None
        if len(spans) == 1 and stage.view.size <= INVERTED_SIZE:
            self.inverse = self.solved(torch.diag(torch.ones_like(self.factor[0, 0])), back=True)
        signs = torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], (2 * len(spans), len(hessian[0]))))
        draws = self.solved(signs.to(references), back=True).view(len(spans), 2, -1).double()
        self.determined = float((draws @ self.information * draws).sum(2).mean())
        """Roughly how many parameters the images determine."""

    def solved(self, rows: Float[Tensor, "n size"], back: bool) -> Float[Tensor, "n size"]:
        """Applies the inverse of the Hessian's Cholesky factor, or of its transpose."""
        if self.inverse is not None:
            return rows @ (self.inverse if back else self.inverse.T)
        stacked = rows.view(len(self.factor), -1, rows.shape[1]).mT
        columns: Tensor = torch.linalg.solve_triangular(self.factor.mT if back else self.factor, stacked, upper=back)
        return columns.mT.reshape(rows.shape)

    def solve(
        self, start: Float[Tensor, "n size"], spans: Float[Tensor, " n"], observed: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The most probable parameters, and the residuals' excess there.

        Subjects whose residuals are still large first take a few lenient steps. The batch stops when it has converged
        on average, so those that are left far behind go on by themselves.
        """
        noise, excess = self.stage.noise, self.excess(start, observed)
        if excess.clamp_min(1).mean() > FAR_OFF:
            start = self._descend(start, spans, observed, noise.lenient(excess), FIRST_ITERATIONS)
        found = self._descend(start, spans, observed, noise, ITERATIONS)
        excess = self.excess(found, observed)
        behind = excess > STRAGGLING * excess.median().clamp_min(1)
        if len(self.factor) == 1 and behind.any():
            again, spans, observed = found[behind], spans[behind], observed[behind]
            for loss in (noise.lenient(excess[behind]), noise):
                again = self._descend(again, spans, observed, loss, ITERATIONS)
            found[behind], excess[behind] = again, self.excess(again, observed)
        return found, excess

    def excess(self, parameters: Tensor, observed: Tensor) -> Float[Tensor, " n"]:
        residual, _, slope = self.reference.residual(parameters, observed)
        return self.stage.noise.excess(residual, slope)

    def _descend(self, start: Tensor, spans: Tensor, observed: Tensor, noise: Residuals, iterations: int) -> Tensor:
        stage, k = self.stage, self.stage.view.moving
        centre, spans, firmness = spans[:, None] * stage.drift, spans[:, None], stage.intensity_precision

        def objective(white: Tensor) -> tuple[Tensor, Tensor]:
            parameters = start + self.solved(white, back=True)
            misfit, gradient = self.reference.misfit(parameters, observed, noise)
            moves, intensity = parameters[:, :k] - centre, parameters[:, k:]
            pull = torch.cat([stage.prior.pull(moves) / spans, intensity * firmness], 1)
            penalty = (pull * torch.cat([moves, intensity], 1)).sum(1) / 2
            return misfit + penalty.to(misfit), self.solved(gradient + pull.to(gradient), back=False)

        white = descend(objective, torch.zeros_like(start), TOLERANCE * self.determined, iterations)
        return start + self.solved(white, back=True)

    def recovered(self) -> Float[Tensor, "2 probes k"]:
        """What registration would recover of the prior's probes without noise, as a mean over the references."""
        probes = self.stage.prior.probes()
        k = probes.shape[2]
        pushed = (probes.flatten(0, 1) @ self.information[:, :k]).flatten(0, 1).to(self.factor)
        found = self.solved(self.solved(pushed, back=False), back=True)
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


def register_batch(
    shared: Stage | Problem, references: Tensor | None, start: Tensor, spans: Tensor, observed: Tensor, report: str
) -> tuple[Tensor, ...]:
    """The subjects' parameters, and after them what `report` asks for.

    "lessons" are the residuals' tally and the recovered probes. "evidence" is the residuals' excess, and three
    tensors for each subject that has its own reference.
    """
    if isinstance(shared, Problem):
        problem = shared
    else:
        assert references is not None
        problem = Problem(shared, references, spans)
    found, excess = problem.solve(start, spans, observed)
    if report == "lessons":
        residual, _, slope = problem.reference.residual(found, observed)
        return found, tally(residual, slope, problem.stage.noise), problem.recovered()
    if report == "evidence":
        own = () if references is None else enumerate(spans)
        parts = [part for i, span in own for part in problem.weighed(i, found[i : i + 1], span)]
        return found, excess, *parts
    return (found,)
