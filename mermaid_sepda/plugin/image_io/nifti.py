"""Reads NIfTI and Analyze files: the header as ITK takes it, and the voxels with nibabel.

ITK fills a truncated file with whatever is at hand, turns NaN into zero, and does not know NIfTI-2.
"""

import glob
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.analyze import AnalyzeHeader
from nibabel.nifti1 import Nifti1Header, Nifti1Image, data_type_codes
from nibabel.nifti2 import Nifti2Header
from nibabel.openers import ImageOpener
from nibabel.volumeutils import apply_read_scaling, array_from_file
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray

from ...errors import InputError
from ..quiet import quiet
from .finding import suffix_of
from .header import Header, check_size, checked, read_header

VECTOR_INTENTS = (1005, 1006, 1007)
RAS_DISPLACEMENTS = 1006  # vectors that point along NIfTI's axes rather than ITK's


def read_nifti(path: Path) -> tuple[NDArray[np.float32], Header]:
    """The values, `[components, t, z, y, x]` less the axes that the file lacks."""
    paired = suffix_of(path) == ".hdr"
    with ImageOpener(str(path)) as file:
        stored = _stored_header(file.read(Nifti2Header.sizeof_hdr), paired)
        check_size(path, stored.get_data_shape())
        if stored.get_data_dtype().kind == "c":
            raise InputError(f"{path} holds complex numbers. Save their magnitude.")
        older, intent = _as_nifti1(stored), int(stored["intent_code"])
        header = checked(_as_itk_takes(older.binaryblock, ".nii" if older["magic"] == b"n+1" else ".hdr"), path)
        if len(header.sides) > 4 or (intent in VECTOR_INTENTS and header.components == 1):
            raise InputError(f"{path} has axes that are neither an image's, a time series' nor a vector field's.")
        if paired:
            with ImageOpener(str(_data_file(path))) as beside:
                values = _values(stored, beside, 0)
        else:
            values = _values(stored, file, stored.single_vox_offset)
    values = values.reshape(header.components, *header.sides[::-1])
    if intent == RAS_DISPLACEMENTS:
        values[:2] *= -1
    return values, header


def _stored_header(block: bytes, paired: bool) -> Any:
    kind: Any = Nifti2Header if Nifti2Header.may_contain_header(block) else Nifti1Header
    if not (kind.may_contain_header(block) or (paired and AnalyzeHeader.may_contain_header(block))):
        raise ValueError("it has no NIfTI header")
    stored = kind(block[: kind.sizeof_hdr], check=False)
    if int(stored["datatype"]) not in data_type_codes:
        raise ValueError("its data type is unknown")
    return stored


def _values(stored: Any, file: Any, least_offset: int) -> NDArray[np.float32]:
    shape, dtype = tuple(n or 1 for n in stored.get_data_shape()), stored.get_data_dtype()
    data = array_from_file(shape, dtype, file, max(stored.get_data_offset(), least_offset), mmap=False).T
    if dtype.names:
        data = np.moveaxis(structured_to_unstructured(data), -1, 0)
    elif stored["magic"].item().startswith(b"n"):  # Analyze has no scale
        data = apply_read_scaling(data, *stored.get_slope_inter())
    return np.ascontiguousarray(data, np.float32)


@lru_cache(16)
def _as_itk_takes(block: bytes, suffix: str) -> Header | None:
    """ITK has its own rules for the two transforms in a header. The files of a cohort often share theirs."""
    with quiet(), tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "header" + suffix)
        file.write_bytes(block + bytes(4))  # no extensions
        return read_header(str(file))


def _as_nifti1(stored: Any) -> Any:
    if not isinstance(stored, Nifti2Header):
        return stored
    older: Any = Nifti1Image(np.broadcast_to(np.float32(0), stored.get_data_shape()), stored.get_best_affine()).header
    older.set_xyzt_units(*stored.get_xyzt_units())
    older.set_intent(*stored.get_intent())
    return older


def _data_file(path: Path) -> Path:
    """The .img beside a .hdr, whatever the case of its suffix."""
    return next(path.parent.glob(glob.escape(path.stem) + ".[iI][mM][gG]"), path.with_suffix(".img"))
