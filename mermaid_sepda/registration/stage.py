"""A pair's problem, set up at its current unknowns, and the moves that a schedule is made of.

A `Stage` never changes. Each move gives a new one, so they can be made in any order.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import ConvergenceError
from ..solvers.descent import minimise
from ..solvers.krylov import NewtonKrylov
from ..solvers.lbfgs import Lbfgs, Secants
from .barrier import Guard
from .deformation import Deformation, Deformed
from .information import Information
from .likelihood import Likelihood
from .pair import View
from .preconditioner import Preconditioner
from .prior import DiagonalPrior
from .problem import Images, Problem, State
from .spectrum import Spectrum
from .squared_differences import unexplained

SOLVERS = ("lbfgs", "gauss_newton")
MEMORY, KEPT = 60, 8
"""Pairs of vectors in L-BFGS, which few solves fill, and those of them that go on to the next stage."""
PATIENCE = 2
"""Steps that must have gained little too, since the preconditioner can understate what is left."""
BARRIER_LENGTH = 0.05
"""In units: a unit of excess in the barrier costs as much as a misalignment by this length."""
USUAL_ITERATIONS = 30
"""Only scales the progress bar."""


@dataclass(frozen=True)
class Run:
    """How a registration is solved, and the share of the target's variance left after each step so far."""

    solver: str = "lbfgs"
    iterations: int = 1000
    tolerance: float = 0.004
    progress: Callable[[float], None] | None = None
    history: list[float] = field(default_factory=list)

    @property
    def steps_left(self) -> int:
        return self.iterations - len(self.history)

    def record(self, state: State) -> None:
        at = state.comparison
        self.history.append(float(unexplained(at.warped, at.target, at.weight)))
        if self.progress:
            self.progress(1 - math.exp(-len(self.history) / USUAL_ITERATIONS))


