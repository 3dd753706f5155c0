"""Voxels without data, which are NaN."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

AIR, THINNEST_AIR, PADDING = -1000.0, -1150.0, -1400.0
"""In Hounsfield units. Scanners pad with -1500, -2000, -2048, -3024 or less."""


def without_padding(images: Tensor) -> Tensor:
    """Images `[n, *grid]` with NaN where a CT scanner has padded them: with one value well below that of air."""
    if (least := images.amin()) >= PADDING or (least.isnan() and images.nan_to_num(0.0).amin() >= PADDING):
        return images
    flat = images.flatten(1)
    lowest = flat.nan_to_num(0.0).amin(1, keepdim=True)
    plateau, below_air = (flat == lowest).sum(1, keepdim=True), (flat < THINNEST_AIR).sum(1, keepdim=True)
    padded = (lowest < PADDING) & (plateau > 0.005 * flat.shape[1]) & (2 * plateau > below_air)
    padded &= ((flat - AIR).abs() < AIR - THINNEST_AIR).sum(1, keepdim=True) > 0.005 * flat.shape[1]
    return flat.masked_fill(padded & (flat < THINNEST_AIR), torch.nan).view_as(images) if padded.any() else images


def filled(image: Tensor) -> Tensor:
    """With each NaN replaced by the nearest value."""
    if not (gaps := image.isnan()).any():
        return image
    nearest = ndimage.distance_transform_edt(gaps.cpu().numpy(), return_distances=False, return_indices=True)
    return image[tuple(torch.from_numpy(np.asarray(nearest, np.int64)).to(image.device))]
