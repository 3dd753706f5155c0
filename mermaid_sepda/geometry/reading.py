"""Reads fields at landmarks, and label images through maps."""

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import grid_sample

from ..errors import InputError
from .arrays import Array, as_tensor
from .grid import Grid


def as_points(points: ArrayLike | Tensor, grid: Grid, like: Tensor) -> Float[Tensor, "n d"]:
    """Voxel indices, which must lie in the image."""
    index = as_tensor(points, "points", like)
    if index.dim() != 2 or index.shape[1] != grid.dim:
        raise InputError(f"points must be [n, {grid.dim}] voxel indices, not of shape {tuple(index.shape)}.")
    if ((index < -0.5) | (index > index.new_tensor(grid.shape) - 0.5)).any():
        raise InputError(f"points must be voxel indices inside the image, whose shape is {grid.shape}.")
    return index


def read_at(field: Float[Tensor, "c *grid"], points: Float[Tensor, "n d"]) -> Float[Tensor, "n c"]:
    """By linear interpolation, which keeps a covariance positive."""
    where = (2 * points / (points.new_tensor(field.shape[1:]) - 1) - 1).flip(1)
    where = where.view(*[1] * points.shape[1], *where.shape)
    return grid_sample(field[None], where, padding_mode="border", align_corners=True).view(len(field), -1).mT


def as_labels(labels: Array, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A label image, in its own dtype."""
    as_tensor(labels, "labels", shape=shape)
    if isinstance(labels, Tensor):
        return labels.to(device)
    array = np.asarray(labels)
    wide = np.int64 if array.dtype.kind == "u" and array.itemsize > 1 else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.array(array, wide, order="C")).to(device)


def nearest(image: Tensor, points: Float[Tensor, "d *grid"]) -> Tensor:
    """The voxels nearest to `points`, which are in voxel indices."""
    return image[tuple(x.round().long().clamp(0, n - 1) for x, n in zip(points, image.shape, strict=True))]
