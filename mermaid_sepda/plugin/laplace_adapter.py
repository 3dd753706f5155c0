"""`posterior` for the result of `register`, or for a finished mermaid shooting registration."""

import copy
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import interpolate

from ..dynamics.characteristics import Characteristics
from ..errors import ConvergenceError, InputError
from ..geometry.arrays import as_tensor
from ..geometry.grid import Grid
from ..geometry.jacobian import jacobian_determinant
from ..geometry.kernel import Kernel
from ..geometry.pyramid import Level
from ..registration.affine import moved
from ..registration.modes import Modes, Synthesis
from ..registration.problem import Images
from ..registration.register import Registration, register
from ..registration.squared_differences import unexplained
from ..uncertainty import posterior as laplace
from .patches import innermost
from .quiet import quiet
from .smoothers import create_smoother, kernel_of

MODELS = (
    "epdiff_laplace",
    "lddmm_shooting_map",
    "lddmm_shooting_image",
    "lddmm_shooting_scalar_momentum_map",
    "lddmm_shooting_scalar_momentum_image",
)
LEAST_PROGRESS = 0.35  # of the mismatch that a converged fit removes
AFFINE_TOLERANCE = 0.05  # voxels


def posterior(
    match: Any, *, index: int | None = None, spacing: ArrayLike | None = None, **options: Any
) -> laplace.Posterior:
    """The Laplace posterior of a `Registration`, or of a finished `RegisterImagePair` or mermaid optimizer.

    For mermaid's own LDDMM models the result is centred on mermaid's map, and its covariance includes the distance
    from there to the nearest optimum. `index` picks a pair from a batch. Physical units are those of the spacing
    that mermaid was given, unless `spacing` says how large the voxels really are. `options` are `tolerance`, `seed`
    and `progress`, as for `uncertainty.posterior.posterior`.
    """
    if isinstance(match, Registration):
        if index is not None or spacing is not None:
            raise InputError("index and spacing apply to mermaid's registrations; give spacing to register instead.")
        return laplace.posterior(match, **options)
    optimizer = _finished(match)
    pairs = image_pairs(optimizer.ISource, optimizer.ITarget, optimizer.model.nrOfImages)
    if not ((index is None and len(pairs) == 1) or (isinstance(index, Integral) and 0 <= index < len(pairs))):
        raise InputError(
            f"This registration holds {len(pairs)} pairs: pick one with index, from 0 to {len(pairs) - 1}."
        )
    index, grid = index or 0, Grid(pairs[0][0].shape, optimizer.spacing)
    physical = grid if spacing is None else Grid(grid.shape, spacing)
    if not np.allclose(physical.step, grid.step, rtol=1e-3):
        raise InputError(f"spacing {physical.spacing} is not in proportion to the registration's, {grid.spacing}.")
    if hasattr(optimizer.model, "matches"):
        if not optimizer.model.is_solved:
            raise ConvergenceError("The parameters of epdiff_laplace have changed since it was solved: run it again.")
        fitted, around = optimizer.model.matches[index], None
    else:
        fitted, around = _refitted(optimizer, index, *pairs[index], grid)
    return laplace.posterior(replace(fitted, grid=physical), around=around, **options)


