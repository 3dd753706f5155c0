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

from ..geometry import separable
from ..geometry.band import periodic_reader, resample
from ..solvers.descent import minimise
from ..solvers.krylov import NewtonKrylov
from ..solvers.lbfgs import Lbfgs, Secants
from .barrier import Guard
from .information import Information
from .likelihood import Likelihood
from .modes import Synthesis
from .preconditioner import Preconditioner
from .prior import DiagonalPrior
from .problem import Images, Problem, State
from .shooting import Shooting, Shot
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
    tolerance: float = 0.001
    progress: Callable[[float], None] | None = None
    history: list[float] = field(default_factory=list)

    @property
    def steps_left(self) -> int:
        return self.iterations - len(self.history)

    def record(self, state: State) -> None:
        self.history.append(float(unexplained(state.comparison)))
        if self.progress:
            self.progress(1 - math.exp(-len(self.history) / USUAL_ITERATIONS))


@dataclass(frozen=True)
class Stage:
    """`degrees` are the effective degrees of freedom of the last fit, and `firmness` scales the barrier.

    `secants` are what L-BFGS has learnt of the images' curvature, for a unit of `worth`.
    """

    images: Images
    shooting: Shooting
    likelihood: Likelihood
    spectrum: Spectrum
    unknowns: Tensor
    degrees: float = 0.0
    firmness: float = 1.0
    secants: Secants | None = None
    known: State | None = None
    """An evaluation at these unknowns, images and shooting, whose comparison need not be made again."""

    @cached_property
    def variances(self) -> NDArray[np.float64]:
        """The prior's, of the modes in use."""
        return self.spectrum.variances(self.shooting.synthesis.modes)[: self.shooting.synthesis.count]

    @cached_property
    def sd(self) -> Tensor:
        """The prior's, of each unknown."""
        of_modes = torch.from_numpy(np.sqrt(self.variances)).to(self.unknowns)
        return torch.cat([self.shooting.affine.sd, of_modes.repeat(self.shooting.grid.dim)])

    @cached_property
    def state(self) -> State:
        problem = Problem(self.images, self.shooting, self.likelihood, DiagonalPrior(self.sd))
        if self.known is None:
            return problem(self.unknowns)
        return problem.state(self.unknowns, self.known.warp, self.known.comparison)

    @cached_property
    def information(self) -> Information:
        return Information(self.state)

    @property
    def worth(self) -> float:
        """What the images weigh as a whole, to compare two samples or noise levels by."""
        return float(self.state.misfit.weights.sum())

    def refitted(self) -> Self:
        """With the likelihood, the barrier and the time steps that suit the current unknowns."""
        shooting, known = self.shooting.with_stable_steps(self.unknowns).at(self.images.level.axes), self.known
        shot = known.warp if known is not None and shooting is self.shooting else shooting(self.unknowns)
        at = known.comparison if known is not None and shot is known.warp else self.images.compare(shot.points)
        assert isinstance(shot, Shot)
        likelihood = self.likelihood.fitted(at, self.degrees)
        misfit = likelihood(at)
        pull = float((at.slopes.square().sum(1) * misfit.weights).sum())
        stiffness = self.firmness * pull * BARRIER_LENGTH**2 / math.prod(shooting.band.nodes)
        shooting = replace(shooting, guard=Guard(stiffness, shooting.guard.squeeze))
        stage = replace(self, shooting=shooting, likelihood=likelihood, known=None)
        problem = Problem(self.images, shooting, likelihood, DiagonalPrior(stage.sd))
        return stage._at(problem.state(self.unknowns, shot.guarded(shooting), at))

    def solved(self, run: Run, slack: float, iterations: int) -> tuple[Self, bool]:
        """After a descent, and whether under `slack` times the tolerance is left to gain."""
        problem, precondition = self.state.problem, Preconditioner(self.state, self.sd)
        degrees = self.information.degrees(self.variances) + self.shooting.affine.size
        direction = (
            Lbfgs(precondition, MEMORY, self._secants()) if run.solver == "lbfgs" else NewtonKrylov(precondition)
        )
        nats, steps = slack * run.tolerance * degrees, min(iterations, run.steps_left)
        outcome = minimise(problem, self.state, direction, nats, steps, PATIENCE, run.record)
        secants = None
        if isinstance(direction, Lbfgs) and direction.history:
            moves, changes = (x[:, -KEPT:] for x in direction.history[:2])
            secants = moves, (changes - problem.prior.precision(moves)) / self.worth
        stage = replace(self, unknowns=outcome.at.point, degrees=degrees, secants=secants)._at(outcome.at)
        vars(stage)["information"] = self.information
        return stage, outcome.converged

    def on(self, images: Images) -> Self:
        """Compared on other images. Its likelihood has yet to be `refitted`."""
        return replace(self, images=images, known=None)

    def with_modes(self, count: int) -> Self:
        of_affine, of_modes = self.shooting.split(self.unknowns)
        of_modes = torch.nn.functional.pad(of_modes, (0, count - of_modes.shape[2]))
        synthesis = Synthesis.of(self.shooting.synthesis.modes, count, of_modes)
        unknowns = torch.cat([of_affine, of_modes.flatten(1)], 1)
        shooting = replace(self.shooting, synthesis=synthesis)
        return replace(self, shooting=shooting, unknowns=unknowns, secants=None, known=None)

    def traced(self) -> tuple[Self, Tensor]:
        """With the shooting corrected by a finer one, and that one's displacement on the quadrature cells."""
        shooting = self.shooting.with_stable_steps(self.unknowns)
        cells = shooting.quadrature(shooting.grid.shape)
        displacement = shooting.characteristics(self.unknowns).displacement(cells)
        defect = displacement - resample(shooting.geodesic(self.unknowns).end, cells)
        return replace(self, shooting=replace(shooting, defect=defect), known=None), displacement

    def gaps(self, displacement: Tensor) -> tuple[float, float]:
        """From the solver's map to that of `displacement`: in voxels squared along the edges, and in nats."""
        grid, shot, slopes = self.shooting.grid, self.state.warp, self.state.slopes[0]
        assert isinstance(shot, Shot)
        reader = periodic_reader(grid, displacement.shape[1:], self.images.level.axes, displacement)
        gaps = separable.apply(reader, displacement).add_(self.shooting.affine.positions).sub_(shot.landed)
        edges = slopes.square().sum(0)
        voxels = (grid.to_index(gaps).square_().sum(0) * edges).sum() / edges.sum().clamp_min(1e-30)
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
