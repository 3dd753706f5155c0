"""Read images, labels and fields. Every fault in a file becomes an `InputError` that names it."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError
from .opening import opened
from .placement import Placement
from .rectifying import rectified
from .scan import Floats, Geometry, Scan
from .stored import Stored
from .writing import covariance_files

LUMINANCE = np.array([0.2125, 0.7154, 0.0721], np.float32)  # ITK's own weights


def read_images(path: str | PathLike[str], nan: bool = False) -> list[Scan]:
    """The image in a file or DICOM folder, or each frame of a 4D file. Colour becomes grey; X,Y,1 is 2D.

    NaN voxels are an error, unless `nan` is set: then they are returned as they are.
    """
    scans = _scans(_grey(opened(path), path), path, discrete=False)
    for scan in scans:
        if np.isinf(scan.data).any() if nan else not np.isfinite(scan.data).all():
            raise InputError(f"{path} contains {'' if nan else 'NaN or '}infinite values.")
    return scans


def read_image(path: str | PathLike[str], nan: bool = False) -> Scan:
    """As `read_images`, for a file that must hold one image."""
    return _only(read_images(path, nan), path)


def read_labels(path: str | PathLike[str]) -> Scan:
    """A label image, whose `data` are its exact numbers as int32 or int64. A palette's indices are its labels."""
    stored = opened(path)
    values = stored.values
    if stored.components == "colour" and (values[:, :3] == values[:, :1]).all():
        values = values[:, :1]
    if values.shape[1] > 1 and stored.components != "list":
        raise InputError(
            f"{path} is not a label image: it has colours or channels. Save it as grey, or with a palette."
        )
    if values.dtype.kind == "f":
        whole = values.round()  # a scale factor in the header leaves whole numbers slightly off
        if not (abs(values - whole) <= 1e-3).all():
            raise InputError(f"{path} is not a label image: its values must be whole numbers.")
        values = whole
    largest = max(int(values.max()), -int(values.min()))
    if largest >= 2 ** (bits := 53 if values.dtype.kind == "f" else 63):
        raise InputError(f"{path} is not a label image: its values must be below 2^{bits}.")
    stored = replace(stored, values=values.astype(np.int32 if largest < 2**31 else np.int64))
    return _only(_scans(stored, path, discrete=True), path)


def read_mask(path: str | PathLike[str]) -> Scan:
    """Whose `data` are true where the image is neither 0 nor NaN."""
    stored = _grey(opened(path), path)
    return _only(_scans(replace(stored, values=abs(stored.values) > 0), path, discrete=True), path)


def read_vectors(path: str | PathLike[str], geometry: Geometry) -> NDArray[np.float32]:
    """A vector field that lies on `geometry`, as `[d, ...]` along the array axes. The inverse of `write_vectors`."""
    stored = rectified(opened(path), path, discrete=False)[0]
    own, (frames, components) = stored.geometry, stored.values.shape[:2]
    if stored.components in ("colour", "channels") or frames > 1 or not len(own.shape) <= components <= 3:
        raise InputError(f"{path} is not a vector field: it needs {len(own.size)} values in each voxel.")
    if not np.isfinite(stored.values).all():
        raise InputError(f"{path} contains NaN or infinite values.")
    _require_grid(own, geometry, path)
    along = np.linalg.pinv(geometry.directions)[:, :components].astype(np.float32)
    return np.tensordot(along, stored.values.reshape(-1, *own.shape).astype(np.float32), 1)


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
    along = np.linalg.pinv(geometry.directions)
    return np.asarray(along @ world @ along.T)


def _require_grid(own: Geometry, geometry: Geometry, path: object) -> None:
    if not Placement.between(own, geometry, str(path)).identical:
        raise InputError(f"{path} is not on the grid of the image that it goes with.")


def _grey(stored: Stored, path: object) -> Stored:
    values: NDArray[Any] = stored.values
    count, notes = values.shape[1], stored.notes
    if stored.palette is not None:
        values = (stored.palette.astype(np.float32) @ LUMINANCE).take(values, mode="clip")
    elif count > 2 and stored.components == "colour":
        values = np.tensordot(LUMINANCE, values[:, :3].astype(np.float32), (0, 1))[:, None]
    elif count > 1 and stored.components == "channels":
        values, notes = values.mean(1, np.float32, keepdims=True), (*notes, f"its {count} channels were averaged")
    elif count > 1 and stored.components != "list":
        raise InputError(f"{path} has {count} values in each voxel, where an image has one.")
    return replace(stored, values=np.ascontiguousarray(values, np.float32), notes=notes)


def _scans(stored: Stored, path: object, discrete: bool) -> list[Scan]:
    even, measured = rectified(stored, path, discrete)
    frames = even.values.reshape(-1, *even.geometry.shape)
    names = [f"{path}[{i}]" for i in range(len(frames))] if len(frames) > 1 else [str(path)]
    return [
        Scan(np.ascontiguousarray(frame), even.geometry, name, measured, even is not stored, even.notes)
        for frame, name in zip(frames, names, strict=True)
    ]


def _only(scans: list[Scan], path: object) -> Scan:
    if len(scans) > 1:
        raise InputError(f"{path} holds {len(scans)} images, as frames that repeat its positions, where one is needed.")
    return scans[0]
