"""The schedule of a registration: affine, then coarse to fine, with the noise and the prior re-estimated on the way."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import ConvergenceError
from ..geometry.band import resample
from ..geometry.grid import Grid, mesh
from ..geometry.jacobian import jacobian_determinant
from . import affine
from .descent import REACH, Descent
from .evidence import likeliest_prior
from .prior import Prior

STAGES = (32, 0.6), (64, 0.75)  # cells along the longest side, and the share of the band's radius
ROUGHER = 0.3  # off the exponent. The estimate of the prior stalls less when it starts on the rough side.
COARSE_ROUNDS, ROUNDS, REFINEMENTS = 3, 12, 2
STEPS_A_ROUND = 25  # The time step is chosen anew between rounds, before a growing velocity makes it unstable.
CHEAP_MODES, WORTH_NARROWING = 600, 0.75  # A wide band is cut to what the fitted prior needs.
SETTLED = 0.28  # times the tolerance's fourth root: a relative change in how many unknowns the images decide
SLACK = 3  # times the tolerance, for the solves that only lead up to the last
GROWTH = 5  # from one sample of the voxels to the next
MUCH_MORE = 2.5  # If they say this much more than the last, the prior is learnt again on them.
STALE = 0.85  # A residual that falls to this share was no ground for the noise and the prior.
LEAST_DETERMINANT = 0.21


class Continuation(Descent):
    """After `run`, `landed` is the finely traced map without its affine part, and `determinant` is that map's."""

    def run(self, momentum: Tensor | None, start: Tensor | None) -> str | None:
        """Fits the map, from a momentum and an affine start if given. Returns why it has not converged, if so."""
        if start is not None:
            self.deformation = replace(self.deformation, start=start)
        if momentum is None:
            self._coarse_stages(search=start is None)
            self.prior = self._likeliest_prior(1.0)
        self.enter(math.inf, 1.0)
        self.prior = replace(self.prior, exponent=max(1.0, self.prior.exponent - ROUGHER))
        if momentum is not None:
            self.unknowns[:, self.grid.dim + 1 :] = self.deformation.coefficients(momentum)
        self._learn_prior()
        self.trace()
        while True:
            self._take_more_voxels()
            problem = self._finish()
            if self.pair.cells == self.whole.cells:
                return problem

    def _take_more_voxels(self) -> None:
        """And poses the energy there, on no more modes than the prior needs."""
        sampled, self.pair = self.energy.worth, self.whole.thinned(round(GROWTH * self.pair.count))
        self.pose()
        if self.energy.worth > MUCH_MORE * sampled:
            self._learn_prior()
            self.pose()
        needed = max(self.information.needed(self.prior), CHEAP_MODES)
        if needed < WORTH_NARROWING * self.deformation.count:
            self.use_modes(int((self.prior.modes.radius <= self.prior.modes.radius[needed - 1]).sum()))
            self.trace()
            self.pose(afresh=False)

    def _coarse_stages(self, search: bool) -> None:
        if self.options.affine:
            self.enter(STAGES[0][0], 0.0)
            if search:
                self.deformation = replace(self.deformation, start=affine.first_guess(self.pair))
            self.pose()
            self.solve(SLACK, self.options.iterations)
            self.deformation = replace(self.deformation, start=self.deformation.affine(self.unknowns))
            self.unknowns = torch.zeros_like(self.unknowns)
        voxels = max(self.grid.period) / min(self.grid.step)
        finer = [(128 * 2**k, 1.0) for k in range(6) if 128 * 2**k < 0.7 * voxels]
        for resolution, share in (*STAGES, *finer):
            self.enter(resolution, share)
            for _ in range(COARSE_ROUNDS):
                self.pose()
                solved = self.solve(SLACK, STEPS_A_ROUND)
                if solved and self.next_noise(self.state.residual).effective > self.energy.noise / 2:
                    break

    def _learn_prior(self) -> None:
        """Moves the prior towards the likeliest one or the user's, until it and the noise have settled."""
        count, change, pace = self.deformation.count, 0.0, 1.0
        for _ in range(ROUNDS):
            self.pose()
            self.solve(SLACK, STEPS_A_ROUND)
            last, quieter = self.prior, self.energy.noise / self.next_noise(self.state.residual).effective
            if self.options.alpha is None:
                best = self._likeliest_prior(quieter)
            else:
                best = replace(last, alpha=max(self.options.alpha, last.alpha / REACH), exponent=1.0)
            before = self.information.determined(last.variances[:count])
            change, earlier = self.information.determined(best.variances[:count] * quieter) - before, change
            if self.options.alpha is None and change * earlier < 0:  # An overshoot, which full steps would repeat.
                pace /= 2
            self.prior = last.towards(best, pace)
            reached = self.options.alpha in (None, best.alpha) and (self.options.noise_sd is None or quieter == 1)
            if reached and pace * abs(change) <= SETTLED * self.options.tolerance**0.25 * before + 1:
                return

    def _likeliest_prior(self, quieter: float) -> Prior:
        return likeliest_prior(self.prior, self.unknowns[:, self.grid.dim + 1 :], self.information, quieter, REACH)

    def _land(self) -> float:
        """Reads the traced map on as many cells as are compared, and returns its least determinant."""
        cells = Grid(self.pair.cells, self.pair.step)
        positions = mesh(self.grid.cells(cells.shape), self.displacement)
        self.landed = resample(self.displacement, cells.shape).add_(positions)
        self.determinant = jacobian_determinant(self.landed, cells).div_(cells.scale**cells.dim)
        return float(self.determinant.min())

    def _finish(self) -> str | None:
        """Solves tightly until the finer shooting agrees with the solver's and does not come near folding."""
        last_gap, refinements = math.inf, 0
        for _ in range(ROUNDS):
            posed = self.state.residual.values.norm()
            solved = self.solve(1, 4 * STEPS_A_ROUND)
            if self.state.residual.values.norm() < STALE * posed:
                self._learn_prior()
                self.pose()
                solved = self.solve(1, 4 * STEPS_A_ROUND)
            gap, least = self.trace(), self._land()
            if solved and gap < 1 and least > LEAST_DETERMINANT:
                return None
            if self.exhausted:
                break
            if solved and gap > max(1, last_gap / 2):
                if refinements < REFINEMENTS:
                    self.deformation, refinements = self.deformation.refined(1.3), refinements + 1
                    self.trace()
                elif self.options.alpha is None:
                    self.prior = replace(self.prior, alpha=3 * self.prior.alpha)
            if least <= LEAST_DETERMINANT:
                self.barrier, self.squeeze = 3 * self.barrier, min(self.squeeze + 0.05, 0.6)
            last_gap = gap
            self.pose(afresh=not solved or self.prior is not self.energy.prior)
        if not least > 0:
            raise ConvergenceError("The map folds: raise alpha or iterations, or check that the images show one scene.")
        if self.exhausted:
            return f"The fit was still improving after {len(self.history)} iterations: raise iterations."
        return "The deformation is too strong to solve for accurately: raise alpha, or mask what cannot be matched."
