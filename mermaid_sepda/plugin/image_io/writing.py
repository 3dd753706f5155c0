"""Write images and fields with a given geometry, in the conventions of ITK and ANTs."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import ArrayLike, NDArray

from ...errors import InputError
from .formats import NIFTI, suffix_of
from .itk_files import write_with_itk
from .placement import Placement, add_positions, transformed
from .scan import Floats, Geometry

FORMATS = (".nii.gz", ".nii", ".nrrd", ".mha")
CHUNK_BYTES = 2**22


def write_image(path: str | PathLike[str], image: ArrayLike, geometry: Geometry, labels: bool = False) -> None:
    """As float32. `labels` are written exactly: as int32, or in a wider type if they need one."""
    values = _checked(image, geometry.shape, path, None if labels else np.float32).reshape(geometry.size)
    if labels:
        values = values.round() if values.dtype.kind == "f" else values
        low, high = int(values.min()), int(values.max())
        kinds = (np.iinfo(kind) for kind in ("int32", "uint32", "uint64", "int64"))
        if (kind := next((kind for kind in kinds if kind.min <= low and high <= kind.max), None)) is None:
            raise InputError(f"{path} needs labels that fit in 64 bits.")
        values = values.astype(kind.dtype)
    _write(Path(path), values, geometry)


def write_vectors(path: str | PathLike[str], field: ArrayLike, geometry: Geometry) -> None:
    """A field `[d, ...]` along the array axes, turned to the world's x, y and z. Its length is kept."""
    values = _checked(field, (len(geometry.shape), *geometry.shape), path)
    _write_world(Path(path), transformed(geometry.directions, values), geometry)


def write_map(path: str | PathLike[str], map: ArrayLike, placement: Geometry | Placement) -> None:
    """A map in mermaid's units, as the displacement in physical units from each target point to its source point.

    If the source was resampled, give its `Placement`: the field then applies to the source's own file.
    """
    if isinstance(placement, Geometry):
        placement = Placement.between(placement, placement, str(path))
    source, target = placement.own, placement.common
    values = _checked(map, (len(target.shape), *target.shape), path)
    world = transformed(source.basis @ placement.matrix / target.grid.step, values)
    _write_displacement(Path(path), world, source.to_world(placement.offset), target)


def write_points(path: Path, points: Floats, source: Geometry, target: Geometry) -> None:
    """As `write_map`, for the voxel of the `source` that each one of the `target` goes to, `[d, *target.shape]`."""
    values = _checked(points, (len(source.shape), *target.shape), path)
    _write_displacement(path, transformed(source.basis, values), source.origin, target)


def _write_displacement(path: Path, world: Floats, origin: Floats, target: Geometry) -> None:
    _write_world(path, add_positions(world, -target.basis, origin - target.origin), target)


def write_covariance(
    path: str | PathLike[str], covariance: ArrayLike, geometry: Geometry, linear: Floats | None = None
) -> None:
    """A field `[..., d, d]` along the array axes, as one image for each world component: name_xx, name_xy, ...

    With `linear` `[d, d]`, it is the covariance of that matrix times the vector.
    """
    dim, axes = len(geometry.shape), geometry.directions if linear is None else geometry.directions @ linear
    values = _checked(covariance, (*geometry.shape, dim, dim), path).reshape(-1, dim * dim)
    files = covariance_files(Path(path), geometry)
    components = transformed(np.array([np.kron(axes[i], axes[j]) for i, j in files]), values.T)
    for file, component in zip(files.values(), components, strict=True):
        _write(file, component.reshape(geometry.size), geometry)


def covariance_files(path: Path, geometry: Geometry) -> dict[tuple[int, int], Path]:
    suffix, axes = suffix_of(path), geometry.world_axes
    stem = path.name.removesuffix(suffix)
    return {(i, j): path.with_name(f"{stem}_{'xyz'[i]}{'xyz'[j]}{suffix}") for i in axes for j in axes if i <= j}


def _checked(values: ArrayLike, shape: tuple[int, ...], path: object, dtype: Any = np.float32) -> NDArray[Any]:
    array = np.asarray(values, dtype)
    if array.shape != shape or not np.isfinite(array).all():
        raise InputError(f"{path} needs finite values of shape {shape}; these have shape {array.shape}.")
    return array


def holds_fields(suffix: str, geometry: Geometry) -> bool:
    """ITK reads an X,Y,1 vector field in NIfTI as 2D, which loses where the slice stands and cannot be applied."""
    return not (suffix.startswith(".nii") and geometry.size[0] == 1)


def _write_world(path: Path, field: NDArray[Any], geometry: Geometry) -> None:
    if not holds_fields(suffix_of(path), geometry):
        raise InputError(f"{path}: NIfTI cannot hold a vector field on a volume of one slice. Use .nrrd or .mha.")
    _write(path, field[: len(geometry.size)].reshape(-1, *geometry.size).astype(np.float32, copy=False), geometry)


def _write(path: Path, values: NDArray[Any], geometry: Geometry) -> None:
    if not path.name.endswith(FORMATS):
        raise InputError(f"{path} must end in one of {', '.join(FORMATS)}, which keep an image's geometry.")
    values = np.ascontiguousarray(values)
    if suffix_of(path) not in NIFTI:
        write_with_itk(path, values, geometry)
        return
    from .nifti import nifti_header

    voxels = values.reshape(-1).view(np.uint8).data
    chunks = (voxels[start : start + CHUNK_BYTES] for start in range(0, len(voxels), CHUNK_BYTES))
    parts: Iterable[Any] = chain(
        [nifti_header(geometry, values.size // math.prod(geometry.size), values.dtype.name)], chunks
    )
    if path.suffix == ".gz":
        parts = _compressed(parts)
    try:
        with open(path, "wb") as file:
            file.writelines(parts)
    except OSError as error:
        if error.filename:
            raise
        raise OSError(f"{path} could not be written in full: {error.strerror}.") from error


def _compressed(parts: Iterable[Any]) -> Iterator[bytes]:
    """As gzip. ISA-L is six times as fast as zlib at its fastest, for files of the same size."""
    packer = isal_zlib.compressobj(1, wbits=16 + isal_zlib.MAX_WBITS)
    yield from map(packer.compress, parts)
    yield packer.flush()
