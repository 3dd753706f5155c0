"""Chooses a noise layout: Gaussian lattices over the foreground, judged on held-out subjects.

Real anatomy varies on many scales at once, and bumps of one width can make only one. So a candidate is a fine lattice
with ever coarser ones above it; the fit leaves at zero those that it has no use for.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy.ndimage import binary_fill_holes
from scipy.spatial import KDTree
from torch import Tensor

from ..errors import InputError
from ..noise.families import GaussianNoise
from ..noise.lattices import hexagonal_lattice
from .basis import Basis
from .design import Freedom, still_design
from .evidence import Evidence, split
from .likelihood import Likelihood

LEAST_IMAGES = 6
FINEST_WIDTH = 0.9
"""In gaps between the basis's knots."""
WIDTH_STEP = 1.35
LEVEL_STEP = 1.8
PITCHES = (1.6, 2.0, 2.5)
COARSE_PITCH = 1.4
"""In widths. The coarser lattices have few profiles, so they can afford to be dense."""
MOST_PROFILES = 450
MOST_LEARNED = 48


def choose_layout(groups: Sequence[Evidence], basis: Basis, region: Tensor, single: bool = False) -> GaussianNoise:
    """Widens the finest lattice while the held-out likelihood improves, then tries other densities.

    `single` asks for one lattice of few profiles, as a start for learning centres and widths.
    """
    if sum(len(group.subjects) for group in groups) < LEAST_IMAGES:
        raise InputError(f"Too few images to choose a noise layout: give noise, or at least {LEAST_IMAGES} images.")
    training, held_out = split(groups)
    inside = np.argwhere(binary_fill_holes(region.cpu().numpy())) * basis.grid.step
    inside = inside[:: 1 + len(inside) // 50_000]
    freedom = Freedom(basis.grid.dim)

    @cache
    def layout(size: int, pitch: float) -> GaussianNoise:
        return lattices(inside, FINEST_WIDTH * basis.pitch * WIDTH_STEP**size, pitch, single)

    @cache
    def score(size: int, pitch: float) -> float:
        if len(layout(size, pitch).centres) > (MOST_LEARNED if single else MOST_PROFILES):
            return math.inf
        design = still_design(layout(size, pitch), basis, freedom)
        return float(Likelihood(held_out, design)(Likelihood(training, design).maximise(tolerance=0.1)))

    size, usual = 0, PITCHES[1]
    while len(layout(size, usual).centres) > 4 and score(size + 1, usual) <= score(size, usual):
        size += 1
    return layout(size, min(PITCHES, key=lambda pitch: score(size, pitch)))


def lattices(inside: np.ndarray, finest: float, pitch: float, single: bool) -> GaussianNoise:
    """Close-packed lattices near the points `inside`, from width `finest` up to one bump that covers them all."""
    low, sides, tree = inside.min(0), np.ptp(inside, axis=0) + 1e-6, KDTree(inside)
    centres, widths, width = [], [], finest
    while width < sides.max() / 2:
        level = low + hexagonal_lattice(pitch * width, sides.tolist(), margin=-0.3 * pitch * width)
        centres.append(level[tree.query(level)[0] < 0.45 * pitch * width])
        widths.append(np.full(len(centres[-1]), width))
        if single and len(centres[0]):
            return GaussianNoise(centres[0], width)
        width, pitch = width * LEVEL_STEP, COARSE_PITCH
    return GaussianNoise(np.concatenate([*centres, [low + sides / 2]]), np.concatenate([*widths, [width]]))
