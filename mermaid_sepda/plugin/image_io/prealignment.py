"""Takes out how a subject happened to lie in the scanner, which would otherwise pass for anatomical variation."""

import numpy as np
import torch
from numpy.typing import NDArray

from ...geometry.grid import Grid
from ...geometry.pyramid import Level
from ...registration.alignment import align, search
from ...registration.problem import Images
from ...registration.squared_differences import SquaredDifferences
from .placement import Placement

ROUNDS = ((12, 24), (24, 48))
"""Cells along the longest side. Between rounds the image is placed anew, which brings in what lay outside."""


def prealigned(start: Placement, image: NDArray[np.float32], reference: NDArray[np.float32], rigid: bool) -> Placement:
    """`start`, followed by the rigid or affine motion under which `image` correlates best with `reference`."""
    placement, grid = start, Grid(start.common.shape, start.common.spacing)
    step = np.array(grid.step)
    for resolutions in ROUNDS:
        arrays = placement.image(image), reference, placement.covered()
        source, target, mask = (torch.from_numpy(array).float()[None] for array in arrays)
        levels = [
            Images.at(Level.tiling(grid, r), source / source.std(), target / target.std(), mask) for r in resolutions
        ]
        motion = search(levels[0])
        for images in levels:
            motion = align(images, motion, "rigid" if rigid else "affine", SquaredDifferences(), tolerance=1e-3)
        matrix = motion[0, :-1].double().numpy() / step[:, None]
        placement = Placement(
            start.own, start.common, placement.matrix @ (matrix[:, :-1] * step), placement(matrix[:, -1])
        )
    return placement
