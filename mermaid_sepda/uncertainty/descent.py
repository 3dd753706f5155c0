"""A registration in progress, and the moves that its schedule is made of."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..geometry import separable
from ..geometry.band import periodic_reader, resample
from ..geometry.grid import Grid, mesh
from ..geometry.kernel import Kernel
from . import affine
from .contrast import in_contrast_of
from .deformation import Deformation, band_for, transform
from .energy import Energy
from .evidence import Information, NoiseLevel, noise_level
from .pair import Pair, Residual
from .preconditioner import Preconditioner
from .prior import Modes, Prior
from .shot import Shot, Sites
from .solvers import SOLVERS, minimise

FIRST_SD, FIRST_STRAIN = 0.03, 0.18  # of the coarse stages' prior: in units, and along each axis
FIRST_EXPONENT = 2.0  # A smooth prior leads the coarse stages past local minima.
REACH = 10.0  # the most that a variance changes between two solves
BARRIER_LENGTH = 0.05  # A unit of excess costs as much as a misalignment by this length.
AGREEMENT, AGREEMENT_NATS = 0.02, 5  # voxels rms along the edges, or else times the tolerance
POINTS_PER_UNKNOWN = 16
USUAL_ITERATIONS = 30


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `register` that steer the fit."""

    alpha: float | None
    noise_sd: float | None
    affine: bool
    solver: str
    iterations: int
    tolerance: float
    progress: Callable[[float], None] | None


