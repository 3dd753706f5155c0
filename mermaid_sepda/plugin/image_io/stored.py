"""A file's contents as each format's reader hands them over, and the limits that a header must keep to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...errors import InputError
from ...geometry.grid import MAX_SIDE, MAX_VOXELS
from .scan import Floats, Geometry

MAX_VALUES = 2**30  # in one file, all frames and components together
DEFLATE = 1032  # the most bytes that one byte of gzip or PNG can stand for
ANY_CODEC = 2**16
SMALL_BYTES = 2**24  # a claim up to this is simply tried
FROM_RAS = np.array([-1.0, -1.0, 1.0])
MILLIMETRES = {
    name: length
    for length, names in (
        (1e3, "m meter metre"),
        (10.0, "cm centimeter centimetre"),
        (1.0, "mm millimeter millimetre"),
        (1e-3, "um \N{GREEK SMALL LETTER MU}m \\u00b5m micron micrometer micrometre"),
        (1e-6, "nm nanometer nanometre"),
        (1e-7, "\N{LATIN SMALL LETTER A WITH RING ABOVE} angstrom"),
    )
    for name in names.split()
}


@dataclass(frozen=True, eq=False)
class Stored:
    values: NDArray[Any]
    """`[frames, components, *geometry.size]`, rescaled as the file says, and otherwise in its own type."""
    geometry: Geometry
    components: Literal["vector", "colour", "channels", "list"] = "vector"
    """What several components are. A `list` may be a vector, or else a series of images."""
    palette: NDArray[Any] | None = None
    """`[n, 3]`, the colours that the values are indices of."""
    depths: Floats | None = None
    """If the slices are unevenly spaced: where each lies, in steps of the first axis."""
    gaps: NDArray[np.bool_] | None = None
    """With `depths`: whether slices are missing between each slice and the next."""
    notes: tuple[str, ...] = ()


def geometry_of(sides: Sequence[int], origin: ArrayLike, steps: ArrayLike, declared: bool = False) -> Geometry:
    """From the order that headers use, x first: `steps` has a column for each of `sides`, in LPS coordinates.

    A slice that does not lie in the plane z = 0 becomes a volume of one slice.
    """
    start, along = np.zeros(3), np.zeros((3, len(sides)))
    given = np.asarray(steps, float)
    start[: len(given)], along[: len(given)] = origin, given
    if len(sides) == 2 and (start[2] or along[2].any()):
        sides, along = (*sides, 1), np.column_stack([along, np.zeros(3)])
    for axis in range(3 if len(sides) == 3 else 0):
        normal = np.cross(along[:, axis - 2], along[:, axis - 1])
        if sides[axis] == 1 and normal.any():  # its step says nothing of where a voxel lies, but must span the space
            normal /= np.linalg.norm(normal)
            along[:, axis] = normal * (np.nan_to_num(along[:, axis] @ normal) or 1)
    return Geometry(tuple(map(int, sides))[::-1], start, along[:, ::-1], declared=declared)


def from_affine(sides: Sequence[int], affine: Floats, declared: bool = False) -> Geometry:
    """From nibabel's matrix, which leads to RAS coordinates. A 2D image in an axial plane has no z, as in ITK."""
    lps = FROM_RAS[:, None] * affine[:3] + 0.0
    if len(sides) == 2 and abs(lps[2, :2]).max() <= 1e-6 * abs(lps[:2, :2]).max():
        lps = lps[:2]
    return geometry_of(sides, lps[:, 3], lps[:, : len(sides)], declared)


def plain_geometry(size: Sequence[int], spacing: Sequence[float] | None = None) -> Geometry:
    """For a picture or stack that does not say where it stands. Both arguments are in array-axis order."""
    steps = Geometry.of(tuple(size), spacing or 1.0).steps
    return Geometry(tuple(size), np.zeros(3), steps, placed=False, declared=spacing is not None)


def millimetres(unit: str) -> float | None:
    """The length of a unit as headers spell it; None for "pixel", nothing, or what is no metric length."""
    name = unit.strip().casefold()
    return MILLIMETRES.get(name) or (MILLIMETRES.get(name.removesuffix("s")) if len(name) > 4 else None)


def check_size(path: object, sides: Sequence[int], components: int = 1) -> None:
    """Refuse a header, with `sides` in the order x, y, z, t, before anything is allocated for it."""
    sides = [int(side) for side in sides]
    if max(sides[:3]) > MAX_SIDE or math.prod(sides[:3]) > MAX_VOXELS or math.prod(sides) * components > MAX_VALUES:
        raise InputError(
            f"{path} has {' x '.join(map(str, sides))} voxels, past the limit of {MAX_SIDE} a side, "
            f"{MAX_VOXELS} an image or {MAX_VALUES} a file."
        )


def check_claim(path: object, claimed: int, present: int, packing: int = 1) -> None:
    """Refuse a header that claims more bytes than the `present` ones can hold, compressed `packing` times over."""
    if claimed > max(SMALL_BYTES, present * packing):
        raise InputError(
            f"{path} cannot be read: it is cut short or damaged. Its header claims {claimed:,} bytes, "
            f"and it has {present:,}."
        )
