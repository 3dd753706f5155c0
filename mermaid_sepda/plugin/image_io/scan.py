"""An image, and where its voxels stand in the world."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...geometry.grid import Grid

Floats: TypeAlias = NDArray[np.floating[Any]]

AXES = ("slice", "row", "col")
"""What tables and figures call the array axes."""
ENOUGH_VOXELS = 2**21


@dataclass(frozen=True, eq=False)
class Geometry:
    """A file's grid in ITK's world: x to the left, y to the back, z up. A 2D file lies in the plane z = 0."""

    size: tuple[int, ...]  # with the axes of length 1 that the file has
    origin: Floats  # [3], the centre of the first voxel
    steps: Floats  # [3, len(size)], the step along each array axis
    placed: bool = True  # False for a plain picture, which says nothing of where it stands
    declared: bool = False  # True if the file states that its lengths are physical ones

    @classmethod
    def of(cls, shape: tuple[int, ...], spacing: Any = 1.0) -> Self:
        """For an array that has no header: axis-aligned, with `spacing` in array-axis order."""
        return cls(tuple(shape), np.zeros(3), np.eye(3)[:, len(shape) - 1 :: -1] * spacing)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(n for n in self.size if n > 1)

    @cached_property
    def basis(self) -> Floats:
        """`[3, d]`, the steps along the axes of `shape`."""
        return self.steps[:, np.array(self.size) > 1]

    @cached_property
    def spacing(self) -> Floats:
        return np.asarray(np.linalg.norm(self.basis, axis=0))

    @cached_property
    def directions(self) -> Floats:
        return self.basis / self.spacing

    @property
    def world_axes(self) -> list[int]:
        """Those of x, y and z that the image extends along: all but the one that a slice is perpendicular to."""
        return [axis for axis in range(3) if abs(self.directions[axis]).max() > 1e-6]

    @property
    def grid(self) -> Grid:
        return Grid(self.shape, self.spacing)

    @property
    def unit(self) -> str:
        """Headers give lengths in millimetres. One with nothing but defaults supports no more than pixels."""
        default = np.allclose(self.steps, Geometry.of(self.size).steps) and not self.origin.any()
        return "px" if default and not self.declared else "mm"

    def to_world(self, index: Floats) -> Floats:
        """Points `[..., d]` in voxels as points `[..., 3]` in the world."""
        return index @ self.basis.T + self.origin

    def to_index(self, world: Floats) -> Floats:
        """The inverse of `to_world`; for a slice, after projecting onto its plane."""
        return (world - self.origin) @ np.linalg.pinv(self.basis).T


@dataclass(frozen=True, eq=False)
class Scan:
    data: NDArray[Any]  # float32, unless they are labels or a mask
    geometry: Geometry
    name: str
    measured: NDArray[np.bool_] | None = None  # False where a resampled file has no data; None if it has them all
    resampled: bool = False  # whether the voxels are other than the file's own
    notes: tuple[str, ...] = ()  # what the user should know of how the file was taken


def thinned(image: NDArray[Any]) -> NDArray[Any]:
    """Evenly spread voxels of a large image, which are enough for its statistics."""
    return image[(slice(None, None, math.ceil((image.size / ENOUGH_VOXELS) ** (1 / image.ndim))),) * image.ndim]
