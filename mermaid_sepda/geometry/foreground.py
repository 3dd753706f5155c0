"""Where an image shows anatomy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

DARK = 0.15
"""Of the tissue's height over the darkest level. Anything darker that reaches the border is background."""
FILLED = 0.85
"""Anatomy that fills more of the image is a crop from within the body, which has no background."""


def foreground(image: NDArray[Any], mask: NDArray[np.bool_] | None = None) -> NDArray[np.bool_]:
    """All of the `mask` that is not dark background around the anatomy."""
    inside = np.ones(image.shape, bool) if mask is None else mask
    heights = ndimage.gaussian_filter(image.astype(np.float32), 0.8)  # specks of noise are not anatomy
    heights -= np.quantile(heights[inside], 0.01)
    level = np.square(heights[inside]).sum() / heights[inside].sum().clip(1e-30)
    anatomy = np.asarray(ndimage.binary_fill_holes(heights > DARK * level) & inside)
    return anatomy if 0 < anatomy.sum() <= FILLED * inside.sum() else inside
