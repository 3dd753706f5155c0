"""NIfTI files in and out, with nibabel.

ITK prefers a stale qform, fills a truncated file with whatever is at hand, turns NaN into zero, refuses any shear, does
not know NIfTI-2, and does not report a full disk.
"""

import contextlib
import logging
import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip
from nibabel.nifti1 import Nifti1Header, data_type_codes
from nibabel.nifti2 import Nifti2Header
from nibabel.spatialimages import HeaderDataError
from nibabel.volumeutils import apply_read_scaling, array_from_file
from numpy.lib.recfunctions import structured_to_unstructured

from ...errors import InputError
from .formats import PAIR_DATA, PAIR_HEADERS, beside, suffix_of
from .scan import Floats, Geometry
from .stored import DEFLATE, FROM_RAS, Stored, check_claim, check_size, from_affine, geometry_of

VECTOR_INTENTS = (1006, 1007)
RAS_DISPLACEMENTS = 1006  # vectors that point along NIfTI's axes rather than ITK's
UNITS = {1: 1e3, 3: 1e-3}  # metres and microns. Writers set millimetres whether they know the unit or not.
DIFFERENT = 0.1  # voxels between the two transforms, at a corner of the image
FORMS_DIFFER = "its sform and qform differ; the sform was used, as in nibabel, SPM and FSL"
SFORM_UNUSABLE = "its sform is singular, so the qform was used"


@dataclass(frozen=True)
class _Header:
    fields: Any
    sides: tuple[int, ...]  # x, y, z, t, components, and any further axes
    geometry: Geometry
    notes: tuple[str, ...]


def has_nifti_header(path: Path) -> bool:
    with _open(path) as file:
        return _kind(file.read(Nifti2Header.sizeof_hdr)) is not None


def read_nifti(path: Path) -> Stored:
    with _open(path) as file:
        header = _read_header(file)
        fields, intent = header.fields, int(header.fields["intent_code"])
        check_size(path, fields.get_data_shape())
        if math.prod(header.sides[5 if intent in VECTOR_INTENTS else 4 :]) > 1:
            raise InputError(f"{path} has axes that are neither an image's, a time series' nor a vector field's.")
        if suffix_of(path) in PAIR_HEADERS:
            data = data_file(path)
            with _open(data) as opened:
                values = _values(header, data, opened, 0)
        else:
            values = _values(header, path, file, fields.single_vox_offset)
    if colour := bool(values.dtype.names):
        values = np.moveaxis(structured_to_unstructured(values), -1, 0)
    else:
        values = apply_read_scaling(values, *fields.get_slope_inter())
    values = values.reshape(-1, header.sides[3], *header.geometry.size).swapaxes(0, 1)
    if intent == RAS_DISPLACEMENTS:
        values = values.astype(np.float32)
        values[:, :2] *= -1
    return Stored(values, header.geometry, "colour" if colour else "vector", notes=header.notes)


def nifti_geometry(path: Path) -> Geometry:
    with _open(path) as file:
        return _read_header(file).geometry


def _open(path: Path) -> Any:
    return igzip.open(path) if path.suffix.lower() == ".gz" else open(path, "rb")


def _read_header(file: Any) -> _Header:
    block = file.read(Nifti2Header.sizeof_hdr)
    if (kind := _kind(block)) is None:
        raise ValueError("it has no NIfTI header")
    return _parsed(kind, block[: kind.sizeof_hdr])


def data_file(header: Path) -> Path:
    if (data := beside(header, PAIR_DATA)) is None:
        raise InputError(f"{header} cannot be read: the .img file with its voxels is missing.")
    return data


def _kind(block: bytes) -> Any:
    return next((kind for kind in (Nifti1Header, Nifti2Header) if kind.may_contain_header(block)), None)


def _values(header: _Header, path: Path, file: Any, least_offset: int) -> Any:
    dtype, offset = header.fields.get_data_dtype(), max(header.fields.get_data_offset(), least_offset)
    packing = DEFLATE if path.suffix.lower() == ".gz" else 1
    check_claim(path, math.prod(header.sides) * dtype.itemsize, path.stat().st_size, packing)
    return array_from_file(header.sides, dtype, file, offset, mmap=False).T


@lru_cache(16)
def _parsed(kind: Any, block: bytes) -> _Header:
    """The files of a cohort often share their header, and then one `Geometry` and what it has worked out."""
    fields = kind(block, check=False)
    if int(fields["datatype"]) not in data_type_codes:
        raise ValueError("its data type is unknown")
    fields.check_fix(logging.Logger(__name__, logging.CRITICAL + 1), error_level=logging.CRITICAL)
    given = tuple(int(n) or 1 for n in fields.get_data_shape())
    sides = given + (1,) * (5 - len(given))
    flat = len(given) < 3 or (sides[2] == 1 and sides[4] == 2)
    space, scale = sides[: 3 - flat], UNITS.get(int(fields["xyzt_units"]) & 7)
    affine, notes = _best_affine(fields, space)
    if affine is None:  # the standard's "method 1", which ITK takes to be in its own axes
        steps = np.diag(fields["pixdim"][1 : len(space) + 1]).astype(float) * (scale or 1)
        return _Header(fields, sides, geometry_of(space, np.zeros(len(space)), steps, bool(scale)), notes)
    return _Header(fields, sides, from_affine(space, affine * (scale or 1), bool(scale)), notes)


def _best_affine(fields: Any, sides: tuple[int, ...]) -> tuple[Floats | None, tuple[str, ...]]:
    sform, qform = fields.get_sform(coded=True)[0], None
    if sform is None:
        return fields.get_qform(coded=True)[0], ()
    with contextlib.suppress(ValueError, HeaderDataError):  # it is not needed
        qform = fields.get_qform(coded=True)[0]
    if qform is None:
        return sform, ()
    axes = [axis for axis, n in enumerate(sides) if n > 1]
    if not np.isfinite(sform).all() or np.linalg.matrix_rank(sform[:3, axes]) < len(axes):
        return qform, (SFORM_UNUSABLE,)
    reach = abs(sform - qform)[:3, [*range(len(sides)), 3]] @ [*(n - 1 for n in sides), 1]
    voxel = np.linalg.norm(sform[:3, axes], axis=0).min(initial=np.inf)
    return sform, (FORMS_DIFFER,) * bool(reach.max() > DIFFERENT * voxel)


@lru_cache(16)
def nifti_header(geometry: Geometry, components: int, dtype: str) -> bytes:
    """All that precedes the voxels, laid out as ITK lays out an image or a vector field."""
    dim, affine, header = len(geometry.size), np.eye(4), Nifti1Header()
    affine[:3, :dim], affine[:3, 3] = FROM_RAS[:, None] * geometry.steps[:, ::-1], FROM_RAS * geometry.origin
    fields: Any = header
    fields.set_data_dtype(dtype)
    fields.set_data_shape(geometry.size[::-1] + ((1,) * (4 - dim) + (components,) if components > 1 else ()))
    fields.set_intent("vector" if components > 1 else "none")
    fields.set_xyzt_units("mm" if geometry.unit == "mm" else "unknown")
    fields.set_qform(affine, "scanner")
    fields.set_sform(affine, "scanner")
    fields.set_data_offset(header.single_vox_offset)
    return header.binaryblock + bytes(4)  # no extensions
