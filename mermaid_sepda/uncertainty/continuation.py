"""The schedule of a registration: affine, then coarse to fine, with the noise and the prior re-estimated on the way."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import ConvergenceError
from ..geometry.band import resample
from ..geometry.grid import Grid, mesh
from ..geometry.jacobian import jacobian_determinant
from ..geometry.kernel import Kernel
from . import affine
from .contrast import in_contrast_of
from .deformation import Deformation, band_for, transform
from .energy import Energy, State
from .evidence import Information, NoiseLevel, likeliest_prior, noise_level
from .pair import Pair, Residual
from .prior import Modes, Prior
from .solvers import SOLVERS, minimise

STAGES = (32, 0.6), (64, 0.75)  # cells along the longest side, and the share of the band's radius
FIRST_SD, FIRST_STRAIN = 0.03, 0.18  # of the coarse stages' prior: in units, and along each axis
FIRST_EXPONENT = 2.0  # A smooth prior leads the coarse stages past local minima.
FINE_EXPONENT = 1.8  # The estimate of the prior stalls less when it starts on the rough side.
COARSE_ROUNDS, ROUNDS, REFINEMENTS = 3, 12, 2
CHEAP_MODES, WORTH_NARROWING = 600, 0.75  # A wide band is cut to what the fitted prior needs.
REACH = 10.0  # the most that a variance changes between two solves
SETTLED = 0.05  # a relative change in the number of unknowns that the images decide
LOOSE, TIGHT = 0.005, 0.001  # nats for each of those unknowns
BARRIER_LENGTH = 0.05  # A unit of excess costs as much as a misalignment by this length.
LEAST_DETERMINANT = 0.21
AGREEMENT = 0.02  # voxels, rms
USUAL_ITERATIONS = 40


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `register` that steer the fit."""

    alpha: float | None
    noise_sd: float | None
    affine: bool
    solver: str
    iterations: int
    progress: Callable[[float], None] | None


