"""Registers two images: an affine part, and a stationary flow or a geodesic."""

import math
from collections.abc import Callable
from numbers import Integral, Real

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..dynamics.inputs import positive
from ..errors import ConvergenceError, InputError
from ..geometry.arrays import Array, as_image, as_tensor, same_kind
from ..geometry.grid import Grid
from ..geometry.kernel import GaussianKernel, Kernel
from ..geometry.reading import resampled
from ..parallel import torch_has_the_cores
from .affine import Motion, moved
from .deformation import Waves
from .likelihood import Comparison, Likelihood
from .matern import Matern
from .modes import Modes
from .pair import Pair
from .result import Registration as Registration
from .schedule import Model, solve_pair
from .similarities import likelihood_of, name_of
from .spectrum import KernelSpectrum, Spectrum
from .stage import SOLVERS, Run
from .stationary import Cosines

TRANSFORMS = ("auto", "rigid", "affine", "stationary", "geodesic")
LEAST_MASK = 64
"""Voxels. Fewer cannot give both a noise level and an affine part."""


@torch_has_the_cores()
def register(
    source: Array,
    target: Array,
    spacing: ArrayLike | Tensor | None = None,
    mask: Array | None = None,
    *,
    source_mask: Array | None = None,
    similarity: str | Likelihood = "auto",
    transform: str = "auto",
    kernel: Kernel | None = None,
    alpha: float | None = None,
    noise_sd: float | None = None,
    spectrum: Spectrum | None = None,
    affine: bool = True,
    solver: str = "lbfgs",
    iterations: int = 1000,
    tolerance: float = 0.004,
    momentum: Array | None = None,
    start: ArrayLike | Tensor | None = None,
    progress: Callable[[float], None] | None = None,
) -> Registration:
    """The most probable map from `target` positions to `source` positions. Both images lie on one grid.

    It minimises -log p(target | source(map)) - log p(velocity), with both laws fitted to the pair.

    Args:
        source: The moving image, `[X, Y]` or `[X, Y, Z]`.
        target: The fixed image, of the same shape.
        spacing: The physical voxel size: one number, or one for each axis.
        mask: Only the target's voxels where this is not zero count.
        source_mask: The same for the source.
        similarity: The likelihood: "auto", "ssd", "robust", "lncc", "mi", "multimodal", or a `Likelihood`.
        transform: "rigid", "affine", "stationary" or "geodesic". "auto" is a geodesic if `kernel`, `alpha` or
            `momentum` is given or `affine` is off, and otherwise a stationary flow.
        kernel: K, which turns a geodesic's momentum into velocity; mermaid's default smoother unless given.
        alpha: The weight of a geodesic's energy, alpha / 2 <m, K m>; estimated unless given.
        noise_sd: Of white noise in the target's intensities, under squared differences; estimated unless given.
        spectrum: A prior of the velocity in place of the fitted one.
        affine: Whether a deformation has an affine part.
        solver: "lbfgs" or "gauss_newton".
        iterations: The most steps, over all pyramid levels.
        tolerance: It stops when a step gains under this many nats for each effective degree of freedom.
        momentum: `[d, *grid]` in units, to start from in place of the coarse levels.
        start: A matrix like `Registration.affine`, in place of the search for one. Without `affine` it stays.
        progress: Called now and then with a rough share of the work that is done.

    Returns:
        Maps `[d, *grid]` in units, the warped source, the fitted prior and noise, and the verdict of the checks.

    Raises:
        ConvergenceError: If the images do not correspond, or no map without folds was found.
    """
    moving = as_image(source, "source").detach()
    fixed = as_image(target, "target", moving, moving.shape).detach()
    grid = Grid(moving.shape, spacing)
    known, counted = _mask(source_mask, "source_mask", fixed), _mask(mask, "mask", fixed)
    push = None if momentum is None else as_tensor(momentum, "momentum", fixed, (grid.dim, *grid.shape)).detach()
    _check(alpha, noise_sd, solver, iterations)
    if not isinstance(spectrum, Spectrum | None):
        raise InputError(f"spectrum must be a Spectrum, not {type(spectrum).__name__}.")
    if alpha is not None and spectrum is not None:
        raise InputError("alpha does not go with a spectrum: they replace each other.")
    kind = _kind(transform, affine, {"kernel": kernel, "alpha": alpha, "momentum": momentum})
    (moving_mean, moving_sd), (fixed_mean, fixed_sd) = (
        _standard(moving, known, "source"),
        _standard(fixed, counted, "target"),
    )

    pair = Pair(grid, (moving - moving_mean) / moving_sd, (fixed - fixed_mean) / fixed_sd, known, counted)
    modes: Waves = (
        Modes(grid, kernel or GaussianKernel()) if kind == "geodesic" else Cosines(grid, kind != "stationary")
    )
    prior = spectrum or (KernelSpectrum.first(modes, alpha) if isinstance(modes, Modes) else Matern.bending(modes))
    motion: Motion = "rigid" if kind == "rigid" else "affine" if affine else "none"
    likelihood = likelihood_of(similarity, noise_sd and noise_sd / fixed_sd)
    model = Model(motion, modes, likelihood, prior, None if start is None else _affine_start(start, fixed), push)
    run = Run(solver, iterations, positive(tolerance, "tolerance"), progress)
    found, checks = solve_pair(pair, model, run)

    stage, failure = found.stage, found.failure or checks.failure
    square = stage.deformation.matrix(stage.unknowns)
    if not torch.linalg.det(square) > 0:
        raise ConvergenceError("The best alignment is a mirror image: check the images' orientation, or give a start.")
    forward = moved(square, found.landed, grid.dim)
    gain, offset = _straight_line(stage.state.comparison)
    variance, area = stage.likelihood.noise
    given = {"prior": alpha or spectrum, "noise": noise_sd}
    if progress:
        progress(1.0)
    return Registration(
        warped=same_kind(resampled(moving, grid.to_index(forward)), source),
        map=same_kind(forward, source),
        affine=same_kind(square, source),
        jacobian=same_kind(found.determinant * torch.linalg.det(square), source),
        converged=failure is None,
        message=failure or f"Converged in {len(run.history)} iterations.",
        history=run.history,
        kind=kind,
        similarity=name_of(stage.likelihood),
        likeness=checks.likeness,
        round_trip=checks.round_trip * grid.scale,
        alpha=getattr(stage.spectrum, "alpha", 1.0) / stage.spread,
        exponent=getattr(stage.spectrum, "exponent", 1.0),
        length=getattr(stage.spectrum, "length", None),
        noise_sd=variance**0.5 * fixed_sd,
        correlation_area=area,
        gain=gain * fixed_sd / moving_sd,
        offset=fixed_mean + fixed_sd * (offset - gain * moving_mean / moving_sd),
        grid=grid,
        source=same_kind(moving, source),
        target=same_kind(fixed, source),
        stage=stage,
        pair=pair,
        given=frozenset(name for name, value in given.items() if value is not None),
    )


