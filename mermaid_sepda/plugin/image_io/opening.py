"""Hands a file to the reader of its format, which is imported only then."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from ...errors import InputError
from . import formats
from .dicom_series import Series, is_dicom
from .finding import Search, Source
from .itk_files import read_with_itk
from .scan import Geometry
from .stored import Stored


def opened(path: str | PathLike[str]) -> Stored:
    """The one file or DICOM series that `path` stands for, with a geometry that can be used."""
    if not Path(path).exists():
        raise InputError(f"{path} does not exist.")
    if not isinstance(path, Series) and (Path(path).is_dir() or Path(path).name.upper() == "DICOMDIR"):
        search = Search()
        if len(found := search.images(search.named([path]))) > 1:
            raise InputError(f"{path} is a folder with {len(found)} images or DICOM series, where one is needed.")
        stored = opened(found[0])
        notes = (f"{other.name} was passed over: {reason}" for other, reason in search.passed_over.items())
        return replace(stored, notes=(*stored.notes, *notes))
    with _blamed(path):
        stored = _by_format(path if isinstance(path, Series) else formats.header_of(Path(path)))
    if stored.components == "vector" and stored.values.shape[1] in (3, 4) and stored.values.itemsize == 1:
        stored = replace(stored, components="colour")  # SimpleITK saves colours as plain vectors
    if stored.values.dtype.kind not in "biuf":
        raise InputError(
            f"{path} holds complex numbers or records, where an image has real ones. Save their magnitude."
        )
    _check_geometry(stored.geometry, path)
    return stored


def read_geometry(path: Path) -> Geometry:
    """That of `opened`. Of a NIfTI file only the header is read."""
    if formats.suffix_of(path) not in formats.NIFTI:
        return opened(path).geometry
    from .nifti import nifti_geometry

    with _blamed(path):
        geometry = nifti_geometry(path)
    _check_geometry(geometry, path)
    return geometry


@contextmanager
def _blamed(path: object) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (InputError, ImportError, MemoryError):
        raise
    except Exception as error:  # each library has its own
        raise InputError(f"{path} cannot be read: {_cause(error)}") from error


def _check_geometry(geometry: Geometry, path: object) -> None:
    if len(geometry.shape) < 2:
        raise InputError(f"{path} is not a 2D or 3D image: it has {' x '.join(map(str, geometry.size[::-1]))} voxels.")
    if not (np.isfinite(geometry.steps).all() and np.isfinite(geometry.origin).all() and geometry.spacing.all()):
        raise InputError(f"{path} has a header whose spacing or origin is zero or not a number.")
    if np.linalg.det(geometry.directions.T @ geometry.directions) < 0.01:
        raise InputError(f"{path} has a header whose axes are sheared so far that they nearly coincide.")


def _by_format(source: Source) -> Stored:
    if isinstance(source, Path) and not source.stat().st_size:
        raise InputError(f"{source} is empty.")
    if isinstance(source, Series) or is_dicom(source):
        from .dicom import read_dicom

        return read_dicom(source, source.files if isinstance(source, Series) else [source])
    suffix = formats.suffix_of(source)
    if suffix in formats.NIFTI:
        from .nifti import read_nifti

        return read_nifti(source)
    if suffix in formats.PAIR_HEADERS + formats.MGH + formats.MINC:
        from .neuro import read_neuro

        return read_neuro(source)
    if suffix in formats.NRRD:
        from .nrrd_files import read_nrrd

        return read_nrrd(source)
    if suffix in formats.TIFF:
        from .tiff import read_tiff

        return read_tiff(source)
    if suffix in formats.PICTURES:
        from .pictures import read_picture

        return read_picture(source)
    return read_with_itk(source)


def _cause(error: Exception) -> str:
    text = str(error).strip()
    if "not wrapped" in text:
        return "it has more values in each voxel than an image or a vector field."
    if "MetaImageIO" in text:  # its own reason is that of the last system call, whatever that was
        return "its data are missing or cut short."
    detail = re.sub(r"^(\[nrrd\] \w+|.*\(0x\w+\)):", "", text.splitlines()[-1] if text else type(error).__name__)
    return f"it is cut short, damaged or not accessible ({detail.strip(' -.')})."
