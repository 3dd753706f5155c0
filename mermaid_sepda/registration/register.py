"""Registers two images by geodesic shooting, with an affine part."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral, Real

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..dynamics.inputs import positive
from ..errors import InputError
from ..geometry.arrays import Array, as_image, as_mask, as_tensor, same_kind
from ..geometry.grid import Grid
from ..geometry.kernel import GaussianKernel, Kernel
from ..geometry.reading import as_labels, as_points, nearest, read_at
from ..geometry.spline import Spline
from ..geometry.spline_periodic import PeriodicSpline
from ..parallel import torch_has_the_cores
from .affine import moved
from .continuation import Pair, solve_pair
from .likelihood import Likelihood
from .modes import Modes
from .spectrum import KernelSpectrum, Spectrum
from .squared_differences import SquaredDifferences
from .stage import SOLVERS, Run, Stage

LEAST_MASK = 64
"""Voxels. Fewer cannot give both a noise level and an affine part."""


@dataclass(frozen=True, repr=False)
class Registration:
    """A map from target positions to source positions, in units: `map = affine o shooting(momentum)`."""

    warped: Array  # source(map), in the source's intensities
    map: Array
    inverse_map: Array
    momentum: Array
    affine: Array  # [d + 1, d + 1], acting on (position, 1)
    jacobian: Array  # the determinant of `map`
    converged: bool
    message: str
    history: list[float]  # the share of the target's variance left unexplained after each iteration
    alpha: float
    exponent: float  # the prior's spectrum is the kernel's to this power
    noise_sd: float  # in the target's intensities
    correlation_area: float  # voxels
    gain: float  # target = gain * warped + offset + noise
    offset: float
    grid: Grid
    source: Array
    target: Array
    stage: Stage = field(compare=False)  # the problem at its minimum, from which a posterior is made
    given: frozenset[str] = frozenset()  # which of the prior and the noise were given, not estimated

    def __repr__(self) -> str:
        return f"Registration(shape={self.grid.shape}, alpha={self.alpha:.3g}, message={self.message!r})"

    def warp(self, image: Array, labels: bool = False) -> Array:
        """Another image on the source's grid, read through the map: by cubic spline, or by nearest voxel for labels."""
        points = self.grid.to_index(torch.as_tensor(self.map))
        if labels:
            return same_kind(nearest(as_labels(image, self.grid.shape, points.device), points), image)
        return same_kind(Spline(as_tensor(image, "image", points, self.grid.shape))(points[None])[0], image)

    def transform(self, points: ArrayLike | Tensor) -> Array:
        """Where target points `[n, d]`, in voxel indices, lie in the source."""
        index = self.grid.to_index(torch.as_tensor(self.map))
        return same_kind(read_at(index, as_points(points, self.grid, index)), points)


