"""The points of `--landmarks` and `--points`: a table, or one of 3D Slicer's markups files."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic

from ..errors import InputError
from ..plugin.image_io import Geometry
from ..plugin.image_io.scan import AXES, Floats
from ..plugin.image_io.stored import FROM_RAS, millimetres
from ..report.json_files import read_json
from ..report.reading_tables import Table, read_table, read_text

TARGET_PREFIXES, SOURCE_PREFIXES = ("target", "fixed", "r", ""), ("source", "moving", "t")
SLICER_FRAMES = {"RAS": FROM_RAS, "0": FROM_RAS, "LPS": np.ones(3), "1": np.ones(3)}
MARKUPS = (".fcsv", ".json")
FCSV_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label"


@dataclass(frozen=True)
class Landmarks:
    names: list[str]
    target: Floats  # [n, d], voxels of the target
    source: Floats | None  # where they are known to lie, in voxels of the source's own grid
    in_voxels: tuple[bool, bool] = (False, False)  # whether the file gave each of the two as voxel indices


def read_landmarks(path: Path, target: Geometry, source: Geometry) -> Landmarks:
    if path.suffix.lower() in MARKUPS:
        return Landmarks(*read_points(path, target), None)
    table, names = _table(path, TARGET_PREFIXES, target)
    given, known = _columns(table.header, TARGET_PREFIXES, target), _columns(table.header, SOURCE_PREFIXES, source)
    found = _points(table, given, target), _points(table, known, source) if known else None
    return Landmarks(names, *found, (_are_voxels(given), _are_voxels(known)))


def read_points(path: Path, geometry: Geometry) -> tuple[list[str], Floats]:
    """The names and voxels `[n, d]` of points on one image. A table's columns have no prefix."""
    if path.suffix.lower() not in MARKUPS:
        table, names = _table(path, [""], geometry)
        return names, _points(table, _columns(table.header, [""], geometry), geometry)
    names, world = (_fiducials if path.suffix.lower() == ".fcsv" else _markups)(path)
    if not names:
        raise InputError(f"{path} holds no points.")
    return names, _inside(geometry.to_index(world), geometry, [f"{path}: point {name}" for name in names])


def _table(path: Path, prefixes: Sequence[str], geometry: Geometry) -> tuple[Table, list[str]]:
    """With the points' names."""
    expected = f"the columns {', '.join(AXES[::-1][: len(geometry.shape)])}, or x, y and z"
    table = read_table(path, lambda names: bool(_columns(names, prefixes, geometry)), expected)
    column = next((name for name in ("name", "label") if name in table.header), None)
    texts = table.texts(column, optional=True).values() if column else [""] * len(table.rows)
    return table, [text or str(number) for number, text in enumerate(texts, 1)]


def _columns(header: Sequence[str], prefixes: Sequence[str], geometry: Geometry) -> list[str]:
    """Voxel indices in array order if the header has any, or else the world's axes that the image extends along.

    Those are x, y and z, or as Slicer exports them l, p and s or r, a and s.
    """
    spelt = {re.sub("(?<=col)umn$|(?<=[xyz])mm$|(?<=col|row)px$", "", name): name for name in header}
    worlds = [[letters[axis] for axis in geometry.world_axes] for letters in ("xyz", "lps", "ras")]
    for needed, axes in zip((any, any, all, all), (AXES[-len(geometry.shape) :], *worlds), strict=True):
        for prefix in prefixes:
            if needed(prefix + axis in spelt for axis in axes[-2:]):
                return [spelt.get(prefix + axis, prefix + axis) for axis in axes]
    return []


def _are_voxels(columns: list[str]) -> bool:
    return bool(columns) and "col" in columns[-1]


def _points(table: Table, columns: list[str], geometry: Geometry) -> Floats:
    reach = max(geometry.shape) if _are_voxels(columns) else abs(geometry.origin).max() + 2 * geometry.grid.scale
    points = np.array([list(table.numbers(column, reach).values()) for column in columns]).T
    where = [f"{table.path}, line {line}: the point in {', '.join(columns)}" for line in table.rows]
    if _are_voxels(columns):
        return _inside(points, geometry, where, "Voxels count from 0.")
    world = np.tile(geometry.origin, (len(points), 1))
    world[:, geometry.world_axes] = points * np.where([column[-1] in "ra" for column in columns], -1, 1)
    return _inside(geometry.to_index(world), geometry, where, "x runs to the left and y to the back (LPS).")


def _inside(points: Floats, geometry: Geometry, where: list[str], advice: str = "") -> Floats:
    for place, point in zip(where, points, strict=True):
        if not (abs(point + 0.5 - np.divide(geometry.shape, 2)) <= np.divide(geometry.shape, 2)).all():
            raise InputError(f"{place} lies outside the image. {advice}".strip())
    return points


def _fiducials(path: Path) -> tuple[list[str], Floats]:
    """Slicer's `.fcsv`, whose header is in comments. Files from before it stated the frame are in RAS."""
    text = read_text(path)
    header = {key.lower(): value for key, value in re.findall(r'^"?# *(\w+) *= *(.*?)[",; \t]*$', text, re.MULTILINE)}
    frame = header.get("coordinatesystem", "RAS").upper()
    if frame not in SLICER_FRAMES:
        raise InputError(f"{path} has the coordinate system {frame}, where RAS or LPS is needed.")
    columns = re.split("[,;\t]", header.get("columns", FCSV_COLUMNS))
    delimiter = ";" if ";" in header.get("columns", "") else ","
    lines = enumerate(csv.reader(text.split("\n"), delimiter=delimiter), 1)
    rows = {
        line: [cell.strip() for cell in row]
        for line, row in lines
        if "".join(row).strip() and not row[0].startswith("#")
    }
    table = Table(path, [column.strip() for column in columns], rows, delimiter)
    points = np.array([list(table.numbers(axis, 1e3).values()) for axis in "xyz"]).T
    labels = table.texts("label", optional=True).values() if "label" in table.header else [""] * len(rows)
    return [label or str(number) for number, label in enumerate(labels, 1)], points * SLICER_FRAMES[frame]


class _ControlPoint(pydantic.BaseModel):
    label: str = ""
    position: tuple[pydantic.FiniteFloat, pydantic.FiniteFloat, pydantic.FiniteFloat] | Literal[""] | None = None
    positionStatus: str = "defined"


class _Markup(pydantic.BaseModel):
    coordinateSystem: Literal["LPS", "RAS"] = "LPS"
    coordinateUnits: str | tuple[str, str, str] = "mm"  # the latter is a code, its scheme and its meaning
    controlPoints: list[_ControlPoint] = []


class _Markups(pydantic.BaseModel):
    markups: list[_Markup]


def _markups(path: Path) -> tuple[list[str], Floats]:
    """Slicer's `.mrk.json`. Points that were never placed are left out."""
    try:
        markups = _Markups.model_validate(read_json(path)).markups
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"][:5]))
        raise InputError(f"{path} is not a Slicer markups file: {place}: {first['msg']}.") from error
    names: list[str] = []
    points: list[Any] = []
    for markup in markups:
        unit = markup.coordinateUnits if isinstance(markup.coordinateUnits, str) else markup.coordinateUnits[0]
        if (length := millimetres(unit)) is None:
            raise InputError(f'{path} gives its points in "{unit}", which is not a metric length.')
        for point in markup.controlPoints:
            if point.position and point.positionStatus == "defined":
                names.append(point.label or str(len(names) + 1))
                points.append(np.array(point.position) * SLICER_FRAMES[markup.coordinateSystem] * length)
    return names, np.array(points)
