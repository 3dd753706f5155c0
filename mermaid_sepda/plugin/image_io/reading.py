"""Read images and fields. Every fault in a file becomes an `InputError` that names it."""

import re
import warnings
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError
from ..quiet import quiet
from .finding import NIFTI, PICTURES, dicom_series, suffix_of
from .header import Header, checked, geometry_of, read_header
from .nifti import read_nifti
from .scan import Floats, Geometry, Placement, Scan
from .screening import screened
from .writing import covariance_files

LUMINANCE = np.array([0.2125, 0.7154, 0.0721], np.float32)  # ITK's own weights


def read_images(path: str | PathLike[str]) -> list[Scan]:
    """The image in a file or DICOM folder, or each frame of a 4D file. Colour becomes grey; X,Y,1 is 2D."""
    values, geometry, colour = _read(Path(path))
    if colour:
        values = np.tensordot(LUMINANCE, values[:3], 1)[None]
    if len(values) > 1:
        raise InputError(f"{path} has {len(values)} values in each voxel, where an image has one.")
    if len(geometry.shape) < 2:
        raise InputError(f"{path} is not a 2D or 3D image: it has {' x '.join(map(str, geometry.size[::-1]))} voxels.")
    frames = values.reshape(-1, *geometry.shape)
    return [Scan(frame, geometry, f"{path}[{i}]" if len(frames) > 1 else str(path)) for i, frame in enumerate(frames)]


def read_image(path: str | PathLike[str]) -> Scan:
    """As `read_images`, for a file that must hold one image."""
    scans = read_images(path)
    if len(scans) > 1:
        raise InputError(f"{path} holds {len(scans)} images, where one is needed.")
    return scans[0]


def read_vectors(path: str | PathLike[str], geometry: Geometry) -> NDArray[np.float32]:
    """A vector field that lies on `geometry`, as `[d, ...]` along the array axes. The inverse of `write_vectors`."""
    values, own, colour = _read(Path(path))
    if colour or not len(own.shape) <= len(values) <= 3 or values[0].size != np.prod(own.size):
        raise InputError(f"{path} is not a vector field: it needs {len(own.size)} values in each voxel.")
    _require_grid(own, geometry, path)
    return np.tensordot(geometry.directions[: len(values)].T.astype(np.float32), values.reshape(-1, *own.shape), 1)


def read_map(path: str | PathLike[str], geometry: Geometry) -> Floats:
    """An ITK displacement field on `geometry`, as a map in mermaid's units. The inverse of `write_map`."""
    grid = geometry.grid
    return np.asarray(np.meshgrid(*grid.axes, indexing="ij"), np.float32) + read_vectors(path, geometry) / grid.scale


def read_covariance(path: str | PathLike[str], geometry: Geometry) -> Floats:
    """What `write_covariance` wrote for `path`, as `[..., d, d]` along the array axes."""
    world = np.zeros((*geometry.shape, 3, 3), np.float32)
    for (i, j), file in covariance_files(Path(path), geometry).items():
        scan = read_image(file)
        _require_grid(scan.geometry, geometry, file)
        world[..., i, j] = world[..., j, i] = scan.data
    return geometry.directions.T @ world @ geometry.directions


def _require_grid(own: Geometry, geometry: Geometry, path: object) -> None:
    if not Placement.between(own, geometry, str(path)).identical:
        raise InputError(f"{path} is not on the grid of the image that it goes with.")


def _read(path: Path) -> tuple[NDArray[np.float32], Geometry, bool]:
    """The values `[components, *size]` with time, if any, as the first axis of size; and whether they are colours."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_file() and not path.stat().st_size:
        raise InputError(f"{path} is empty.")
    try:
        with warnings.catch_warnings(action="ignore"):
            values, header = (read_nifti if suffix_of(path) in NIFTI and path.is_file() else _read_in_mermaid)(path)
    except (InputError, ImportError, MemoryError):
        raise
    except Exception as error:  # ITK, nibabel, Pillow and zlib each have their own
        raise InputError(f"{path} cannot be read: {_cause(error)}") from error
    if not np.isfinite(values).all():
        raise InputError(f"{path} contains NaN or infinite values.")
    _check_geometry(header.geometry, path)
    return values, header.geometry, header.colour


def _read_in_mermaid(path: Path) -> tuple[NDArray[np.float32], Header]:
    with quiet(), screened(path) as readable:
        from mermaid.fileio import ImageIO

        first = _one_series(path)[0] if path.is_dir() else str(readable)
        header, reader = checked(read_header(first, placed=suffix_of(path) not in PICTURES), path), ImageIO()
        reader.turn_nan_to_zero_conversion_off()
        values, found, *_ = reader.read(str(readable), normalize_spacing=False, silent_mode=True)
    if path.is_dir():  # one slice does not say how far the next one is
        steps = tuple(map(tuple, (found["space directions"] * found["spacing"]).T))
        header = replace(header, geometry=geometry_of(found["sizes"][::-1], tuple(found["space origin"]), steps))
    return values if found["is_vector_image"] else values[None], header


def _one_series(folder: Path) -> list[str]:
    series = dicom_series(folder)
    if len(series) != 1:
        raise InputError(f"{folder} is a folder with {len(series)} DICOM series, where one image is needed.")
    return series[0]


def _check_geometry(geometry: Geometry, path: Path) -> None:
    if not (np.isfinite(geometry.steps).all() and np.isfinite(geometry.origin).all() and geometry.spacing.all()):
        raise InputError(f"{path} has a header whose spacing or origin is zero or not a number.")
    if (abs(geometry.directions.T @ geometry.directions - np.eye(len(geometry.shape))) > 1e-2).any():
        raise InputError(f"{path} has a sheared grid. Resample it to a rectangular one.")


def _cause(error: Exception) -> str:
    text = str(error).strip()
    if "orthonormal" in text:
        return "its grid is sheared. Resample it to a rectangular one."
    if "not wrapped" in text:
        return "it has more values in each voxel than an image or a vector field."
    if "MetaImageIO" in text:  # its own reason is that of the last system call, whatever that was
        return "its data are missing or cut short."
    detail = re.sub(r"^(\[nrrd\] \w+|.*\(0x\w+\)):", "", text.splitlines()[-1] if text else type(error).__name__)
    return f"it is cut short, damaged or not accessible ({detail.strip(' -.')})."
