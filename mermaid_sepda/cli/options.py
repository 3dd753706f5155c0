"""From the options that several commands share to what the core takes."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import InputError
from ..plugin.arrays import read_array
from ..plugin.image_io import Geometry, Placement, Scan, read_labels, read_mask


def check_device(device: str) -> None:
    """It must compute, in double precision too, and hand its results back."""
    try:
        with warnings.catch_warnings(action="ignore"):
            (torch.ones(2, dtype=torch.float64).to(device) * 2).sum().item()
    except Exception as error:  # torch asserts that it was built with CUDA, and fails to import other backends
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise InputError(f"--device {device} is not available: {cause}.") from error


def on_device(array: Any, device: str) -> torch.Tensor:
    return torch.as_tensor(array).to(device)


def mask_on(
    path: Path | None, geometry: Geometry, covered: NDArray[np.bool_], notes: dict[str, tuple[str, ...]]
) -> NDArray[np.bool_] | None:
    """The user's mask on `geometry`, within what the images cover. None if that is everything. Adds to `notes`."""
    if path is not None:
        scan = _bare_mask(path, geometry) if path.suffix.lower() in (".npy", ".npz") else read_mask(path)
        notes[scan.name] = scan.notes
        covered = covered & Placement.between(scan.geometry, geometry, scan.name).labels(scan.data != 0)
        if not covered.any():
            raise InputError(f"{path} is 0 wherever the images have data.")
    return None if covered.all() else covered


def _bare_mask(path: Path, geometry: Geometry) -> Scan:
    values = np.squeeze(read_array(str(path), "mask", "--mask"))
    if values.shape != geometry.shape:
        raise InputError(f"{path} has shape {values.shape}, but the images have {geometry.shape}.")
    return Scan(values, geometry, str(path))


def labels_on(path: Path, image: Scan, notes: dict[str, tuple[str, ...]]) -> NDArray[np.signedinteger[Any]]:
    """Labels on the grid of the `image` that they belong to. Adds to `notes`."""
    scan = read_labels(path)
    notes[scan.name] = scan.notes
    return Placement.between(scan.geometry, image.geometry, scan.name).labels(scan.data)


def voxel_of(slices: str | None, geometry: Geometry) -> list[int] | None:
    """The voxel that `--slices` names, in array-axis order."""
    if slices is None:
        return None
    words, sides = slices.replace(",", " ").split(), geometry.shape[::-1]
    if (
        len(sides) != 3
        or len(words) != 3
        or not all(x.isdecimal() and int(x) < n for x, n in zip(words, sides, strict=True))
    ):
        raise InputError(f"--slices must be COL,ROW,SLICE of a voxel in a volume. This grid has {described(geometry)}.")
    return [int(word) for word in reversed(words)]


def described(geometry: Geometry) -> str:
    sides, spacing = (" x ".join(f"{v:.4g}" for v in values[::-1]) for values in (geometry.shape, geometry.spacing))
    return f"{sides} voxels" + (f" of {spacing} mm" if geometry.unit == "mm" else "")