def image_pairs(sources: Tensor, targets: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
    """The images of mermaid's `[pair, channel, *grid]` tensors."""
    if sources.shape != targets.shape or sources.shape[:2] != (count, 1):
        raise InputError(
            f"The posterior needs one channel, and one target for each source: the sources have shape "
            f"{tuple(sources.shape)} and the targets {tuple(targets.shape)}."
        )
    return list(zip(sources[:, 0].detach(), targets[:, 0].detach(), strict=True))


def mermaid_kernel(grid: Grid, params: Any) -> Kernel:
    """The smoother that a `ParameterDict` names, as mermaid builds it for this grid's own spacing."""
    return kernel_of(create_smoother(grid.shape, grid.spacing, params))


def initial_affine(initial_map: Tensor, grid: Grid) -> Tensor:
    """The matrix, in units, of a map that mermaid was told to start from."""
    points = as_tensor(initial_map, "The initial map", shape=(grid.dim, *grid.shape)).detach().double() / grid.scale
    ones = torch.ones_like(points[:1])
    old, new = (torch.cat([x, ones]).flatten(1) for x in (grid.identity(points), points))
    matrix = torch.linalg.solve(old @ old.mT, old @ new.mT).mT
    if (matrix @ old - new).abs().max() > AFFINE_TOLERANCE * min(grid.step):
        raise InputError("The initial map is not affine. Warp the source by it first, and register the result.")
    matrix[-1] = torch.eye(grid.dim + 1)[-1]
    return matrix.to(initial_map)


def _finished(pair: Any) -> Any:
    """The single-scale optimizer that ran last."""
    holder = innermost(pair)
    if getattr(holder, "rec_energy", None) is None:
        raise InputError(
            f"posterior takes the result of register or a finished mermaid registration, not {pair!r:.60}."
        )
    name = holder.params.ext["model"]["registration_model"]["type"]
    if name not in MODELS:
        raise InputError(f'"{name}" has no posterior. The models that have one are {", ".join(MODELS)}.')
    return holder


def _refitted(optimizer: Any, index: int, source: Tensor, target: Tensor, grid: Grid) -> tuple[Registration, Tensor]:
    """The optimum nearest to mermaid's result, and mermaid's map in units."""
    with quiet():
        kernel = mermaid_kernel(grid, copy.deepcopy(optimizer.model.params))
    momentum = _momentum(optimizer.model, index, source, grid)
    if not momentum.isfinite().all():
        raise ConvergenceError("mermaid's registration ended in NaN, so it has no posterior.")
    start = None if optimizer.map0_external is None else initial_affine(optimizer.map0_external[index], grid)
    if optimizer.useMap:
        theirs = _at_voxels(optimizer.get_map()[index], grid) / grid.scale
    else:
        modes = Modes(grid, kernel)
        band = Synthesis.of(modes, len(modes), momentum, oversampling=2).band
        shot = Characteristics(band, band.restrict(momentum)).displacement(band.nodes)
        theirs = grid.identity(shot) + band.prolong(shot)
    if not jacobian_determinant(theirs, grid).min() > 0:
        raise ConvergenceError(
            "mermaid's map folds, so it has no posterior: regularise it more, or use epdiff_laplace."
        )
    fitted = register(source, target, grid.spacing, kernel=kernel, affine=False, momentum=momentum, start=start)

    images, positions = Images.at(Level.tiling(grid), source[None], target[None]), grid.identity(source)
    maps = positions if start is None else moved(start, positions, grid.dim), theirs, torch.as_tensor(fitted.map)
    before, now, best = (float(unexplained(images.source(x[None]), images.target, images.weight)) for x in maps)
    if now - best > max((1 - LEAST_PROGRESS) * (before - best), 0.1 * best, 1e-6):
        raise ConvergenceError(
            f"mermaid's registration has not converged, so it has no posterior: it leaves {now / best:.1f} times the "
            "mismatch of the nearest optimum. Run more iterations, or use epdiff_laplace."
        )
    return fitted, theirs


def _momentum(model: Any, index: int, source: Tensor, grid: Grid) -> Tensor:
    """The vector momentum at the voxels, in units."""
    if hasattr(model, "m"):
        return _at_voxels(model.m[index], grid) / grid.scale
    slopes = torch.stack(torch.gradient(source, spacing=list(grid.spacing)))
    return _at_voxels(model.lam[index], grid) * slopes / grid.scale


def _at_voxels(field: Tensor, grid: Grid) -> Tensor:
    """A field on one of mermaid's coarser grids, which share the image's first and last voxel."""
    mode = "bilinear" if grid.dim == 2 else "trilinear"
    return interpolate(field.detach()[None], grid.shape, mode=mode, align_corners=True)[0]
