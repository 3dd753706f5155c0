"""Reads fields at landmarks, and images and labels through maps. Outside an image there is no data."""

from functools import reduce
from itertools import product

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import grid_sample

from ..errors import InputError
from .arrays import Array, as_tensor
from .grid import Grid, mesh, per_axis
from .spline import Spline


def as_points(points: ArrayLike | Tensor, grid: Grid, like: Tensor, anywhere: bool = False) -> Float[Tensor, "n d"]:
    """Voxel indices, which must lie in the image unless they may lie `anywhere`."""
    index = as_tensor(points, "points", like)
    if index.dim() != 2 or index.shape[1] != grid.dim:
        raise InputError(f"points must be [n, {grid.dim}] voxel indices, not of shape {tuple(index.shape)}.")
    if not anywhere and ((index < -0.5) | (index > index.new_tensor(grid.shape) - 0.5)).any():
        raise InputError(f"points must be voxel indices inside the image, whose shape is {grid.shape}.")
    return index


def read_at(field: Float[Tensor, "c *grid"], points: Float[Tensor, "n d"]) -> Float[Tensor, "n c"]:
    """By linear interpolation, which keeps a covariance positive."""
    where = (2 * points / (points.new_tensor(field.shape[1:]) - 1) - 1).flip(1)
    where = where.view(*[1] * points.shape[1], *where.shape)
    return grid_sample(field[None], where, padding_mode="border", align_corners=True).view(len(field), -1).mT


def read_linearly(fields: Float[Tensor, "n c *nodes"], moves: Float[Tensor, "n d *nodes"]) -> Tensor:
    """At the nodes, each displaced by `moves` in steps between them. Fields are constant beyond the outer nodes."""
    nodes = moves.shape[2:]
    corners = mesh([np.linspace(-1.0, 1.0, m) for m in nodes], moves)
    where = torch.addcmul(corners, moves, per_axis([2 / (m - 1) for m in nodes], moves))
    return grid_sample(fields, where.flip(1).movedim(1, -1), padding_mode="border", align_corners=True)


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


def inside(shape: tuple[int, ...], points: Float[Tensor, "d *grid"]) -> Tensor:
    """Whether `points`, in voxel indices, lie in any voxel of an image of this `shape`."""
    return reduce(Tensor.logical_and_, ((x >= -0.5) & (x <= n - 0.5) for x, n in zip(points, shape, strict=True)))


def resampled(image: Tensor, points: Float[Tensor, "d *grid"], fill: float = 0.0) -> Tensor:
    """By cubic spline at `points` in voxel indices, and `fill` outside the image."""
    return torch.where(inside(image.shape, points), Spline(image)(points[None])[0], fill)


def voted(labels: Tensor, points: Float[Tensor, "d *grid"]) -> Tensor:
    """The label with the largest weight of linear interpolation, and 0 outside the image.

    That is ITK's `LabelImageGenericInterpolateImageFunction`. Its borders are smoother than the nearest voxel's.
    """
    low = points.flatten(1).floor()
    ends = [
        [(x + step).clamp_(0, n - 1).int() * stride for step in (0, 1)]
        for x, n, stride in zip(low, labels.shape, torch.empty(labels.shape, device="meta").stride(), strict=True)
    ]
    corners = [labels.flatten()[sum(parts[1:], parts[0])] for parts in product(*ends)]
    found, (mixed,) = corners[0], torch.stack([corner != corners[0] for corner in corners[1:]]).any(0).nonzero().T
    shares = [(1 - x, x) for x in points.flatten(1)[:, mixed] - low[:, mixed]]
    weights = torch.stack([torch.stack(parts).prod(0) for parts in product(*shares)])
    choices = torch.stack([corner[mixed] for corner in corners])
    votes = torch.stack([(weights * (choices == choice)).sum(0) for choice in choices])
    found[mixed] = choices.gather(0, votes.max(0, keepdim=True).indices)[0]
    return found.view(points.shape[1:]).masked_fill_(~inside(labels.shape, points), 0)