@dataclass(frozen=True)
class Stage:
    """`images` are those of `view`, where they overlap.

    `degrees` are the effective degrees of freedom of the last fit, and `firmness` scales the barrier.
    `secants` are what L-BFGS has learnt of the images' curvature, for a unit of `worth`.
    """

    view: View
    images: Images
    deformation: Deformation
    likelihood: Likelihood
    spectrum: Spectrum
    unknowns: Tensor
    degrees: float = 0.0
    firmness: float = 1.0
    secants: Secants | None = None
    known: State | None = None
    """An evaluation at these unknowns, images and deformation, whose comparison need not be made again."""

    @cached_property
    def variances(self) -> NDArray[np.float64]:
        """The prior's, of the modes in use."""
        return self.spectrum.variances(self.deformation.modes)[: self.deformation.count] * self.spread

    @property
    def spread(self) -> float:
        """Widening the prior by this undoes the likelihood's allowance for correlated residuals."""
        return 1.0 if self.spectrum.tempered else self.likelihood.noise[1]

    @cached_property
    def sd(self) -> Tensor:
        """The prior's, of each unknown."""
        of_modes = torch.from_numpy(np.sqrt(self.variances)).to(self.unknowns)
        return torch.cat([self.deformation.affine.sd, of_modes.repeat(self.deformation.grid.dim)])

    @cached_property
    def state(self) -> State:
        problem = Problem(self.images, self.deformation, self.likelihood, DiagonalPrior(self.sd))
        if self.known is None:
            return problem(self.unknowns)
        return problem.state(self.unknowns, self.known.warp, self.known.comparison)

    @cached_property
    def information(self) -> Information:
        return Information(self.state)

    @property
    def worth(self) -> float:
        """What the images weigh as a whole, to compare two samples or noise levels by."""
        return max(1e-12, float(self.state.misfit.weights.sum()))

    @property
    def matrix(self) -> Tensor:
        """The affine part."""
        return self.deformation.matrix(self.unknowns)

    def points(self, view: View) -> Tensor:
        """The map at the points of any view."""
        if view.images.level is self.images.level:
            return self.state.warp.points
        return self.deformation.at(view.images.level.axes)(self.unknowns).points

    @property
    def coefficients(self) -> Tensor:
        """Of the modes at the minimum. A solver neglects those that the prior holds, so they take a Newton step."""
        held = 1 - self.information.shares(self.variances)[0] * 10
        step = torch.from_numpy(self.variances * held.clip(0)).to(self.unknowns)
        return self.deformation.split(self.unknowns)[1][0] - self.deformation.split(self.state.gradient)[1][0] * step

    def refitted(self) -> Self:
        """With the overlap, the likelihood, the barrier and any time steps that suit the current unknowns."""
        deformation = self.deformation.with_stable_steps(self.unknowns).at(self.view.images.level.axes)
        known = self.known if deformation is self.deformation else None
        warp = deformation(self.unknowns) if known is None else known.warp
        assert isinstance(warp, Deformed)
        images = self.view.overlap(warp.points)
        if images.count < 2**warp.dim:
            raise ConvergenceError("The images do not overlap under the map: check start and the masks.")
        at = images.compare(warp.points) if known is None else replace(known.comparison, weight=images.weight)
        likelihood = self.likelihood.fitted(at, self.degrees)
        misfit = likelihood(at)
        pull = float((at.slopes.square().sum(1) * misfit.weights).sum())
        stiffness = self.firmness * pull * BARRIER_LENGTH**2 / math.prod(deformation.nodes)
        deformation = replace(deformation, guard=Guard(stiffness, deformation.guard.squeeze))
        stage = replace(self, images=images, deformation=deformation, likelihood=likelihood, known=None)
        problem = Problem(images, deformation, likelihood, DiagonalPrior(stage.sd))
        return stage._at(problem.state(self.unknowns, warp.guarded(deformation), at))

    def solved(self, run: Run, slack: float, iterations: int) -> tuple[Self, bool]:
        """After a descent, and whether under `slack` times the tolerance is left to gain."""
        problem, precondition = self.state.problem, Preconditioner(self.state, self.sd, self.spectrum.tempered)
        degrees = self.information.degrees(self.variances) + self.deformation.affine.size
        direction = (
            Lbfgs(precondition, MEMORY, self._secants()) if run.solver == "lbfgs" else NewtonKrylov(precondition)
        )
        unfitted = max(1.0, self.spread / self.spectrum.texture**self.deformation.grid.dim)
        nats, steps = slack * run.tolerance * degrees / unfitted, min(iterations, run.steps_left)
        outcome = minimise(problem, self.state, direction, nats, steps, PATIENCE, run.record)
        secants = None
        if isinstance(direction, Lbfgs) and direction.history:
            moves, changes = (x[:, -KEPT:] for x in direction.history[:2])
            secants = moves, (changes - problem.prior.precision(moves)) / self.worth
        stage = replace(self, unknowns=outcome.at.point, degrees=degrees, secants=secants)._at(outcome.at)
        vars(stage)["information"] = self.information
        return stage, outcome.converged

    def on(self, view: View) -> Self:
        """Compared on other images. It has yet to be `refitted`."""
        return replace(self, view=view, images=view.images, known=None)

    def with_modes(self, count: int) -> Self:
        if count == self.deformation.count:
            return self
        unknowns, deformation = self.deformation.truncated(self.unknowns, count), self.deformation.with_modes(count)
        return replace(self, deformation=deformation, unknowns=unknowns, secants=None, known=None)

    def traced(self) -> Self:
        """With any numerical scheme corrected by a finer one."""
        deformation = self.deformation.traced(self.unknowns)
        return self if deformation is self.deformation else replace(self, deformation=deformation, known=None)

    def gaps(self, other: Self) -> tuple[float, float]:
        """From this map to the `other`'s: in voxels squared along the edges, and in nats."""
        slopes, gaps = self.state.slopes[0], other.state.warp.points[0] - self.state.warp.points[0]
        edges = slopes.square().sum(0)
        voxels = (self.deformation.grid.to_index(gaps).square_().sum(0) * edges).sum() / edges.sum().clamp_min(1e-30)
        return float(voxels), float(gaps.mul_(slopes).sum(0).square_().sum()) / 2

    def _at(self, state: State) -> Self:
        stage = replace(self, known=state)
        vars(stage)["state"] = state
        return stage

    def _secants(self) -> Secants | None:
        if self.secants is None:
            return None
        moves, changes = (
            self.secants[0],
            self.secants[1] * self.worth + self.state.problem.prior.precision(self.secants[0]),
        )
        convex = ((moves * changes).sum(2) > 0)[0]
        return (moves[:, convex], changes[:, convex]) if convex.any() else None
