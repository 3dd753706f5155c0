"""Catch the files that ITK would misread in silence, and recast the ones that it cannot open.

ITK fills a truncated NIfTI, JPEG or TIFF with whatever is at hand, turns NaN in a NIfTI into zero, multiplies grey by
alpha, and knows neither NIfTI-2 nor every suffix in capitals.
"""

import glob
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ...geometry.grid import MAX_SIDE, MAX_VOXELS
from .finding import NIFTI, PICTURES, suffix_of

MAX_VALUES = 2**30  # in one file, all frames and components together


def check_size(path: Path, sides: Sequence[int], components: int = 1) -> None:
    """Refuse a header, with `sides` in the order x, y, z, t, before anything is allocated for it."""
    if max(sides[:3]) > MAX_SIDE or math.prod(sides[:3]) > MAX_VOXELS or math.prod(sides) * components > MAX_VALUES:
        raise InputError(
            f"{path} has {' x '.join(map(str, sides))} voxels, past the limit of {MAX_SIDE} a side, "
            f"{MAX_VOXELS} an image or {MAX_VALUES} a file."
        )


def screened(path: Path, scratch: Path) -> Path:
    """A file that ITK reads as `path` is meant: `path` itself, or a copy in `scratch`."""
    suffix = suffix_of(path)
    readable = path if path.name.endswith(suffix) else _in_lower_case(path, suffix, scratch)
    if suffix in NIFTI:
        return _nifti(readable, path, scratch)
    return _picture(readable, path, scratch) if suffix in PICTURES else readable


def _in_lower_case(path: Path, suffix: str, scratch: Path) -> Path:
    stem = path.name[: -len(suffix)]
    for data in path.parent.glob(glob.escape(stem) + ".*"):  # a header may keep its data in a file beside it
        if data.is_file() and not suffix_of(data):
            shutil.copyfile(data, scratch / (data.name if suffix != ".hdr" else stem + data.name[len(stem) :].lower()))
    return Path(shutil.copyfile(path, scratch / (stem + suffix)))


def _nifti(file: Path, path: Path, scratch: Path) -> Path:
    import nibabel

    image: Any = nibabel.load(file, mmap=False)
    check_size(path, [int(n) for n in image.shape])
    data = np.asanyarray(image.dataobj)
    if data.dtype.kind == "c":
        raise InputError(f"{path} holds complex numbers. Save their magnitude.")
    if data.dtype.kind == "f" and not np.isfinite(data).all():
        raise InputError(f"{path} contains NaN or infinite values.")
    if not isinstance(image.header, nibabel.Nifti2Header):
        return file
    older = nibabel.Nifti1Image(data.astype(np.float32), image.affine)
    older.header.set_xyzt_units(*image.header.get_xyzt_units())
    older.header.set_intent(*image.header.get_intent())
    older.to_filename(scratch / "recast.nii")
    return scratch / "recast.nii"


def _picture(file: Path, path: Path, scratch: Path) -> Path:
    from PIL import Image, ImageSequence, UnidentifiedImageError

    try:
        picture = Image.open(file)
    except UnidentifiedImageError:
        if file.suffix.startswith(".tif"):  # ITK knows sample formats that Pillow does not
            return file
        raise
    with picture:
        check_size(path, picture.size)
        for page in ImageSequence.Iterator(picture):
            page.load()
        if picture.mode not in ("LA", "1"):
            return file
        picture.convert("L").save(scratch / "recast.png")
    return scratch / "recast.png"
