"""Write images and fields with a given geometry, in the conventions of ITK and ANTs."""

import zlib
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...errors import InputError
from ..quiet import quiet
from .finding import suffix_of
from .scan import Geometry, Placement

FORMATS = (".nii.gz", ".nii", ".nrrd", ".mha")
NIFTI_HEADER_BYTES = 352
CHUNK_BYTES = 2**22


def write_image(path: str | PathLike[str], image: ArrayLike, geometry: Geometry, labels: bool = False) -> None:
    """As float32, or as int32 for `labels`."""
    values = _checked(image, geometry.shape, path).reshape(geometry.size)
    _write(Path(path), values.round() if labels else values, geometry, "int32" if labels else "float32")


def write_vectors(path: str | PathLike[str], field: ArrayLike, geometry: Geometry) -> None:
    """A field `[d, ...]` along the array axes, turned to the world's x, y and z. Its length is kept."""
    values = _checked(field, (len(geometry.shape), *geometry.shape), path)
    _write_world(Path(path), np.tensordot(geometry.directions.astype(np.float32), values, 1), geometry)


def write_map(path: str | PathLike[str], map: ArrayLike, placement: Geometry | Placement) -> None:
    """A map in mermaid's units, as the displacement in physical units from each target point to its source point.

    If the source was resampled, give its `Placement`: the field then applies to the source's own file.
    """
    if isinstance(placement, Geometry):
        placement = Placement.between(placement, placement, str(path))
    target, grid = placement.common, placement.common.grid
    steps = placement.own.basis @ placement.matrix  # in the source's world, for each voxel along the target's axes
    world = np.tensordot((steps / grid.step).astype(np.float32), _checked(map, (grid.dim, *grid.shape), path), 1)
    index, start = np.indices(grid.shape, sparse=True), target.origin - placement.own.to_world(placement.offset)
    for component, basis, origin in zip(world, target.basis, start, strict=True):
        component -= sum((step * i for step, i in zip(basis, index, strict=True)), origin)
    _write_world(Path(path), world, target)


def write_covariance(path: str | PathLike[str], covariance: ArrayLike, geometry: Geometry) -> None:
    """A field `[..., d, d]` along the array axes, as one image for each world component: name_xx, name_xy, ..."""
    dim, directions = len(geometry.shape), geometry.directions.astype(np.float32)
    values = _checked(covariance, (*geometry.shape, dim, dim), path)
    for (i, j), file in covariance_files(Path(path), geometry).items():
        write_image(file, np.tensordot(values, np.outer(directions[i], directions[j])), geometry)


def covariance_files(path: Path, geometry: Geometry) -> dict[tuple[int, int], Path]:
    suffix, axes = suffix_of(path), geometry.world_axes
    stem = path.name.removesuffix(suffix)
    return {(i, j): path.with_name(f"{stem}_{'xyz'[i]}{'xyz'[j]}{suffix}") for i in axes for j in axes if i <= j}


def _checked(values: ArrayLike, shape: tuple[int, ...], path: object) -> NDArray[np.float32]:
    array = np.asarray(values, np.float32)
    if array.shape != shape or not np.isfinite(array).all():
        raise InputError(f"{path} needs finite values of shape {shape}; these have shape {array.shape}.")
    return array


def holds_fields(suffix: str, geometry: Geometry) -> bool:
    """ITK reads an X,Y,1 vector field in NIfTI as 2D, which loses where the slice stands and cannot be applied."""
    return not (suffix.startswith(".nii") and geometry.size[0] == 1)


def _write_world(path: Path, field: NDArray[Any], geometry: Geometry) -> None:
    if not holds_fields(suffix_of(path), geometry):
        raise InputError(f"{path}: NIfTI cannot hold a vector field on a volume of one slice. Use .nrrd or .mha.")
    _write(path, field[: len(geometry.size)].reshape(-1, *geometry.size), geometry, "float32")


def _write(path: Path, values: NDArray[Any], geometry: Geometry, dtype: str) -> None:
    if not path.name.endswith(FORMATS):
        raise InputError(f"{path} must end in one of {', '.join(FORMATS)}, which keep an image's geometry.")
    dim = len(geometry.size)
    steps = geometry.steps[:dim, ::-1]
    spacing = np.linalg.norm(steps, axis=0)
    header = {
        "dimension": dim,
        "sizes": geometry.size,
        "spacing": spacing if values.ndim > dim else spacing[::-1],  # mermaid reverses it for scalars only
        "space origin": geometry.origin[:dim],
        "space directions": np.ascontiguousarray(steps / spacing),
    }
    plain = path.with_name(f".plain.{path.stem}") if path.suffix == ".gz" else path
    try:
        with quiet():
            from mermaid.fileio import ImageIO

            writer = ImageIO()
            writer.set_default_datatype(dtype)
            writer.turn_scale_vectors_on_read_and_write_off()
            writer.write(str(plain), np.ascontiguousarray(values), header)
        # ITK's NIfTI writer does not report a full disk.
        cut = plain.suffix == ".nii" and plain.stat().st_size != NIFTI_HEADER_BYTES + values.size * 4
        if plain != path and not cut:
            _compress(plain, path, zlib.Z_RLE if dtype == "float32" else zlib.Z_DEFAULT_STRATEGY)
    except RuntimeError as error:
        raise OSError(f"{path} could not be written: {str(error).strip().splitlines()[-1]}.") from error
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        if plain != path:
            plain.unlink(missing_ok=True)
    if cut:
        raise OSError(f"{path} could not be written in full. Is the disk full?")


def _compress(plain: Path, path: Path, strategy: int) -> None:
    """Most of ITK's time would go to a search for repeats, of which computed floats have none but runs of zeros."""
    packer = zlib.compressobj(1, wbits=16 + zlib.MAX_WBITS, strategy=strategy)
    with open(plain, "rb") as source, open(path, "wb") as target:
        while chunk := source.read(CHUNK_BYTES):
            target.write(packer.compress(chunk))
        target.write(packer.flush())