class Continuation:
    """One registration in progress. `images` are the source, the target and the mask."""

    def __init__(self, grid: Grid, kernel: Kernel, images: tuple[Tensor, Tensor, Tensor], options: Options) -> None:
        self.grid, self.options = grid, options
        self.source, self.target, self.mask = images
        self.history: list[float] = []
        modes, like = Modes(grid, kernel), images[0]
        first = Prior(modes, 1.0, FIRST_EXPONENT, options.affine)
        self.prior = first.scaled_to(FIRST_SD, FIRST_STRAIN * grid.dim**0.5)
        self.deformation = Deformation(modes, 0, band_for(modes, 0, like), affine.identity(grid.dim, like))
        self.unknowns = like.new_zeros(grid.dim, grid.dim + 1)
        self.shot = like.new_zeros(grid.dim, *self.deformation.band.nodes)  # the shooting's displacement, on any cells
        self.barrier, self.squeeze = 1.0, Energy.squeeze
        self.decided = 0.0  # how many unknowns the images, not the prior, decide
        self.defect: Tensor | None = None
        self.noise: NoiseLevel | None = None

    def run(self, momentum: Tensor | None, start: Tensor | None) -> str | None:
        """Fits the map, from a momentum and an affine start if given. Returns why it has not converged, if so."""
        if start is not None:
            self.deformation = replace(self.deformation, start=start)
        if momentum is None:
            self._coarse_stages(search=start is None)
        self._enter(math.inf, 1.0)
        self.prior = replace(self.prior, exponent=FINE_EXPONENT)
        if momentum is not None:
            self.unknowns[:, self.grid.dim + 1 :] = self.deformation.coefficients(momentum)
            self.shot = self.deformation.with_stable_steps(self.unknowns).displacement(self.unknowns)
        for _ in range(ROUNDS):
            self._solve(LOOSE)
            if self._adapt():
                break
        needed = max(self.information.needed(self.prior), CHEAP_MODES)
        if needed < WORTH_NARROWING * self.deformation.count:
            self._use_modes(int((self.prior.modes.radius <= self.prior.modes.radius[needed - 1]).sum()))
        return self._finish()

    def _coarse_stages(self, search: bool) -> None:
        if self.options.affine:
            self._enter(STAGES[0][0], 0.0)
            if search:
                self.deformation = replace(self.deformation, start=affine.first_guess(self.pair))
            self._solve(TIGHT)
            self.deformation = replace(self.deformation, start=self.deformation.affine(self.unknowns))
            self.unknowns = torch.zeros_like(self.unknowns)
        voxels = max(self.grid.period) / min(self.grid.step)
        finer = [(128 * 2**k, 1.0) for k in range(6) if 128 * 2**k < 0.7 * voxels]
        for resolution, share in (*STAGES, *finer):
            self._enter(resolution, share)
            for _ in range(COARSE_ROUNDS):
                self._solve(TIGHT)
                if self._next_noise(self.state.residual).effective > self.energy.noise / 2:
                    break

    def _finish(self) -> str | None:
        """Solves tightly until the finer shooting agrees with the solver's and does not come near folding."""
        last_gap, refinements = math.inf, 0
        for _ in range(ROUNDS):
            solved = self._solve(TIGHT)
            gap, least = self._reshoot()
            if solved and gap < AGREEMENT and least > LEAST_DETERMINANT:
                return None
            if len(self.history) >= self.options.iterations:
                break
            if gap > max(AGREEMENT, last_gap / 2) and refinements < REFINEMENTS:
                self.deformation, refinements = self.deformation.refined(1.3), refinements + 1
                self._reshoot()
            elif gap > max(AGREEMENT, last_gap / 2) and self.options.alpha is None:
                self.prior = replace(self.prior, alpha=3 * self.prior.alpha)
            if least <= LEAST_DETERMINANT:
                self.barrier, self.squeeze = 3 * self.barrier, min(self.squeeze + 0.05, 0.6)
            last_gap = gap
        if not least > 0:
            raise ConvergenceError("The map folds: raise alpha or iterations, or check that the images show one scene.")
        if len(self.history) >= self.options.iterations:
            return f"The fit was still improving after {len(self.history)} iterations: raise iterations."
        return "The deformation is too strong to solve for accurately: raise alpha, or mask what cannot be matched."

    def _enter(self, resolution: float, share: float) -> None:
        """Moves to images of another resolution, and to the modes within a share of the band's radius."""
        modes = self.prior.modes
        source = in_contrast_of(self.source, self.target, self.mask, self.grid, self._points, aligned=share > 0)
        self.pair, self.noise = Pair(self.grid, source, self.target, self.mask, resolution), None
        self._use_modes(int((modes.radius <= share * modes.radius[-1]).sum()) if share else 0)

    def _use_modes(self, count: int) -> None:
        self.solver = SOLVERS[self.options.solver]()
        self.unknowns = torch.nn.functional.pad(self.unknowns, (0, count - self.deformation.count))
        band = band_for(self.prior.modes, count, self.unknowns)
        self.deformation = replace(self.deformation, count=count, band=band)

    def _solve(self, nats: float) -> bool:
        self.deformation = self.deformation.with_stable_steps(self.unknowns)
        points = self._points(self.pair.cells)
        if self.deformation.count and self.options.noise_sd is None:
            self.pair = self.pair.whitened_for(self.pair.residual(points))
        residual = self.pair.residual(points)
        self.noise = self._next_noise(residual)
        pull = float(residual.slopes.square().sum()) / self.noise.effective
        stiffness = self.barrier * pull * BARRIER_LENGTH**2 / math.prod(self.deformation.band.nodes)
        self.energy = Energy(
            self.pair, self.deformation, self.prior, self.noise.effective, stiffness, self.defect, self.squeeze
        )
        state = self.energy(torch.where(self.energy.sd > 0, self.unknowns / self.energy.sd, 0))
        self.information = Information(self.energy, state)
        self.decided = self.information.determined(self.prior.variances[: self.deformation.count])
        self.decided += self.grid.dim * (self.grid.dim + 1)
        left = self.options.iterations - len(self.history)
        self.state, solved = minimise(self.energy, state, self.solver, nats * self.decided, left, self._report)
        self.unknowns = self.state.z * self.energy.sd
        self.shot = self.state.displacement
        return solved

    def _points(self, cells: tuple[int, ...]) -> Tensor:
        """The map so far, on any cells."""
        positions = mesh(self.grid.cells(cells), self.shot)
        return transform(self.deformation.affine(self.unknowns), positions + resample(self.shot, cells))

    def _next_noise(self, residual: Residual) -> NoiseLevel:
        """The residual's own level. On the voxels a level that the user gave takes over, by steps if it is lower."""
        if self.options.noise_sd is None or self.pair.cells != self.grid.shape:
            return noise_level(self.pair, residual, self.decided)
        last = self.noise or noise_level(self.pair, residual, self.decided)
        return NoiseLevel(max(self.options.noise_sd**2, last.effective / REACH), 1.0)

    def _adapt(self) -> bool:
        """Moves the prior towards the likeliest one or the user's, and says whether it and the noise have settled."""
        count, last = self.deformation.count, self.prior
        quieter = self.energy.noise / self._next_noise(self.state.residual).effective
        if self.options.alpha is None:
            coefficients = self.unknowns[:, self.grid.dim + 1 :]
            self.prior = likeliest_prior(last, coefficients, self.information, quieter, REACH)
        else:
            self.prior = replace(last, alpha=max(self.options.alpha, last.alpha / REACH), exponent=1.0)
        before = self.information.determined(last.variances[:count])
        after = self.information.determined(self.prior.variances[:count] * quieter)
        reached = self.options.alpha in (None, self.prior.alpha) and (self.options.noise_sd is None or quieter == 1)
        return reached and abs(after - before) <= SETTLED * before + 1

    def _reshoot(self) -> tuple[float, float]:
        """Shoots finely. Returns the gap to the solver's map, in voxels along the edges, and the least determinant."""
        self.paths = self.deformation.characteristics(self.unknowns)
        cells = self.deformation.quadrature(self.grid.shape)
        self.displacement = resample(self.paths.displacement(cells), self.grid.shape)
        coarse = self.deformation.with_stable_steps(self.unknowns).displacement(self.unknowns)
        self.defect = self.displacement - resample(coarse, self.grid.shape)
        gaps = self.grid.to_index(self.displacement - self.state.displacement).square().sum(0)
        edges = self.state.residual.slopes.square().sum(0)
        least = jacobian_determinant(self.pair.positions + self.displacement, self.grid).min()
        return float(((gaps * edges).sum() / edges.sum().clamp_min(1e-30)).sqrt()), float(least)

    def _report(self, state: State) -> None:
        left = self.pair.difference(state.residual).square().sum() / self.pair.count
        self.history.append(float(left) / max(self.pair.variance, 1e-12))
        if self.options.progress:
            self.options.progress(1 - math.exp(-len(self.history) / USUAL_ITERATIONS))
