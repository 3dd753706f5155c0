"""Moves and resizes radial profiles to raise the likelihood, then merges and drops those that are left over."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.ndimage import binary_fill_holes
from scipy.spatial import KDTree
from torch import Tensor

from ..dynamics.flow import Model
from ..geometry.basis import Basis
from ..geometry.grid import Grid
from ..noise.families import GaussianNoise, RadialNoise
from ..noise.lattices import hexagonal_lattice
from ..solvers.bounded import scipy_lbfgs
from .design import Design, VarianceStructure, carry, still_columns
from .marginal import Parameters
from .mixed import ROUGHLY, MixedModel
from .observations import Observations

ROUNDS, ITERATIONS = 5, 80
"""Bounds on the rounds of merging, and on the steps within each."""
FIRST_PROFILES = 32
"""Of a lattice to start from. Learning merges profiles but makes none."""
MOST_ALONG, LEAST_PITCH = 12, 3
"""Profiles along a side, which bounds them for a thin shape; and voxels between them, which the basis can hold."""
SAME_PLACE, SAME_WIDTH = 0.7, 0.6
"""Profiles this many widths apart, or with this ratio of widths, correlate by 0.88 in 2D. Nearer ones are one."""
MINOR_SHARE = 0.08
"""A profile with less of the variance around it only mends the others' errors."""
UNSEEN_SHARE = 0.004
"""Of the most visible profile's variance, as the images show it."""


def first_lattice(region: Tensor, grid: Grid) -> GaussianNoise:
    """Gaussians, close-packed over `region`, each half as wide as they are apart."""
    inside = np.argwhere(binary_fill_holes(region.cpu().numpy())) * grid.step
    low, sides = inside.min(0), np.ptp(inside, axis=0) + min(grid.step)
    pitch = max(
        (len(inside) * np.prod(grid.step) / FIRST_PROFILES) ** (1 / grid.dim),
        sides.max() / MOST_ALONG,
        LEAST_PITCH * min(grid.step),
    )
    centres = low + hexagonal_lattice(float(pitch), sides.tolist(), margin=0.0)
    distances = KDTree(inside[:: 1 + len(inside) // 50_000]).query(centres)[0]
    return GaussianNoise(centres[distances <= max(pitch / 2, distances.min())], pitch / 2)


def learn_layout(
    model: Model, groups: Sequence[Observations], basis: Basis, pose: Tensor, learn: Collection[str]
) -> RadialNoise:
    """`learn` holds "centres", "width" or both. With both, each profile gets a width of its own."""
    noise = model.noise
    assert isinstance(noise, RadialNoise)
    width = np.asarray(torch.as_tensor(noise.width).detach().cpu(), float)
    centres = np.asarray(torch.as_tensor(noise.centres).detach().cpu(), float)
    noise = replace(
        noise, centres=centres, width=width * np.ones(len(centres)) if len(learn) == 2 else width, amplitudes=None
    )
    for done in range(ROUNDS):
        moved = _improve(replace(model, noise=noise), groups, basis, pose, learn)
        noise = _tidied(moved) if "centres" in learn else moved
        if done and len(noise.centres) == len(moved.centres):
            break
    return noise.with_amplitudes(None)


def _improve(
    model: Model, groups: Sequence[Observations], basis: Basis, pose: Tensor, learn: Collection[str]
) -> RadialNoise:
    """What the drift adds to each column is held fixed while the profiles move."""
    noise = model.noise
    assert isinstance(noise, RadialNoise)
    design = carry(model, basis).design(VarianceStructure(basis.grid.dim), pose)
    carried, mixed = design.stacked - still_columns(noise, basis), MixedModel(groups, design)
    start = mixed.maximise(tolerance=ROUGHLY).parameters
    typical, remainder = start.fields.mean().clamp_min(1e-12), mixed.first_guess().remainder
    width, centres = (
        torch.as_tensor(x, dtype=typical.dtype, device=typical.device) for x in (noise.width, noise.centres)
    )
    unit = float(width.mean())

    def unpack(x: Tensor) -> tuple[RadialNoise, Design, Parameters]:
        shifts, growth, amplitudes, nuisance = x.split([centres.numel(), width.numel(), len(centres), 2])
        layout = replace(
            noise, centres=centres + unit * shifts.view_as(centres), width=width * growth.view_as(width).exp()
        )
        parameters = Parameters(typical * amplitudes.square(), start.pose, *nuisance.exp().split(1))
        return layout, replace(design, stacked=carried + still_columns(layout, basis)), parameters

    def objective(x: Tensor) -> Tensor:
        _, moved, parameters = unpack(x)
        return MixedModel(groups, moved)(parameters) / mixed.count

    low, high = np.array(basis.bounds).T
    shifts = (
        np.stack([np.minimum(low - noise.centres, 0), np.maximum(high - noise.centres, 0)], -1).reshape(-1, 2) / unit
    )
    lengths = np.atleast_1d(noise.width) * noise.GAUSSIAN_WIDTH
    growth = np.log(np.stack([np.minimum(basis.pitch / lengths, 1), np.maximum(1 / lengths, 1)], -1))
    nuisance = torch.cat([torch.maximum(start.remainder, remainder), start.noise + 0.1]).log().tolist()
    bounds = [*shifts * ("centres" in learn), *growth * ("width" in learn), *[(0, None)] * len(centres)]
    # An amplitude of zero has no gradient, so each starts at a tenth of the typical one or more.
    first = np.concatenate(
        [np.zeros(len(shifts) + len(growth)), (start.fields / typical + 0.01).sqrt().cpu(), nuisance]
    )
    bounds += [(float(remainder.log()), nuisance[0] + 10), (-10, nuisance[1] + 10)]
    layout, moved, best = unpack(scipy_lbfgs(objective, torch.from_numpy(first).to(typical), ITERATIONS, 1e-6, bounds))
    pairs = zip(mixed.groups, MixedModel(groups, moved).effects, strict=True)
    shown = torch.stack([g.evenness.square() @ f[:, : len(design.owners)].square() for g, f in pairs]).sum(0)
    seen = best.fields * shown.view(len(centres), -1).sum(1)
    amplitudes = best.fields.sqrt() * (seen >= UNSEEN_SHARE * seen.max())
    return type(noise)(layout.centres.cpu().numpy(), layout.width.cpu().numpy(), amplitudes.cpu().numpy())


def _tidied(noise: RadialNoise) -> RadialNoise:
    centres, variances = noise.centres.copy(), noise.amplitudes**2 + 1e-30
    widths = noise.width * np.ones(len(centres))
    kept: list[int] = []
    for i in np.argsort(-variances):
        for j in kept:
            near = np.linalg.norm(centres[i] - centres[j]) < SAME_PLACE * noise.GAUSSIAN_WIDTH * widths[j]
            if near and SAME_WIDTH < widths[i] / widths[j] < 1 / SAME_WIDTH:
                share = variances[i] / (variances[i] + variances[j])
                centres[j] += share * (centres[i] - centres[j])
                widths[j] += share * (widths[i] - widths[j])
                variances[j] += variances[i]
                break
        else:
            kept.append(int(i))
    kept.sort()
    centres, widths, variances = centres[kept], widths[kept], variances[kept]
    squared = np.linalg.norm(centres[:, None] - centres, axis=2) ** 2 / (3 * widths) ** 2
    local = noise.bump(torch.from_numpy(squared)).numpy() ** 2 * variances
    used = (local.diagonal() >= MINOR_SHARE * local.max(1)) & (variances > 1e-6 * variances.max())
    return type(noise)(centres[used], widths[used] if np.ndim(noise.width) else noise.width)
