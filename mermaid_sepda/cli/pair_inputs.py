"""The files of one pair, read and brought onto the target's grid."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..plugin.image_io import Placement, Scan, read_image
from ..plugin.image_io.alignment import Align
from ..plugin.image_io.levels import require_deformable
from ..plugin.image_io.transforms import read_affine
from .landmarks import Landmarks, read_landmarks
from .options import labels_on, mask_on
from .placing import placed


@dataclass(frozen=True)
class PairFiles:
    source: Path
    target: Path
    mask: Path | None = None
    source_mask: Path | None = None
    labels: Path | None = None
    target_labels: Path | None = None
    landmarks: Path | None = None
    initial: Path | None = None


@dataclass(frozen=True)
class PairInputs:
    """Both masks lie on the target's grid, and each image's labels on its own. `notes` are by file name."""

    files: PairFiles
    source: Scan
    target: Scan
    placement: Placement
    mask: NDArray[np.bool_] | None
    source_mask: NDArray[np.bool_] | None
    labels: NDArray[Any] | None
    target_labels: NDArray[Any] | None
    landmarks: Landmarks | None
    notes: dict[str, tuple[str, ...]]

    @classmethod
    def read(cls, files: PairFiles, align: Align, movable: bool) -> Self:
        """A source is `movable` if an affine part is to be fitted."""
        if files.target_labels and not files.labels:
            raise InputError(f"{files.target_labels} is to be compared with the source's labels: give those too.")
        if files.initial and align != "auto":
            raise InputError(f"{files.initial} says where the source lies, so it does not go with --align {align}.")
        source, target = read_image(files.source), read_image(files.target)
        notes = {scan.name: scan.notes for scan in (source, target)}
        for scan in (source, target):
            require_deformable(scan)
        if files.initial is None:
            placement = placed(source, target, align, movable)
        else:
            if source.data.ndim != target.data.ndim:
                raise InputError(f"{source.name} is {source.data.ndim}D, but {target.name} is {target.data.ndim}D.")
            placement = read_affine(files.initial, source.geometry, target.geometry)
        known = placement.covered(_counted(files.source_mask, source, notes))
        if not known.any():
            raise InputError(f"{files.source_mask or source.name} has no voxel within the target's field of view.")
        return cls(
            files,
            source,
            target,
            placement,
            _counted(files.mask, target, notes),
            None if known.all() else known,
            labels_on(files.labels, source, notes) if files.labels else None,
            labels_on(files.target_labels, target, notes) if files.target_labels else None,
            _landmarks(files.landmarks, target, source) if files.landmarks else None,
            notes,
        )


def _counted(path: Path | None, scan: Scan, notes: dict[str, tuple[str, ...]]) -> NDArray[np.bool_] | None:
    return mask_on(
        path, scan.geometry, np.ones(scan.data.shape, bool) if scan.measured is None else scan.measured, notes
    )


def _landmarks(path: Path, target: Scan, source: Scan) -> Landmarks:
    points = read_landmarks(path, target.geometry, source.geometry)
    for scan, in_voxels in zip((target, source), points.in_voxels, strict=True):
        if scan.resampled and in_voxels:
            raise InputError(
                f"{path} counts voxels of {scan.name}, which was resampled since its slices are uneven or tilted. "
                "Give the points as x, y and z."
            )
    return points
