"""Reads the scans of a cohort, in which NaN and a CT scanner's padding stand for no data."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from ...errors import InputError
from ...geometry.gaps import without_padding
from .finding import Source
from .reading import read_images
from .scan import Scan


def read_with_gaps(path: Source) -> list[Scan]:
    return [mark_gaps(scan) for scan in read_images(path, nan=True)]


def mark_gaps(scan: Scan) -> Scan:
    """Where the scan has no data it is not `measured`, and has its least value."""
    data = without_padding(torch.from_numpy(np.require(scan.data, np.float32, ["C", "W"]))[None])[0].numpy()
    if (gaps := np.isnan(data)).all():
        raise InputError(f"{scan.name} contains NaN only, so it has no data.")
    if not gaps.any():
        return scan
    measured = ~gaps if scan.measured is None else scan.measured & ~gaps
    return replace(scan, data=np.where(gaps, np.nanmin(data), data), measured=measured)


def with_nan(scan: Scan) -> NDArray[np.float32]:
    return scan.data if scan.measured is None else np.where(scan.measured, scan.data, np.float32("nan"))