def _kind(transform: str, affine: bool, of_geodesic: dict[str, object]) -> str:
    given = [name for name, value in of_geodesic.items() if value is not None]
    if transform not in TRANSFORMS:
        raise InputError(f"transform must be one of {', '.join(TRANSFORMS)}, not {transform!r}.")
    if transform == "auto":
        return "geodesic" if given or not affine else "stationary"
    if given and transform != "geodesic":
        raise InputError(f'{given[0]} belongs to a geodesic, so it does not go with transform="{transform}".')
    if not affine and transform in ("rigid", "affine"):
        raise InputError(f'transform="{transform}" leaves nothing to fit without the affine part.')
    return transform


def _mask(value: Array | None, name: str, like: Tensor) -> Tensor | None:
    """1 where it is not zero, or None if that is everywhere."""
    if value is None or (mask := as_tensor(value, name, like, like.shape) != 0).all():
        return None
    if not mask.any():
        raise InputError(f"{name} is empty.")
    if mask.sum() < LEAST_MASK:
        raise InputError(f"{name} keeps {int(mask.sum())} voxels, but a registration needs {LEAST_MASK}.")
    return mask.to(like)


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


def _straight_line(at: Comparison) -> tuple[float, float]:
    """The gain and offset that take the warped source closest to the target."""
    weight = at.weight / at.weight.sum()
    x, y = (float((image * weight).sum()) for image in (at.warped, at.target))
    lever = (at.warped - x).mul_(weight)
    gain = float((lever * (at.target - y)).sum() / (lever * (at.warped - x)).sum().clamp_min(1e-30))
    return gain, y - gain * x


def _standard(image: Tensor, mask: Tensor | None, name: str) -> tuple[float, float]:
    sd, mean = torch.std_mean((image if mask is None else image[mask > 0]).double())
    if not sd > 0:
        raise InputError(f"{name} is constant within the mask, so it shows no deformation.")
    return float(mean), float(sd)
