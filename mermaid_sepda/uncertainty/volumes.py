"""The volumes of warped labels, with intervals by the delta method.

An error e of the map moves a label's border in the target by -(D map)^-1 e. So its volume changes by the sum over the
voxels of gradient(label) . (D map)^-1 e, whose variance costs one adjoint product.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from scipy.special import stdtrit
from torch import Tensor

from .map_error import MapError

DEGREES = 6
"""Of Student's t for the intervals, since the error's variance is itself estimated from a few patches of border."""


def label_volumes(error: MapError, source: Tensor, warped: Tensor, level: float) -> dict[str, NDArray[Any]]:
    """Columns for each label of `source` but 0, in physical units. `warped` are the labels on the target's grid."""
    grid, (values, counts) = error.grid, source[source != 0].unique(return_counts=True)
    index = torch.where(warped != 0, torch.searchsorted(values, warped.contiguous()) + 1, 0)
    voxels, variances = np.zeros((2, len(values)))
    for i, tight in enumerate(ndimage.find_objects(index.cpu().numpy(), len(values))):
        if tight is not None:
            box = tuple(slice(max(0, part.start - 2), part.stop + 2) for part in tight)
            label = (index[box] == i + 1).to(error.centre)
            normals = torch.stack(torch.gradient(label, spacing=list(grid.step)), -1)
            border = normals.any(-1)
            slopes = torch.gradient(
                error.centre[slice(None), *box], spacing=list(grid.step), dim=list(range(1, grid.dim + 1))
            )
            forces = torch.zeros_like(normals)
            forces[border] = torch.linalg.solve(torch.stack(slopes).movedim((0, 1), (-2, -1))[border], normals[border])
            # Counting voxels rounds the border in each of those that it crosses, which are half of these.
            voxels[i], variances[i] = (
                label.sum(),
                error.variance_of(forces.movedim(-1, 0), box) + int(border.sum()) / 24,
            )
    voxel, sd = math.prod(grid.spacing), np.sqrt(variances)
    reach = stdtrit(DEGREES, (1 + level) / 2) * sd
    return {
        "label": values.cpu().numpy(),
        "source_volume": counts.cpu().numpy() * voxel,
        "volume": voxels * voxel,
        "sd": sd * voxel,
        "low": (voxels - reach).clip(0) * voxel,
        "high": (voxels + reach) * voxel,
    }
