"""NRRD files, with pynrrd. ITK ignores their units, and cannot read a list of images or a slice in 3D space."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import nrrd
import numpy as np

from ...errors import InputError
from .formats import companions
from .itk_files import read_with_itk
from .scan import Floats, Geometry
from .stored import Stored, check_size, geometry_of, millimetres

TO_LPS = {"right-anterior-superior": (-1, -1, 1), "ras": (-1, -1, 1), "left-anterior-superior": (1, -1, 1)}
TO_LPS["las"] = TO_LPS["left-anterior-superior"]
SPATIAL, SERIES = ("domain", "space", "???", "none"), ("list", "time", "???", "none", "domain")


def read_nrrd(path: Path) -> Stored:
    with open(path, "rb") as file:
        header = nrrd.read_header(_header_lines(file))
        sizes = [int(n) for n in header["sizes"]]
        kinds = [kind.lower() for kind in header.get("kinds", ["domain"] * len(sizes))]
        axes = _spatial_axes(header, kinds)
        others = [axis for axis in range(len(sizes)) if axis not in axes]
        check_size(path, [sizes[axis] for axis in axes + others])
        if sum(sizes[axis] > 1 for axis in others) > 1:
            raise InputError(f"{path} has axes that are neither an image's, a time series' nor a vector field's.")
        geometry = _geometry(header, axes, path)
        data, values = companions(path), None
        header |= {"datafile": str(data[0].absolute())} if data else {}  # with any accents in its name
        if len(data) < 2:
            with contextlib.suppress(nrrd.NRRDError):
                values = nrrd.read_data(header, file, str(path)).transpose(others + axes[::-1])
    if values is None:  # pynrrd lacks hex, a file for each slice, and padding after the data
        values = read_with_itk(path).values.swapaxes(0, 1)
    kind = next((kinds[axis] for axis in others if sizes[axis] > 1), "vector")
    components: Any = "colour" if "color" in kind else "list" if kind in SERIES else "vector"
    values = values.reshape(1, math.prod(sizes[axis] for axis in others), *geometry.size)
    return Stored(values, geometry, components)


def _header_lines(file: BinaryIO) -> Iterator[bytes]:
    """pynrrd drops what is not ASCII, which would make metres of micrometres, and takes a list of files for fields."""
    for line in file:
        yield re.sub(rb"\xc2?\xb5|\xce\xbc", b"u", line)
        if line.startswith((b"data file: LIST", b"datafile: LIST")):
            return


def _spatial_axes(header: Any, kinds: list[str]) -> list[int]:
    if "space directions" not in header:
        return [axis for axis, kind in enumerate(kinds) if kind in SPATIAL][:3]
    steps = np.array(header["space directions"], float)
    return [axis for axis, step in enumerate(steps[:, :3]) if np.isfinite(step).all() and kinds[axis] != "time"][:3]


def _geometry(header: Any, axes: list[int], path: Path) -> Geometry:
    if "space directions" in header:
        steps = np.array(header["space directions"], float)[axes, :3].T
        origin = np.nan_to_num(header.get("space origin", np.zeros(3)))[: len(steps)]
        signs = np.array(TO_LPS.get(header.get("space", "").lower().removesuffix("-time").removesuffix("t"), [1] * 3))
        steps, origin = steps * signs[: len(steps), None], origin * signs[: len(steps)]
        units = header.get("space units", [])[: len(steps)]
    else:
        spacing, low = (_along(header, field, axes) for field in ("spacings", "axis mins"))
        spacing = np.nan_to_num(spacing, nan=1)
        centred = np.array(header.get("centerings", header.get("centers", ["cell"] * header["dimension"])))[axes]
        steps, origin = np.diag(spacing), np.nan_to_num(low + (centred != "node") * spacing / 2)
        units = [header["units"][axis] for axis in axes] if "units" in header and "spacings" in header else []
    lengths = [millimetres(unit) for unit in units]
    for unit, length in zip(units, lengths, strict=True):
        if length is None and unit.lower().removesuffix("s") not in ("", "px", "pixel", "voxel"):
            raise InputError(f'{path} gives its spacing in "{unit}", which is not a metric length.')
    declared = len(lengths) == len(steps) and all(lengths)
    scale = np.array(lengths if declared else [1.0] * len(steps))
    return geometry_of([header["sizes"][axis] for axis in axes], origin * scale, steps * scale[:, None], declared)


def _along(header: Any, field: str, axes: list[int]) -> Floats:
    return np.array(header.get(field, [np.nan] * header["dimension"]), float)[axes]
