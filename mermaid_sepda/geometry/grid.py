"""The voxel grid, and every change between index, unit and physical coordinates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..errors import InputError
from .arrays import as_tensor

Axes: TypeAlias = Sequence[NDArray[np.float64]]
"""Positions along each axis, which stand for their tensor product."""

DOUBLE = torch.empty(0, dtype=torch.float64, device="cpu")
MAX_VOXELS = 2**27
"""512 a side in 3D. One map of that size takes 1.5 GB."""
MAX_SIDE = 8192
"""Operators along an axis are dense matrices, of 0.5 GB each at this size."""
MIN_SIDE = 4
"""The support of a cubic spline."""


@dataclass(frozen=True, init=False)
class Grid:
    """Voxel centres at `index * step` in mermaid's units, where the longest side is 1.

    `spacing` is the physical voxel size: one number, one per axis, or None for 1.
    """

    shape: tuple[int, ...]
    spacing: tuple[float, ...]

    def __init__(self, shape: Sequence[int], spacing: ArrayLike | Tensor | None = None) -> None:
        sides = tuple(int(n) for n in shape)
        if len(sides) not in (2, 3):
            raise InputError(f"An image must be [X, Y] or [X, Y, Z], not of shape {sides}.")
        if min(sides) < MIN_SIDE:
            raise InputError(f"An image needs {MIN_SIDE} voxels along each axis, not {sides}: drop axes of length 1.")
        if max(sides) > MAX_SIDE or math.prod(sides) > MAX_VOXELS:
            raise InputError(
                f"An image of shape {sides} is past the limit of {MAX_SIDE} a side or {MAX_VOXELS} voxels."
            )
        sizes = as_tensor(1.0 if spacing is None else spacing, "spacing", DOUBLE).flatten().tolist()
        if len(sizes) not in (1, len(sides)) or not all(0 < h < math.inf for h in sizes):
            raise InputError(f"spacing must be 1 or {len(sides)} positive numbers, not {sizes}.")
        object.__setattr__(self, "shape", sides)
        object.__setattr__(self, "spacing", tuple(sizes * (len(sides) // len(sizes))))

    @property
    def dim(self) -> int:
        return len(self.shape)

    @cached_property
    def scale(self) -> float:
        """The physical length of one unit."""
        return max((n - 1) * h for n, h in zip(self.shape, self.spacing, strict=True))

    @cached_property
    def step(self) -> tuple[float, ...]:
        """The voxel size in units, which is what mermaid calls spacing."""
        return tuple(h / self.scale for h in self.spacing)

    @cached_property
    def extent(self) -> tuple[float, ...]:
        """The position of the last voxel."""
        return tuple((n - 1) * h for n, h in zip(self.shape, self.step, strict=True))

    @cached_property
    def period(self) -> tuple[float, ...]:
        """The length after which Fourier operators repeat."""
        return tuple(n * h for n, h in zip(self.shape, self.step, strict=True))

    @property
    def axes(self) -> list[NDArray[np.float64]]:
        """The voxel positions along each axis."""
        return [np.arange(n, dtype=np.float64) * h for n, h in zip(self.shape, self.step, strict=True)]

    def cells(self, counts: Sequence[int]) -> list[NDArray[np.float64]]:
        """The centres of `counts` equal cells that tile the image; the voxels themselves if `counts` is the shape."""
        return [(np.arange(m) + 0.5) * p / m - h / 2 for m, p, h in zip(counts, self.period, self.step, strict=True)]

    def identity(self, like: Tensor) -> Float[Tensor, "d *grid"]:
        """The identity map in units, with the dtype and device of `like`."""
        return mesh(self.axes, like)

    def to_index(self, field: Tensor) -> Tensor:
        """Positions or displacements `[..., d, *grid]`, from units to voxels."""
        return field / per_axis(self.step, field)

    def from_index(self, field: Tensor) -> Tensor:
        """Positions or displacements `[..., d, *grid]`, from voxels to units."""
        return field * per_axis(self.step, field)


def mesh(axes: Axes, like: Tensor) -> Float[Tensor, "d *grid"]:
    """The positions of a tensor-product grid."""
    return torch.stack(torch.meshgrid(*[torch.from_numpy(x).to(like) for x in axes], indexing="ij"))


def per_axis(values: Sequence[float], like: Tensor) -> Tensor:
    """One number for each axis, shaped to broadcast over a vector field."""
    return like.new_tensor(values).view(-1, *[1] * len(values))
