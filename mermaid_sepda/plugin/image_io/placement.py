"""How one image's grid lies on another's."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from ...errors import InputError
from ...geometry.spline import Spline
from .scan import Floats, Geometry

Alignment: TypeAlias = Literal["world", "centre", "corner", "frame"]
"""The last two are for plain pictures: pixel for pixel from the first one, or scaled so that the frames coincide."""

SAME_VOXEL = 1e-3  # NIfTI headers are float32, so equal grids differ by this many voxels or fewer
LEAST_OVERLAP = 0.25  # of the smaller image
MOST_TILT = np.cos(np.radians(20))  # between two slices that are compared in one plane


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

    def positions(self) -> Floats:
        """`[d, *common.shape]`: where each voxel of the common grid lies, in voxels of the image's own."""
        return add_positions(np.zeros((len(self.matrix), *self.common.shape), np.float32), self.matrix, self.offset)

    def of_map(self, map: Floats) -> Floats:
        """A map `[d, ...]` in units of the common grid, in voxels of the image's own."""
        return transformed(self.matrix / self.common.grid.step, map, self.offset)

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
        return np.asarray(spline(torch.from_numpy(self.positions())[None])[0].numpy())

    def _nearest(self, data: NDArray[Any], mode: str) -> NDArray[Any]:
        if np.count_nonzero(self.matrix) > len(self.matrix):
            moved = ndimage.affine_transform(data, self.matrix, self.offset, self.common.shape, order=0, mode=mode)
            return np.asarray(moved)
        along = abs(self.matrix).argmax(1)  # The axes are parallel, so each is resampled on its own.
        for axis, (step, start, other) in enumerate(zip(self.matrix.sum(1), self.offset, along, strict=True)):
            index = np.floor(step * np.arange(self.common.shape[other]) + start + 0.5).astype(np.intp)
            data = data.take(index, axis, mode="clip")
            if mode != "nearest":
                data.swapaxes(0, axis)[(index < 0) | (index >= self.own.shape[axis])] = 0
        return np.ascontiguousarray(data.transpose(np.argsort(along)))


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


def transformed(matrix: Floats, field: Floats, offset: ArrayLike = 0.0) -> Floats:
    """`matrix @ field + offset` for points or vectors `[d, ...]`, in their own precision."""
    flat = matrix.astype(field.dtype) @ field.reshape(len(field), -1)
    if np.any(offset):
        flat += np.asarray(offset, field.dtype)[:, None]
    return flat.reshape(-1, *field.shape[1:])


def add_positions(field: Floats, matrix: Floats, offset: Floats) -> Floats:
    """Adds `matrix @ index + offset` to each voxel of `field` `[m, *grid]` in place, without an array of indices."""
    *leading, last = np.ix_(*map(np.arange, field.shape[1:]))
    for component, row, start in zip(field, matrix, offset, strict=True):
        component += np.asarray(sum(map(np.multiply, row, leading), start), field.dtype)
        component += (row[-1] * last).astype(field.dtype)
    return field
