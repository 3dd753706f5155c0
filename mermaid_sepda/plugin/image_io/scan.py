"""Where an image's voxels stand in the world, and how one image's grid lies on another's."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

from ...errors import InputError
from ...geometry.grid import Grid
from ...geometry.spline import Spline

Floats: TypeAlias = NDArray[np.floating[Any]]
Alignment: TypeAlias = Literal["world", "centre", "corner", "frame"]
"""The last two are for plain pictures: pixel for pixel from the first one, or scaled so that the frames coincide."""

SAME_VOXEL = 1e-3  # NIfTI headers are float32, so equal grids differ by this many voxels or fewer
LEAST_OVERLAP = 0.25  # of the smaller image
MOST_TILT = np.cos(np.radians(20))  # between two slices that are compared in one plane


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


@dataclass(frozen=True, eq=False)
class Placement:
    """How the grid `own` lies on the grid `common`: own index = `matrix @` common index `+ offset`."""

    own: Geometry
    common: Geometry
    matrix: Floats
    offset: Floats

    @classmethod
    def between(cls, own: Geometry, common: Geometry, name: str, align: Alignment = "world") -> Self:
        """By world coordinates, or with the two centres together. `name` is for the error if neither makes sense."""
        dim = len(common.shape)
        if len(own.shape) != dim:
            raise InputError(f"{name} is {len(own.shape)}D, but the image that it is compared with is {dim}D.")
        if own.placed and common.placed:
            if np.linalg.svd(own.directions.T @ common.directions, compute_uv=False).min() < MOST_TILT:
                raise InputError(f"{name} is a slice in another plane than the image that it is compared with.")
            matrix, offset = np.linalg.pinv(own.basis) @ common.basis, own.to_index(common.origin)
        else:
            matrix, offset = _pictures(own, common, name, align)
        if _whole(matrix * max(common.shape), max(common.shape)):
            matrix = matrix.round()
        if align == "centre":
            offset = (np.array(own.shape) - 1) / 2 - matrix @ (np.array(common.shape) - 1) / 2
            offset = np.floor(offset) if _whole(matrix) else offset  # half a voxel is not worth the blur
        placement = cls(own, common, matrix, offset.round() if _whole(offset) else offset)
        if not placement.identical and placement.overlap() < LEAST_OVERLAP:
            raise InputError(
                f"{name} barely overlaps the image that it is compared with, by their headers. "
                "Bring them into one space, or use --align centre or rigid."
            )
        return placement

    @cached_property
    def identical(self) -> bool:
        same_axes = self.own.shape == self.common.shape and (self.matrix == np.eye(len(self.matrix))).all()
        return bool(same_axes and not self.offset.any())

    def __call__(self, index: Floats) -> Floats:
        """Points `[..., d]` from voxels of the common grid to voxels of the image's own."""
        return index @ self.matrix.T + self.offset

    @property
    def inverse(self) -> "Placement":
        """How the common grid lies on the image's own."""
        matrix = np.linalg.inv(self.matrix)
        return Placement(self.common, self.own, matrix, -matrix @ self.offset)

    def overlap(self) -> float:
        """The shared volume, as a share of the smaller image."""
        shares = []
        for inner, outer, move in ((self.common, self.own, self), (self.own, self.common, self.inverse)):
            cells = (np.indices([16] * len(inner.shape)).T + 0.5) / 16 * inner.shape - 0.5
            shares.append((abs(move(cells) + 0.5 - np.divide(outer.shape, 2)) <= np.divide(outer.shape, 2)).all(-1))
        return float(np.mean(shares, tuple(range(1, len(self.matrix) + 1))).max())

    @property
    def linear(self) -> Floats:
        """`[d, d]`: what becomes of a small physical vector, along the common grid's axes, in the image's own world."""
        return np.linalg.pinv(self.common.directions) @ self.own.basis @ self.matrix / self.common.spacing

    def covered(self, measured: NDArray[np.bool_] | None = None) -> NDArray[np.bool_]:
        """The voxels of the common grid that the image has data for, given its `Scan.measured`."""
        return self.labels(np.ones(self.own.shape, bool) if measured is None else measured)

    def labels(self, data: NDArray[Any]) -> NDArray[Any]:
        """The nearest voxel's value on the common grid, and 0 beyond the image."""
        if self.identical:
            return data
        if data.dtype.kind in "iu" and data.dtype.itemsize == 8:  # SciPy would round them to float64
            index = self.labels(np.arange(1, data.size + 1, dtype=np.int32).reshape(data.shape))
            return np.where(index, data.take(index - 1), 0)
        return self._nearest(data, "grid-constant")

    def image(self, data: NDArray[np.float32]) -> NDArray[np.float32]:
        """Intensities on the common grid; beyond the image its border goes on. Flips and crops are exact."""
        if self.identical:
            return data
        shrink = np.linalg.norm(self.matrix, axis=1)
        if _whole(self.matrix) and _whole(self.offset) and shrink.max() == 1:
            return self._nearest(data, "nearest")
        # A voxel is taken to be a Gaussian of its own full width at half maximum, so coarser voxels need this blur.
        spline = Spline(torch.from_numpy(ndimage.gaussian_filter(data, np.sqrt((shrink**2 - 1).clip(0)) / 2.355)))
        points = self(np.moveaxis(np.indices(self.common.shape, np.float32), 0, -1))
        values = spline(torch.from_numpy(np.ascontiguousarray(np.moveaxis(points, -1, 0), np.float32))[None])[0]
        return np.asarray(values.numpy())

    def _nearest(self, data: NDArray[Any], mode: str) -> NDArray[Any]:
        moved = ndimage.affine_transform(data, self.matrix, self.offset, self.common.shape, order=0, mode=mode)
        return np.asarray(moved)


def _pictures(own: Geometry, common: Geometry, name: str, align: Alignment) -> tuple[Floats, Floats]:
    """The matrix and offset that bring two outer corners together, at the scale that the files declare, if both do."""
    scale = common.spacing / own.spacing if own.unit == common.unit == "mm" else np.ones(len(own.shape))
    if align == "frame":
        scale = np.full(len(scale), np.divide(own.shape, common.shape).mean())
    if align == "world" and (abs(scale * common.shape - own.shape) > 0.99 * np.maximum(scale, 1)).any():
        sizes = [" x ".join(f"{n:.0f}" for n in shape[::-1]) for shape in (own.shape, scale * common.shape)]
        raise InputError(
            f"{name} has {sizes[0]} pixels where {sizes[1]} are expected, and plain pictures do not say where "
            "they stand."
        )
    return np.diag(scale), (scale - 1) / 2


def _whole(values: Floats, multiple: int = 1) -> bool:
    return bool(abs(values - (values / multiple).round() * multiple).max() < SAME_VOXEL)
