"""The schedule of a pair: affine, then coarse to fine, with the likelihood and the prior fitted again on the way."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import ConvergenceError
from ..geometry.band import resample
from ..geometry.grid import Grid, mesh
from ..geometry.jacobian import jacobian_determinant
from ..geometry.pyramid import Level
from .affine import Affine, Motion, identity, moved
from .alignment import align, search
from .barrier import Guard
from .contrast import in_contrast_of
from .likelihood import Likelihood
from .modes import Modes, Synthesis
from .problem import Images
from .shooting import Shooting
from .spectrum import KernelSpectrum, Spectrum
from .stage import Run, Stage

STAGES = (32, 0.6), (64, 0.75)
"""Cells along the longest side, and the share of the band's radius: about four cells to the shortest wave."""
ROUGHER = 0.3
"""Off the exponent before the finest level. The estimate of the prior stalls less when it starts on the rough side."""
COARSE_ROUNDS, ROUNDS, REFINEMENTS = 3, 12, 2
"""Bounds on loops that ordinary pairs leave sooner."""
STEPS_A_ROUND = 25
"""The time step is chosen anew between rounds, before a growing velocity makes it unstable."""
CHEAP_MODES, WORTH_NARROWING = 600, 0.75
"""A wide band is cut to what the fitted prior needs, unless it costs little or that saves little."""
SETTLED = 0.28
"""Times the tolerance's fourth root: a relative change in the degrees of freedom, 5% by default."""
SLACK = 3
"""Times the tolerance, for the solves that only lead up to the last."""
POINTS_PER_UNKNOWN, GROWTH = 16, 5
"""The first sample of a large image, and the factor from one sample to the next."""
MUCH_MORE = 2.5
"""Half of `GROWTH`. A sample that says this much more than the last has independent points: the prior is refitted."""
STALE = 0.72
"""A loss that falls to this share was no ground for the likelihood and the prior."""
LEAST_DETERMINANT = 0.21
"""Of the traced map, with a margin over the 0.2 that the manual promises."""
AGREEMENT, AGREEMENT_NATS = 0.02, 5
"""How near the solver's map must be to the traced one: in voxels rms along the edges, or else in tolerances."""


@dataclass(frozen=True)
class Pair:
    """Standardised images, and the target's voxels that count, or None for all."""

    grid: Grid
    source: Tensor
    target: Tensor
    mask: Tensor | None

    def images(self, resolution: float, matrix: Tensor, displacement: Tensor | None) -> Images:
        """At a pyramid level, given the affine part and any displacement found so far."""

        def points(cells: tuple[int, ...]) -> Tensor:
            positions = mesh(self.grid.cells(cells), matrix)
            return moved(
                matrix, positions if displacement is None else positions + resample(displacement, cells), len(cells)
            )

        mask = torch.ones_like(self.target) if self.mask is None else self.mask
        source = in_contrast_of(self.source, self.target, mask, self.grid, points, aligned=displacement is not None)
        known = None if self.mask is None else self.mask[None]
        return Images.at(Level.tiling(self.grid, resolution), source[None], self.target[None], known)


@dataclass(frozen=True)
class Solution:
    """`landed` is the finely traced map without its affine part. `failure` says why it has not converged, if so."""

    stage: Stage
    landed: Tensor
    determinant: Tensor
    failure: str | None


def solve_pair(
    pair: Pair,
    modes: Modes,
    likelihood: Likelihood,
    spectrum: Spectrum,
    motion: Motion,
    run: Run,
    momentum: Tensor | None = None,
    start: Tensor | None = None,
) -> Solution:
    """A `start` matrix replaces the search for one, and a `momentum` the coarse stages too."""
    grid, like = pair.grid, pair.source
    matrix = identity(grid.dim, like) if start is None else start[None]
    coarse = pair.images(STAGES[0][0], matrix[0], None)
    if momentum is None and motion != "none":
        matrix = align(coarse, search(coarse) if start is None else matrix, motion, likelihood)
    shooting = Shooting(Affine(grid, coarse.level.axes, matrix, motion), Synthesis.of(modes, 1, like))
    stage = Stage(coarse, shooting, likelihood, spectrum, like.new_zeros(1, shooting.size), 1.0)
    if momentum is None:
        stage = _coarse_stages(pair, stage, run)
    stage, whole = _enter(pair, stage, math.inf, 1.0)
    if isinstance(stage.spectrum, KernelSpectrum):
        stage = replace(stage, spectrum=replace(stage.spectrum, exponent=max(1.0, stage.spectrum.exponent - ROUGHER)))
    if momentum is not None:
        of_modes = stage.shooting.synthesis.coefficients(momentum).view(1, -1)
        stage = replace(stage, unknowns=torch.cat([stage.shooting.split(stage.unknowns)[0], of_modes], 1))
    stage = _learn_prior(stage.refitted(), run)
    while True:
        solution = _finish(_with_more_points(stage, whole, run), run)
        if (stage := solution.stage).images is whole:
            return solution


def _enter(pair: Pair, stage: Stage, resolution: float, share: float) -> tuple[Stage, Images]:
    """Moves to a sample of another level, and to the modes within a share of the band. Gives the whole level too."""
    shooting = stage.shooting
    whole = pair.images(resolution, shooting.matrix(stage.unknowns), shooting.geodesic(stage.unknowns).end)
    radius = shooting.synthesis.modes.radius
    stage = stage.with_modes(int((radius <= share * radius[-1]).sum()))
    return stage.on(whole.thinned(max(1000, stage.shooting.size) * POINTS_PER_UNKNOWN)), whole


