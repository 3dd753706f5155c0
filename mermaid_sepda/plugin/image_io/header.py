"""What ITK finds in a file's header, before any voxel is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...geometry.grid import MAX_SIDE, MAX_VOXELS
from .scan import Geometry

MAX_VALUES = 2**30  # in one file, all frames and components together


@dataclass(frozen=True)
class Header:
    sides: tuple[int, ...]  # x, y, z, t
    components: int
    colour: bool
    geometry: Geometry


def read_header(file: str, placed: bool = True) -> Header | None:
    """None if ITK does not know the format."""
    import itk

    found = itk.ImageIOFactory.CreateImageIO(file, itk.CommonEnums.IOFileMode_ReadMode)
    if not found:
        return None
    found.SetFileName(file)
    found.ReadImageInformation()
    axes, components = range(found.GetNumberOfDimensions()), found.GetNumberOfComponents()
    sides = tuple(map(found.GetDimensions, axes))
    steps = tuple(tuple(x * found.GetSpacing(i) for x in found.GetDirection(i)) for i in axes)
    geometry = geometry_of(sides, tuple(map(found.GetOrigin, axes)), steps, placed)
    named = found.GetPixelTypeAsString(found.GetPixelType()).startswith("rgb")
    return Header(sides, components, components in (3, 4) and (named or found.GetComponentSize() == 1), geometry)


@lru_cache(16)
def geometry_of(
    sides: tuple[int, ...], origin: tuple[float, ...], steps: tuple[tuple[float, ...], ...], placed: bool = True
) -> Geometry:
    """From ITK's order of axes, x first, leaving out time. Equal grids share one object, and what it has worked out."""
    dim = min(len(sides), 3)
    start, along = np.zeros(3), np.zeros((3, dim))
    start[:dim], along[:dim] = origin[:dim], np.array(steps)[:dim, :dim][::-1].T
    return Geometry(sides[:dim][::-1], start, along, placed)


def check_size(path: Path, sides: Sequence[int], components: int = 1) -> None:
    """Refuse a header, with `sides` in the order x, y, z, t, before anything is allocated for it."""
    if max(sides[:3]) > MAX_SIDE or math.prod(sides[:3]) > MAX_VOXELS or math.prod(sides) * components > MAX_VALUES:
        raise InputError(
            f"{path} has {' x '.join(map(str, sides))} voxels, past the limit of {MAX_SIDE} a side, "
            f"{MAX_VOXELS} an image or {MAX_VALUES} a file."
        )


def checked(header: Header | None, path: Path) -> Header:
    if header is None:
        raise InputError(f"{path} cannot be read: it is damaged, or not in an image format that ITK knows.")
    check_size(path, header.sides, header.components)
    return header
