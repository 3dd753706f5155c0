"""How well two label images agree: Dice's coefficient, and the distances between their surfaces."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage


def label_overlap(found: NDArray[Any], true: NDArray[Any], spacing: Sequence[float]) -> dict[str, NDArray[Any]]:
    """Columns `[k]` for each label but 0 of either image. Lengths are in the units of `spacing`.

    "dice" is 2 |A and B| / (|A| + |B|). A surface is a label's outermost voxels. From each voxel of either surface to
    the other surface, "mean_distance" is the mean and "hausdorff_95" the 95th percentile. Both are NaN for a label
    that one image lacks.
    """
    values = np.union1d(found[found != 0], true[true != 0])
    indices = [np.where(image != 0, np.searchsorted(values, image) + 1, 0) for image in (found, true)]
    rows = np.tile([0, np.nan, np.nan], (len(values), 1))
    for i, boxes in enumerate(zip(*(ndimage.find_objects(index, len(values)) for index in indices), strict=True)):
        if None in boxes:
            continue
        box = tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(*boxes, strict=True))
        one, other = (index[box] == i + 1 for index in indices)
        surfaces = [part & ~ndimage.binary_erosion(part) for part in (one, other)]
        gaps = np.concatenate([ndimage.distance_transform_edt(~a, spacing)[b] for a, b in (surfaces, surfaces[::-1])])
        rows[i] = 2 * (one & other).sum() / (one.sum() + other.sum()), gaps.mean(), np.quantile(gaps, 0.95)
    return {"label": values, **dict(zip(("dice", "mean_distance", "hausdorff_95"), rows.T, strict=True))}