def _coarse_stages(pair: Pair, stage: Stage, run: Run) -> Stage:
    voxels = max(pair.grid.period) / min(pair.grid.step)
    for resolution, share in (*STAGES, *[(128 * 2**k, 1.0) for k in range(6) if 128 * 2**k < 0.7 * voxels]):
        stage = _enter(pair, stage, resolution, share)[0].refitted()
        for _ in range(COARSE_ROUNDS):
            solved, converged = stage.solved(run, SLACK, STEPS_A_ROUND)
            stage = solved.refitted()
            if converged and stage.worth < 2 * solved.worth:
                break
    return stage if stage.spectrum.pending else replace(stage, spectrum=_fitted_spectrum(solved, 1.0))


def _fitted_spectrum(solved: Stage, gain: float) -> Spectrum:
    coefficients = solved.shooting.split(solved.unknowns)[1][0]
    return solved.spectrum.fitted(solved.shooting.synthesis.modes, coefficients, solved.information, gain)


def _learn_prior(stage: Stage, run: Run) -> Stage:
    """Moves the prior towards the likeliest one or the user's, until it and the likelihood have settled."""
    change, pace = 0.0, 1.0
    for _ in range(ROUNDS):
        solved = stage.solved(run, SLACK, STEPS_A_ROUND)[0]
        stage = solved.refitted()
        gain = stage.worth / solved.worth
        best = replace(solved, spectrum=_fitted_spectrum(solved, gain))
        before = solved.information.degrees(solved.variances)
        change, earlier = solved.information.degrees(best.variances * gain) - before, change
        if change * earlier < 0:  # An overshoot, which full steps would repeat.
            pace /= 2
        stage = replace(stage, spectrum=solved.spectrum.towards(best.spectrum, pace))
        settled = pace * abs(change) <= SETTLED * run.tolerance**0.25 * before + 1
        if settled and gain < 2 and not stage.spectrum.pending:
            break
    return stage


def _with_more_points(stage: Stage, whole: Images, run: Run) -> Stage:
    """With a traced shooting, on no more modes than the prior needs."""
    sampled = stage.worth
    stage = stage if stage.shooting.defect is not None else stage.traced()[0]
    stage = stage.on(whole.thinned(GROWTH * stage.images.count)).refitted()
    if stage.worth > MUCH_MORE * sampled:
        stage = _learn_prior(stage, run)
    modes = stage.shooting.synthesis.modes
    needed = max(stage.information.needed(stage.spectrum.variances(modes)), CHEAP_MODES)
    if needed < WORTH_NARROWING * stage.shooting.synthesis.count:
        return stage.with_modes(int((modes.radius <= modes.radius[needed - 1]).sum())).traced()[0]
    return stage


def _finish(stage: Stage, run: Run) -> Solution:
    """Solves tightly until the finer shooting agrees with the solver's and does not come near folding."""
    last_gap, refinements = math.inf, 0
    for _ in range(ROUNDS):
        solved, converged = stage.solved(run, 1, 4 * STEPS_A_ROUND)
        if solved.state.misfit.loss < STALE * stage.state.misfit.loss:
            solved, converged = _learn_prior(solved.refitted(), run).solved(run, 1, 4 * STEPS_A_ROUND)
        stage, displacement = solved.traced()
        voxels, nats = solved.gaps(displacement)
        gap = math.sqrt(min(voxels / AGREEMENT**2, nats / (AGREEMENT_NATS * run.tolerance * solved.degrees)))
        landed, determinant = _land(solved.images.level, displacement)
        least = float(determinant.min())
        if converged and gap < 1 and least > LEAST_DETERMINANT:
            return Solution(solved, landed, determinant, None)
        if run.steps_left <= 0:
            break
        if converged and gap > max(1, last_gap / 2):
            if refinements < REFINEMENTS:
                stage, refinements = replace(stage, shooting=stage.shooting.refined(1.3)).traced()[0], refinements + 1
            elif isinstance(stage.spectrum, KernelSpectrum) and stage.spectrum.wanted is None:
                stage = replace(stage, spectrum=replace(stage.spectrum, alpha=3 * stage.spectrum.alpha))
        if least <= LEAST_DETERMINANT:
            guard = Guard(3 * stage.shooting.guard.stiffness, min(stage.shooting.guard.squeeze + 0.05, 0.6))
            stage = replace(stage, firmness=3 * stage.firmness, shooting=replace(stage.shooting, guard=guard))
        last_gap = gap
        stage = stage if converged and stage.spectrum is solved.spectrum else stage.refitted()
    if not least > 0:
        raise ConvergenceError("The map folds: raise alpha or iterations, or check that the images show one scene.")
    failure = "The deformation is too strong to solve for accurately: raise alpha, or mask what cannot be matched."
    if run.steps_left <= 0:
        failure = f"The fit was still improving after {len(run.history)} iterations: raise iterations."
    return Solution(solved, landed, determinant, failure)


def _land(level: Level, displacement: Tensor) -> tuple[Tensor, Tensor]:
    """The traced map on as many cells as are compared, and its determinant."""
    cells = Grid(level.shape, level.step)
    landed = resample(displacement, cells.shape).add_(mesh(level.grid.cells(cells.shape), displacement))
    return landed, jacobian_determinant(landed, cells).div_(cells.scale**cells.dim)
