"""The schedule of a pair: coarse to fine, with the likelihood and the prior fitted again on the way."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from ..errors import ConvergenceError
from ..geometry.jacobian import jacobian_determinant
from .affine import Affine
from .barrier import Guard
from .deformation import Deformation, Waves
from .dispersion import is_white
from .likelihood import Likelihood
from .modes import Modes, Synthesis
from .pair import COARSEST, Pair
from .shooting import Shooting
from .spectrum import Estimate, KernelSpectrum, Spectrum
from .stage import Run, Stage
from .stationary import Cosines, Stationary

ROUNDS, REFINEMENTS = 12, 2
"""Bounds on loops that ordinary pairs leave sooner."""
COARSE_ROUNDS, FINE_ROUNDS = 2, 8
"""Of solving and refitting. Coarse levels only lead to the optimum, so their hyperparameters need not settle."""
STEPS_A_ROUND = 25
"""The time step is chosen anew between rounds, before a growing velocity makes it unstable."""
SETTLED, LOOSELY_SETTLED = 0.2, 1.0
"""Times the tolerance's fourth root: a relative change in the degrees of freedom, 5% by default, or 25% for a prior
that follows only the strain."""
SLACK = 3
"""Times the tolerance, for the solves that only lead up to the last."""
MOST_POINTS = 2**20
LEAST_DETERMINANT = 0.21
"""Of the traced map, with a margin over the 0.2 that the manual promises."""
AGREEMENT, AGREEMENT_NATS = 0.02, 5
"""How near the solver's map must be to the traced one: in voxels rms along the edges, or else in tolerances."""


@dataclass(frozen=True)
class Solution:
    """`landed` is the map at the voxels without its affine part. `failure` says why it has not converged, if so."""

    stage: Stage
    landed: Tensor
    determinant: Tensor
    failure: str | None


def resolutions(pair: Pair) -> list[float]:
    voxels, first = max(pair.grid.period) / min(pair.grid.step), COARSEST[pair.grid.dim]
    return [*[first * 2**k for k in range(9) if first * 2**k < 0.7 * voxels], math.inf]


def begin(pair: Pair, affine: Affine, modes: Waves, likelihood: Likelihood, spectrum: Spectrum) -> Stage:
    """With no deformation yet. Periodic `modes` are those of a geodesic, and cosines those of a stationary flow."""
    view = pair.view(resolutions(pair)[0])
    if isinstance(modes, Modes):
        deformation: Deformation = Shooting(affine, Synthesis.of(modes, 1, affine.start))
    else:
        assert isinstance(modes, Cosines)
        deformation = Stationary(affine, modes)
    return Stage(view, view.images, deformation, likelihood, spectrum, affine.start.new_zeros(1, deformation.size), 1.0)


def enter(pair: Pair, stage: Stage, resolution: float) -> Stage:
    """Moves to another pyramid level, and to the modes that it can hold."""
    view, modes = pair.view(resolution), stage.deformation.modes
    count = modes.within(1 / (modes.shortest * min(view.images.level.step))) if resolution < math.inf else len(modes)
    return stage.with_modes(count).on(view.thinned(MOST_POINTS)).refitted()


def descend(pair: Pair, stage: Stage, levels: list[float], run: Run) -> Stage:
    for resolution in levels:
        last = resolution == math.inf
        stage = learn(enter(pair, stage, resolution), run, FINE_ROUNDS if last else COARSE_ROUNDS)
    return stage


def learn(stage: Stage, run: Run, rounds: int) -> Stage:
    """Solves and refits the likelihood and the prior in turn, until the degrees of freedom have settled."""
    change, pace = 0.0, 1.0
    for _ in range(rounds if stage.deformation.count else 2):
        solved = stage.solved(run, SLACK, STEPS_A_ROUND)[0]
        stage, information, deformation = solved.refitted(), solved.information, solved.deformation
        if not deformation.count:
            continue
        gain, area = stage.worth / solved.worth, stage.likelihood.noise[1]
        noisy = stage.likelihood.across_contrasts or is_white(stage.state.misfit, area)
        coefficients = solved.coefficients
        best = solved.spectrum.fitted(
            Estimate(deformation.modes, coefficients, solved.variances, information, gain, noisy)
        )
        before = information.degrees(solved.variances)
        change, earlier = information.degrees(replace(stage, spectrum=best).variances * gain) - before, change
        if change * earlier < 0:  # An overshoot, which full steps would repeat.
            pace /= 2
        stage = replace(stage, spectrum=solved.spectrum.towards(best, pace))
        share = SETTLED if best.tempered else LOOSELY_SETTLED
        settled = pace * abs(change) <= share * run.tolerance**0.25 * before + 1
        if run.steps_left <= 0 or (settled and gain < 2 and not stage.spectrum.pending):
            break
    return stage


def finish(stage: Stage, run: Run) -> Solution:
    """Solves tightly until any finer scheme agrees with the solver's, and the map does not come near folding."""
    last_gap, refinements, stage = math.inf, 0, stage.traced()
    for _ in range(ROUNDS):
        solved, converged = stage.solved(run, 1, 4 * STEPS_A_ROUND)
        stage, gap = solved.traced(), 0.0
        if stage is not solved:
            voxels, nats = solved.gaps(stage)
            gap = math.sqrt(min(voxels / AGREEMENT**2, nats / (AGREEMENT_NATS * run.tolerance * solved.degrees)))
        grid = stage.deformation.grid
        landed = stage.deformation.at(grid.axes)(stage.unknowns).landed
        determinant = jacobian_determinant(landed, grid)
        least = float(determinant.min())
        if converged and gap < 1 and least > LEAST_DETERMINANT:
            return Solution(stage, landed, determinant, None)
        if run.steps_left <= 0:
            break
        if converged and gap > max(1, last_gap / 2):
            if refinements < REFINEMENTS:
                stage, refinements = (
                    replace(stage, deformation=stage.deformation.refined(1.3)).traced(),
                    refinements + 1,
                )
            elif isinstance(stage.spectrum, KernelSpectrum) and stage.spectrum.wanted is None:
                stage = replace(stage, spectrum=replace(stage.spectrum, alpha=3 * stage.spectrum.alpha))
        if least <= LEAST_DETERMINANT:
            guard = Guard(3 * stage.deformation.guard.stiffness, min(stage.deformation.guard.squeeze + 0.05, 0.6))
            deformation = replace(stage.deformation, guard=guard)
            if least <= 0 and refinements < REFINEMENTS:  # The fold may lie between the barrier's nodes.
                deformation, refinements = deformation.refined(1.5).traced(stage.unknowns), refinements + 1
            stage = replace(stage, firmness=3 * stage.firmness, deformation=deformation, known=None)
        last_gap = gap
        stage = stage if converged and stage.spectrum is solved.spectrum else stage.refitted()
    if not least > 0:
        raise ConvergenceError("The map folds: raise alpha or iterations, or check that the images show one scene.")
    failure = "The deformation is too strong to solve for accurately: raise alpha, or mask what cannot be matched."
    if run.steps_left <= 0:
        failure = f"The fit was still improving after {len(run.history)} iterations: raise iterations."
    return Solution(solved, landed, determinant, failure)
