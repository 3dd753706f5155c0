"""Analyze, FreeSurfer's MGH and MINC files, as nibabel places them.

ITK takes MINC's RAS coordinates for its own, and does not know SPM's scale, origin and `.mat` file.
"""

import math
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.fileholders import FileHolder
from nibabel.openers import ImageOpener

from ...errors import InputError
from ..quiet import quiet
from .formats import MGH, MINC, beside, stem_of, suffix_of
from .nifti import data_file, has_nifti_header, read_nifti
from .stored import ANY_CODEC, DEFLATE, Stored, check_claim, check_size, from_affine


def read_neuro(path: Path) -> Stored:
    suffix, data, files = suffix_of(path), path, {}
    if suffix in MINC:
        with ImageOpener(str(path)) as file:
            kind: Any = nibabel.Minc1Image if file.read(3) == b"CDF" else nibabel.Minc2Image
    elif suffix in MGH:
        kind = nibabel.MGHImage
    elif has_nifti_header(path):
        return read_nifti(path)
    else:
        kind, data = nibabel.Spm2AnalyzeImage, data_file(path)
        files = {"header": path, "mat": beside(path, (".mat",)) or path.with_name(f"{stem_of(path)}.mat")}
    with quiet():  # it logs what it mends in a header
        holders = {part: FileHolder(str(file)) for part, file in (files | {"image": data}).items()}
        image = kind.from_file_map(holders, mmap=False)
    sides, affine = tuple(map(int, image.shape)), np.array(image.affine, float)
    if suffix in MINC:  # its slowest axis comes first
        sides, affine[:, :3] = sides[::-1], affine[:, 2::-1].copy()
    check_size(path, sides)
    if math.prod(sides[4:]) > 1:
        raise InputError(f"{path} has axes that are neither an image's nor a time series'.")
    packing = ANY_CODEC if suffix in MINC else DEFLATE if data.name.lower().endswith(("gz", ".mgz")) else 1
    check_claim(data, math.prod(sides) * image.get_data_dtype().itemsize, data.stat().st_size, packing)
    values, geometry = np.asarray(image.dataobj), from_affine(sides[:3], affine, declared=suffix in MGH)
    return Stored((values if suffix in MINC else values.T).reshape(-1, 1, *geometry.size), geometry)