class Descent:
    """`images` are the source, the target and the mask. `whole` is a stage's pair, and `pair` the part in use."""

    preconditioner: Preconditioner

    def __init__(self, grid: Grid, kernel: Kernel, images: tuple[Tensor, Tensor, Tensor], options: Options) -> None:
        self.grid, self.options, self.images = grid, options, images
        self.history: list[float] = []
        modes, like = Modes(grid, kernel), images[0]
        first = Prior(modes, 1.0, FIRST_EXPONENT, options.affine)
        self.prior = first.scaled_to(FIRST_SD, FIRST_STRAIN * grid.dim**0.5)
        self.deformation = Deformation(modes, 0, band_for(modes, 0, like), affine.identity(grid.dim, like))
        self.unknowns = like.new_zeros(grid.dim, grid.dim + 1)
        self.displacement = like.new_zeros(grid.dim, *self.deformation.band.nodes)  # of the shooting, on any cells
        self.barrier, self.squeeze = 1.0, Energy.squeeze
        self.decided = 0.0  # how many unknowns the images, not the prior, decide
        self.defect: Tensor | None = None
        self.noise: NoiseLevel | None = None

    @property
    def exhausted(self) -> bool:
        return len(self.history) >= self.options.iterations

    def enter(self, resolution: float, share: float) -> None:
        """Moves to a sample of the images at another resolution, and to the modes within a share of the band."""
        modes, (_, target, mask) = self.prior.modes, self.images
        source = in_contrast_of(*self.images, self.grid, self._points, aligned=share > 0)
        self.use_modes(int((modes.radius <= share * modes.radius[-1]).sum()) if share else 0)
        self.whole, self.noise = Pair(self.grid, source, target, mask, resolution), None
        self.pair = self.whole.thinned(max(1000, self.unknowns.numel()) * POINTS_PER_UNKNOWN)

    def use_modes(self, count: int) -> None:
        self.solver = SOLVERS[self.options.solver]()
        self.unknowns = torch.nn.functional.pad(self.unknowns, (0, count - self.deformation.count))
        band = band_for(self.prior.modes, count, self.unknowns)
        self.deformation = replace(self.deformation, count=count, band=band)

    def pose(self, afresh: bool = True) -> None:
        """Sets up the energy here. `afresh` measures the residual's filter and level, and what the images say."""
        self.deformation = self.deformation.with_stable_steps(self.unknowns)
        sites = Sites.on(self.pair.axes, self.deformation, self.defect)
        shot = Shot(self.deformation, self.unknowns, sites)
        residual = self.pair.residual(shot.points)
        if afresh and self.deformation.count and self.options.noise_sd is None:
            self.pair, residual = self.pair.whitened_for(residual)
        if afresh or self.noise is None:
            self.noise = self.next_noise(residual)
        pull = float(residual.slopes.square().sum()) / self.noise.effective
        stiffness = self.barrier * pull * BARRIER_LENGTH**2 / math.prod(self.deformation.band.nodes)
        self.energy = Energy(
            self.pair, self.deformation, sites, self.prior, self.noise.effective, stiffness, self.squeeze
        )
        self.state = self.energy.state(
            torch.where(self.energy.sd > 0, self.unknowns / self.energy.sd, 0), shot, residual
        )
        if afresh:
            self.information = Information(self.energy, self.state)
            self.decided = self.information.determined(self.prior.variances[: self.deformation.count])
            self.decided += self.grid.dim * (self.grid.dim + 1)
        if afresh or self.preconditioner.deformation.count != self.deformation.count:
            self.preconditioner = Preconditioner(self.energy, self.state)

    def solve(self, slack: float, iterations: int) -> bool:
        """Descends the posed energy, and says whether under `slack` times the tolerance is left to gain."""
        self.solver.begin(self.energy, self.preconditioner)
        left = min(iterations, self.options.iterations - len(self.history))
        nats = slack * self.options.tolerance * self.decided
        self.state, solved = minimise(self.energy, self.state, self.solver, nats, left, self._report)
        self.unknowns, self.displacement = self.state.z * self.energy.sd, self.state.shot.displacement
        return solved

    def next_noise(self, residual: Residual) -> NoiseLevel:
        """The residual's own level. Without blur a level that the user gave takes over, by steps if it is lower."""
        if self.options.noise_sd is None or self.whole.cells != self.grid.shape:
            return noise_level(self.pair, residual, self.decided)
        last = self.noise or noise_level(self.pair, residual, self.decided)
        return NoiseLevel(max(self.options.noise_sd**2, last.effective / REACH), 1.0)

    def trace(self) -> float:
        """Shoots finely, and corrects the solver's map by that. Returns the gap closed, over the largest allowed."""
        self.deformation = self.deformation.with_stable_steps(self.unknowns)
        self.paths = self.deformation.characteristics(self.unknowns)
        cells = self.deformation.quadrature(self.grid.shape)
        self.displacement = self.paths.displacement(cells)
        self.defect = self.displacement - resample(self.deformation.geodesic(self.unknowns).end, cells)
        pair = self.energy.pair
        traced = separable.apply(periodic_reader(self.grid, cells, pair.axes, self.defect), self.displacement)
        gaps, slopes = traced.add_(pair.positions).sub_(self.state.shot.landed), self.state.residual.slopes
        edges = slopes.square().sum(0)
        voxels = (self.grid.to_index(gaps).square_().sum(0) * edges).sum() / edges.sum().clamp_min(1e-30)
        nats = gaps.mul_(slopes).sum(0).square_().sum() / (2 * self.energy.noise)
        allowed = AGREEMENT_NATS * self.options.tolerance * self.decided
        return math.sqrt(min(float(voxels) / AGREEMENT**2, float(nats) / allowed))

    def _points(self, cells: tuple[int, ...]) -> Tensor:
        """The map so far, on any cells."""
        positions = mesh(self.grid.cells(cells), self.displacement)
        return transform(self.deformation.affine(self.unknowns), positions + resample(self.displacement, cells))

    def _report(self, residual: Residual) -> None:
        left = self.pair.difference(residual).square_().sum() / self.pair.count
        self.history.append(float(left) / max(self.pair.variance, 1e-12))
        if self.options.progress:
            self.options.progress(1 - math.exp(-len(self.history) / USUAL_ITERATIONS))
