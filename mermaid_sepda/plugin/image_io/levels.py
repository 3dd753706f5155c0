"""An image's scale of intensity, by which the scans of a cohort are made comparable."""

from dataclasses import dataclass

import numpy as np

from ...errors import InputError
from ...geometry.grid import MIN_SIDE
from .scan import Scan

SAME_CONTRAST = 1.5  # within this factor, differences in gain are left to the estimators, which model them


def require_deformable(scan: Scan) -> None:
    if min(scan.data.shape) < MIN_SIDE:
        raise InputError(f"{scan.name} has fewer than {MIN_SIDE} voxels along one axis, too few to deform.")
    if scan.data.min() == scan.data.max():
        raise InputError(f"{scan.name} is constant, so it shows no deformation.")


@dataclass(frozen=True)
class Levels:
    """An image's dark level, and how far its bright part stands above it. Neither depends much on its shape."""

    floor: float
    contrast: float

    @classmethod
    def of(cls, scan: Scan) -> "Levels":
        require_deformable(scan)
        bright = scan.data > scan.data.mean(dtype=np.float64)
        floor = float(np.quantile(scan.data[~bright], 0.01))
        heights = scan.data[scan.data > floor] - floor
        contrast = heights.mean(dtype=np.float64)
        for _ in range(6):  # towards the mean of what exceeds half that mean, which no amount of background changes
            heights = heights[heights > np.float32(contrast / 2)]
            contrast = heights.mean(dtype=np.float64)
        return cls(floor, float(contrast))

    def near(self, other: "Levels") -> bool:
        ratio, shift = self.contrast / other.contrast, abs(self.floor - other.floor) / other.contrast
        return 1 / SAME_CONTRAST < ratio < SAME_CONTRAST and shift < SAME_CONTRAST - 1