@torch_has_the_cores()
def register(
    source: Array,
    target: Array,
    spacing: ArrayLike | Tensor | None = None,
    mask: Array | None = None,
    *,
    kernel: Kernel | None = None,
    alpha: float | None = None,
    noise_sd: float | None = None,
    similarity: Likelihood | None = None,
    spectrum: Spectrum | None = None,
    affine: bool = True,
    solver: str = "lbfgs",
    iterations: int = 1000,
    tolerance: float = 0.001,
    momentum: Array | None = None,
    start: ArrayLike | Tensor | None = None,
    progress: Callable[[float], None] | None = None,
) -> Registration:
    """The most probable map from `target` positions to `source` positions. Both images lie on one grid.

    It minimises |gain * source(map) + offset - target|^2 / (2 noise_sd^2) + alpha / 2 <m, K m> over the initial
    momentum m, the affine part, the gain and the offset.

    Args:
        source: The moving image, `[X, Y]` or `[X, Y, Z]`.
        target: The fixed image, of the same shape.
        spacing: The physical voxel size.
        mask: Only the target's voxels where this is not zero count.
        kernel: K, which turns momentum into velocity; mermaid's default smoother unless given.
        alpha: The weight of the deformation's energy; estimated unless given.
        noise_sd: Of white noise in the target's intensities; estimated unless given.
        similarity: A likelihood in place of squared differences.
        spectrum: A prior of the initial velocity in place of the kernel's.
        affine: Whether to fit an affine part.
        solver: "lbfgs" or "gauss_newton".
        iterations: The most steps, over all stages.
        tolerance: It stops when a step gains under this many nats for each effective degree of freedom.
        momentum: `[d, *grid]` in units, to start from in place of the coarse stages.
        start: A matrix like `Registration.affine`, in place of the search for one. Without `affine` it stays.
        progress: Called now and then with a rough share of the work that is done.

    Returns:
        Maps `[d, *grid]` in units, the warped source, and the estimated prior and noise.
    """
    moving = as_image(source, "source").detach()
    fixed = as_image(target, "target", moving, moving.shape).detach()
    grid = Grid(moving.shape, spacing)
    weight = torch.ones_like(fixed) if mask is None else as_mask(mask, fixed, grid.shape)
    push = None if momentum is None else as_tensor(momentum, "momentum", fixed, (grid.dim, *grid.shape)).detach()
    turn = None if start is None else _affine_start(start, fixed)
    if mask is not None and weight.sum() < min(LEAST_MASK, weight.numel()):
        raise InputError(f"mask keeps {int(weight.sum())} voxels, but a registration needs {LEAST_MASK}.")
    _check(alpha, noise_sd, solver, iterations)
    moving_mean, moving_sd = _standard(moving, "source")
    fixed_mean, fixed_sd = _standard(fixed[weight > 0], "target")

    if (alpha is not None and spectrum is not None) or (noise_sd is not None and similarity is not None):
        raise InputError("alpha does not go with a spectrum, nor noise_sd with a similarity: they replace each other.")
    images = (moving - moving_mean) / moving_sd, (fixed - fixed_mean) / fixed_sd
    pair, modes = Pair(grid, *images, None if mask is None else weight), Modes(grid, kernel or GaussianKernel())
    likelihood = similarity or SquaredDifferences(noise_sd and noise_sd / fixed_sd)
    run = Run(solver, iterations, positive(tolerance, "tolerance"), progress)
    prior = spectrum or KernelSpectrum.first(modes, alpha)
    found = solve_pair(pair, modes, likelihood, prior, "affine" if affine else "none", run, push, turn)

    stage, shooting = found.stage, found.stage.shooting
    square = shooting.matrix(stage.unknowns)
    forward = moved(square, found.landed, grid.dim)
    undone = moved(torch.linalg.inv(square), shooting.affine.positions, grid.dim)
    back = shooting.characteristics(stage.unknowns).displacement(shooting.quadrature(grid.shape), inverse=True)
    warped = Spline(moving)(grid.to_index(forward)[None])[0]
    gain, offset = _straight_line((warped - moving_mean) / moving_sd, images[1], weight)
    variance, area = stage.likelihood.noise
    given = {"prior": alpha or spectrum, "noise": noise_sd}
    if progress:
        progress(1.0)
    return Registration(
        warped=same_kind(warped, source),
        map=same_kind(forward, source),
        inverse_map=same_kind(undone + PeriodicSpline(back, grid)(undone), source),
        momentum=same_kind(shooting.momentum(stage.unknowns, grid.shape), source),
        affine=same_kind(square, source),
        jacobian=same_kind(found.determinant * torch.linalg.det(square), source),
        converged=found.failure is None,
        message=found.failure or f"Converged in {len(run.history)} iterations.",
        history=run.history,
        alpha=getattr(stage.spectrum, "alpha", 1.0),
        exponent=getattr(stage.spectrum, "exponent", 1.0),
        noise_sd=variance**0.5 * fixed_sd,
        correlation_area=area,
        gain=gain * fixed_sd / moving_sd,
        offset=fixed_mean + fixed_sd * (offset - gain * moving_mean / moving_sd),
        grid=grid,
        source=same_kind(moving, source),
        target=same_kind(fixed, source),
        stage=stage,
        given=frozenset(name for name, value in given.items() if value is not None),
    )


def _check(alpha: object, noise_sd: object, solver: str, iterations: object) -> None:
    for name, value in (("alpha", alpha), ("noise_sd", noise_sd)):
        if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise InputError(f"{name} must be a positive number, or None to estimate it, not {value!r}.")
    if solver not in SOLVERS:
        raise InputError(f"solver must be one of {', '.join(SOLVERS)}, not {solver!r}.")
    if not isinstance(iterations, Integral) or int(iterations) < 1:
        raise InputError(f"iterations must be a positive whole number, not {iterations!r}.")


def _affine_start(start: ArrayLike | Tensor, like: Tensor) -> Tensor:
    square = as_tensor(start, "start", like, (like.dim() + 1,) * 2).detach()
    last = torch.eye(len(square)).to(square)[-1:]
    if not torch.allclose(square[-1:], last, atol=1e-6) or torch.linalg.det(square) < 1e-6:
        raise InputError("start must be an affine matrix with last row (0, ..., 0, 1) and a positive determinant.")
    return torch.cat([square[:-1], last])


def _straight_line(x: Tensor, y: Tensor, weight: Tensor) -> tuple[float, float]:
    """The gain and offset that take `x` closest to `y`, which has mean zero."""
    mean = (x * weight).sum() / weight.sum()
    lever = (x - mean).mul_(weight)
    gain = (lever * y).sum() / lever.square().sum().clamp_min(torch.finfo(x.dtype).tiny)
    return float(gain), float(-gain * mean)


def _standard(values: Tensor, name: str) -> tuple[float, float]:
    sd, mean = torch.std_mean(values.double())
    if not sd > 0:
        raise InputError(f"{name} is constant within the mask, so it shows no deformation.")
    return float(mean), float(sd)
