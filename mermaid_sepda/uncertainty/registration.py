"""Registers two images by geodesic shooting, with an affine part."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Integral, Real

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..dynamics.inputs import positive
from ..errors import InputError
from ..geometry.arrays import Array, as_image, as_mask, as_tensor, same_kind
from ..geometry.grid import Grid
from ..geometry.kernel import GaussianKernel, Kernel
from ..geometry.spline import Spline
from ..geometry.spline_periodic import PeriodicSpline
from ..parallel import torch_has_the_cores
from .affine import as_rows, as_square
from .continuation import Continuation
from .deformation import transform
from .descent import Options
from .energy import Energy, State
from .reading import as_labels, as_points, nearest, read_at
from .solvers import SOLVERS

LEAST_MASK = 64  # voxels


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
    options: Options = field(compare=False)
    energy: Energy = field(compare=False)
    state: State = field(compare=False)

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
    momentum m, the affine part, the gain and the offset, counting the target's voxels where `mask` is not zero.
    `alpha` and `noise_sd` are estimated unless given. `solver` is "lbfgs" or "gauss_newton", and `iterations` bounds
    its steps over all stages. It stops when a step gains under `tolerance` nats for each unknown that the images
    decide. A `start` matrix, like `Registration.affine`, replaces the search for an affine start, and stays as it is
    if `affine` is false. A `momentum` to start from replaces the coarse stages too.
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

    images = (moving - moving_mean) / moving_sd, (fixed - fixed_mean) / fixed_sd, weight
    options = Options(
        alpha, noise_sd and noise_sd / fixed_sd, affine, solver, iterations, positive(tolerance, "tolerance"), progress
    )
    fit = Continuation(grid, kernel or GaussianKernel(), images, options)
    problem = fit.run(push, turn)

    matrix = fit.deformation.affine(fit.unknowns)
    square = as_square(matrix)
    forward = transform(matrix, fit.landed)
    undone = transform(as_rows(torch.linalg.inv(square)), fit.pair.positions)
    back = fit.paths.displacement(fit.deformation.quadrature(grid.shape), inverse=True)
    warped = Spline(moving)(grid.to_index(forward)[None])[0]
    gain, offset = _straight_line((warped - moving_mean) / moving_sd, images[1], weight)
    assert fit.noise is not None
    if progress:
        progress(1.0)
    return Registration(
        warped=same_kind(warped, source),
        map=same_kind(forward, source),
        inverse_map=same_kind(undone + PeriodicSpline(back, grid)(undone), source),
        momentum=same_kind(fit.deformation.momentum(fit.unknowns, grid.shape), source),
        affine=same_kind(square, source),
        jacobian=same_kind(fit.determinant * torch.linalg.det(square), source),
        converged=problem is None,
        message=problem or f"Converged in {len(fit.history)} iterations.",
        history=fit.history,
        alpha=fit.prior.alpha,
        exponent=fit.prior.exponent,
        noise_sd=fit.noise.variance**0.5 * fixed_sd,
        correlation_area=fit.noise.area,
        gain=gain * fixed_sd / moving_sd,
        offset=fixed_mean + fixed_sd * (offset - gain * moving_mean / moving_sd),
        grid=grid,
        source=same_kind(moving, source),
        target=same_kind(fixed, source),
        options=replace(options, progress=None),
        energy=fit.energy,
        state=fit.state,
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
    if not torch.allclose(as_square(as_rows(square)), square, atol=1e-6) or torch.linalg.det(square) < 1e-6:
        raise InputError("start must be an affine matrix with last row (0, ..., 0, 1) and a positive determinant.")
    return as_rows(square)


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
