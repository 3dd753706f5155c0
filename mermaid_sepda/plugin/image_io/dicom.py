"""Stacks a DICOM series by where each slice says that it lies.

ITK spaces the slices evenly along their normal whatever their positions are, and casts all to the first one's type.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...errors import InputError
from .dicom_slices import Slice, read_slices
from .scan import Floats
from .stored import Stored, check_size, geometry_of, plain_geometry

SAME_PLACE = 0.01  # of a pixel
ROUNDING = 0.02  # mm: positions are decimal text, often with two digits
GAP = 1.5  # slices are missing where the step is this much longer than the steps beside it and than a slice is thick


def read_dicom(name: object, files: Sequence[Path]) -> Stored:
    slices: list[Slice] = []
    for file in files:
        slices += read_slices(file)
        check_size(name, (*slices[0].values.shape[:0:-1], 1, len(slices)))
    slices, notes = _one_stack(name, slices)
    first = slices[0]
    if len(slices) > 1 and any(one.position is None for one in slices) and not _time_tag([slices]):
        raise InputError(f"{name} is a DICOM series whose {len(slices)} slices do not give their positions.")
    in_plane = first.directions * (1 if first.spacing is None else first.spacing)
    normal, pixel = np.cross(*first.directions.T), np.linalg.norm(in_plane, axis=0).min()
    levels = _in_time(name, _by_place(slices, normal, SAME_PLACE * pixel))
    places = np.array([_place(level[0]) for level in levels])
    step = (places[-1] - places[0]) / (len(places) - 1) if len(places) > 1 else normal * (first.thickness or 1)
    depths = (places - places[0]) @ normal / (step @ normal)
    astray = places[0] + depths[:, None] * step - np.array([[*map(_place, level)] for level in levels]).swapaxes(0, 1)
    if np.linalg.norm(astray, axis=-1).max() > pixel / 2:
        raise InputError(f"{name} is a DICOM series whose slices do not lie along one line.")
    sides = (*first.values.shape[:0:-1], len(levels))
    check_size(name, (*sides, len(levels[0])), len(first.values))
    values = np.array([[one.values for one in level] for level in levels]).transpose(1, 2, 0, 3, 4)
    if first.spacing is None:
        geometry = plain_geometry(sides[::-1])
    else:
        geometry = geometry_of(sides, places[0], np.column_stack([in_plane, step]), declared=True)
    stored = Stored(values, geometry, "colour", first.palette, notes=notes)
    if abs(depths - np.arange(len(depths))).max() < np.clip(ROUNDING / np.linalg.norm(step), 0.01, 0.1):  # of a step
        return stored
    steps, thick = np.diff(places @ normal), np.array([level[0].thickness for level in levels])
    return replace(stored, depths=depths, gaps=_gaps(steps, thick))


def _place(one: Slice) -> Floats:
    return np.zeros(3) if one.position is None else one.position


def _one_stack(name: object, slices: list[Slice]) -> tuple[list[Slice], tuple[str, ...]]:
    """Some scanners put a picture of the planned slices into the series."""
    stacks: list[list[Slice]] = []
    for one in slices:
        if (stack := next((stack for stack in stacks if _parallel(stack[0], one)), None)) is None:
            stacks.append(stack := [])
        stack.append(one)
    *others, largest = sorted(stacks, key=len)
    if others and (len(others[-1]) > 1 or len(largest) < 2 * len(others) + 2):
        raise InputError(f"{name} is a DICOM series of {len(stacks)} stacks of slices that differ in angle or size.")
    return largest, tuple(f"{stack[0].file.name} lies in another plane, and was passed over" for stack in others)


def _parallel(one: Slice, other: Slice) -> bool:
    sizes = [np.zeros(2) if s.spacing is None else s.spacing for s in (one, other)]
    alike = one.values.shape == other.values.shape and abs(sizes[0] - sizes[1]).max() <= 1e-3 * sizes[0].max()
    return bool(alike and abs(one.directions - other.directions).max() < 2e-3)


def _by_place(slices: list[Slice], normal: Floats, tolerance: float) -> list[list[Slice]]:
    """The slices at each position along the normal. A copy of a file counts once."""
    levels: list[list[Slice]] = []
    for one in sorted(slices, key=lambda one: _place(one) @ normal):
        if not levels or (_place(one) - _place(levels[-1][0])) @ normal > tolerance:
            levels.append([one])
        elif not any(_copy(one, other) for other in levels[-1]):
            levels[-1].append(one)
    return levels


def _copy(one: Slice, other: Slice) -> bool:
    return (one.times, one.contrast) == (other.times, other.contrast) and np.array_equal(one.values, other.values)


def _time_tag(levels: list[list[Slice]]) -> str | None:
    """An attribute that tells the slices at every position apart."""
    for tag in levels[0][0].times:
        if all(len({one.times[tag] for one in level if tag in one.times}) == len(level) for level in levels):
            return tag
    return None


def _in_time(name: object, levels: list[list[Slice]]) -> list[list[Slice]]:
    """Positions may repeat as the frames of a 4D image do."""
    fullest = max(levels, key=len)
    if len(fullest) == 1:
        return levels
    repeats = f"{name} is a DICOM series with repeated slice positions ({fullest[0].file.name}, {fullest[1].file.name})"
    if tags := [tag for tag in fullest[0].contrast if len({one.contrast[tag] for one in fullest}) > 1]:
        raise InputError(f"{repeats}, which differ in {tags[0]}. Put the files of one kind in a folder of their own.")
    if any(len(level) < len(fullest) for level in levels):
        raise InputError(f"{repeats}, but not every position repeats as often. Remove the surplus slices.")
    if (tag := _time_tag(levels)) is None:
        raise InputError(f"{repeats}, and no time or acquisition number that tells them apart.")
    return [sorted(level, key=lambda one: one.times[tag]) for level in levels]


def _gaps(steps: Floats, thickness: Floats) -> np.ndarray:
    """Whether slices are missing within each of `steps`. Thicker slices that follow thinner ones leave no gap."""
    thick = (thickness[:-1] + thickness[1:]) / 2
    around = np.pad(steps, 1, mode="reflect")
    beside = np.where(thick > 0, np.minimum(around[:-2], around[2:]), np.maximum(around[:-2], around[2:]))
    return np.asarray(steps > GAP * np.maximum(beside, thick))
