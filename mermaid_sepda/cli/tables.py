"""The tables that users bring: longitudinal pairs and landmarks."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

import numpy as np

from ..errors import InputError
from ..plugin.image_io import Geometry
from ..plugin.image_io.scan import Floats
from ..report.tables import Table, read_table

YEARS = {"years": 1.0, "months": 1 / 12, "weeks": 7 / 365.25, "days": 1 / 365.25}
VOXEL_COLUMNS = ("slice", "row", "col")
TARGET_PREFIXES, SOURCE_PREFIXES = ("target", "fixed", "r", ""), ("source", "moving", "t")


@dataclass(frozen=True)
class Visits:
    baselines: list[Path]
    followups: list[Path]
    years: list[float]


def read_pairs(path: Path) -> Visits:
    """File names are relative to the table. The interval's column is named for its unit."""
    expected = f"the columns baseline, followup and one of {', '.join(YEARS)}"
    table = read_table(path, lambda names: {"baseline", "followup"} <= set(names), expected)
    units = [unit for unit in YEARS if unit in table.header]
    if len(units) != 1:
        raise InputError(f"{path} needs {expected}.")
    files: dict[str, list[Path]] = {"baseline": [], "followup": []}
    for column, found in files.items():
        for line, name in table.texts(column).items():
            name = name.replace("\\", "/")  # from Windows; and macOS writes an accent as a character of its own
            spellings = [path.parent / text for text in (name, normalize("NFC", name), normalize("NFD", name))]
            if not (existing := [file for file in spellings if file.exists()]):
                raise InputError(f"{path}, line {line}: {spellings[0]} does not exist.")
            found.append(existing[0])
    intervals, seen = table.numbers(units[0]), set()
    for (line, interval), *pair in zip(intervals.items(), *files.values(), strict=True):
        if not 0 < interval * YEARS[units[0]] < 150:
            raise InputError(f"{path}, line {line}: {interval:g} {units[0]} is not a time between two visits.")
        if pair[0] == pair[1] or tuple(pair) in seen:
            raise InputError(f"{path}, line {line}: this pair repeats a file or an earlier line.")
        seen.add(tuple(pair))
    return Visits(files["baseline"], files["followup"], [time * YEARS[units[0]] for time in intervals.values()])


@dataclass(frozen=True)
class Landmarks:
    names: list[str]
    target: Floats  # [n, d], voxels of the target
    source: Floats | None  # where they are known to lie, in voxels of the source's own grid


def read_landmarks(path: Path, target: Geometry, source: Geometry) -> Landmarks:
    expected = f"the columns {', '.join(VOXEL_COLUMNS[::-1][: len(target.shape)])}, or x, y and z"
    table = read_table(path, lambda names: bool(_columns(names, TARGET_PREFIXES, target)), expected)
    points = _points(table, _columns(table.header, TARGET_PREFIXES, target), target)
    known = _columns(table.header, SOURCE_PREFIXES, source)
    names = table.texts("name").values() if "name" in table.header else map(str, range(1, len(points) + 1))
    return Landmarks(list(names), points, _points(table, known, source) if known else None)


def _columns(header: Sequence[str], prefixes: Sequence[str], geometry: Geometry) -> list[str]:
    """Voxel indices in array order if the header has any, or else the world's axes that the image extends along."""
    for axes in (VOXEL_COLUMNS[-len(geometry.shape) :], ["xyz"[axis] for axis in geometry.world_axes]):
        for prefix in prefixes:
            if any(prefix + axis in header for axis in axes[-2:]):
                return [prefix + axis for axis in axes]
    return []


def _points(table: Table, columns: list[str], geometry: Geometry) -> Floats:
    points = np.array([list(table.numbers(column).values()) for column in columns]).T
    in_voxels = columns[-1].endswith("col")
    if not in_voxels:
        world = np.tile(geometry.origin, (len(points), 1))
        world[:, geometry.world_axes] = points
        points = geometry.to_index(world)
    for line, point in zip(table.rows, points, strict=True):
        if (point < -0.5).any() or (point > np.array(geometry.shape) - 0.5).any():
            frame = "Voxels count from 0." if in_voxels else "x runs to the left and y to the back (LPS)."
            raise InputError(f"{table.path}, line {line}: {', '.join(columns)} lie outside the image. {frame}")
    return points
