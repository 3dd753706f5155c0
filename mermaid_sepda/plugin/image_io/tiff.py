"""TIFF files, with tifffile. Only ImageJ and OME say what the axes are and how large a voxel is."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from ...errors import InputError
from ..quiet import quiet
from .pictures import upright
from .stored import ANY_CODEC, Stored, check_claim, check_size, millimetres, plain_geometry

MOST_CHANNELS = 4
NO_DEPTH = "it gives the size of a pixel but no spacing of its slices, so lengths are in px"


def read_tiff(path: Path) -> Stored:
    with quiet(), tifffile.TiffFile(path) as file:  # it logs what it makes of odd tags
        stack = _stack(file, path)
        series, page = stack[0], stack[0].keyframe
        shape, axes = (len(stack), *series.shape), "Q" + series.axes
        roles = _roles(axes, shape, path)
        sizes = {role: math.prod(n for n, own in zip(shape, roles, strict=True) if own == role) for role in "TCSZYX"}
        check_size(path, [sizes[role] for role in "XYZT" if sizes[role] > 1] or [1], sizes["C"] * sizes["S"])
        check_claim(path, series.nbytes * len(stack), file.filehandle.size, 1 if page.compression == 1 else ANY_CODEC)
        _check_whole(file, stack)
        values = np.stack([part.asarray() for part in stack]).reshape(shape)
        orientation = int(page.tags.valueof("Orientation", 1))
        lengths = _voxel(file, page)
        mapped = page.photometric == tifffile.PHOTOMETRIC.PALETTE and not file.is_imagej  # ImageJ's is for display
        palette = page.colormap.T / (257 if page.colormap.max() > 255 else 1) if mapped else None
        colour = sizes["S"] >= 3 and page.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)
        alphas = sum(extra != tifffile.EXTRASAMPLE.UNSPECIFIED for extra in page.extrasamples)
        inks = page.photometric == tifffile.PHOTOMETRIC.SEPARATED and sizes["S"] == 4 and values.dtype.kind == "u"
    order = sorted(range(len(roles)), key=lambda axis: "TCSZYX".index(roles[axis]))
    values = values.transpose(order).reshape(*sizes.values())[:, :, : 3 if colour else sizes["S"] - alphas]
    values = upright(values.reshape(sizes["T"], -1, *values.shape[3 + (sizes["Z"] == 1) :]), orientation)
    if inks:  # CMYK
        light = np.invert(values)
        values, colour = light[:, :3] * (light[:, 3:] / np.float32(np.iinfo(light.dtype).max)), True
    if values.shape[1] > MOST_CHANNELS:
        raise InputError(
            f"{path} says that it has {values.shape[1]} channels. Save the one to use, or, if they are slices, "
            "save them as such."
        )
    size = values.shape[2:]
    spacing = [lengths[axis] for axis in ("ZXY" if 5 <= orientation <= 8 else "ZYX")[-len(size) :]]
    notes = (NO_DEPTH,) if all(spacing[-2:]) and not all(spacing) else ()
    geometry = plain_geometry(size, spacing if all(spacing) else None)
    return Stored(values, geometry, "colour" if colour else "channels", palette, notes=notes)


def _stack(file: Any, path: Path) -> list[Any]:
    """The series that make up the image: the largest, or the like pages of a stack that was saved page by page."""
    if not file.series:
        raise ValueError("it has no pages")
    largest = max(file.series, key=lambda series: series.size)
    stack = [series for series in file.series if series.shape == largest.shape]
    if len(stack) > 1 and (file.is_ome or len(largest.pages) > 1):
        raise InputError(f"{path} holds {len(stack)} separate images. Save each in a file of its own.")
    return stack


def _check_whole(file: Any, stack: list[Any]) -> None:
    """tifffile reads what there is of a truncated file, and fills or drops the rest."""
    pages = [page for series in stack for page in series.pages]
    if any(page is None for page in pages):
        raise ValueError("some of its pages are missing")
    for page in pages:
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > page.parent.filehandle.size:
            raise ValueError("a page ends after the file does")
    promised = (file.imagej_metadata or {}).get("images", 1)
    file.filehandle.seek(file.pages.next_page_offset)
    if any(file.filehandle.read(file.tiff.offsetsize)) or stack[0].size < promised * stack[0].keyframe.size:
        raise ValueError("some of its pages are missing")


def _roles(axes: str, shape: tuple[int, ...], path: Path) -> list[str]:
    """Each axis as time, channels, samples, slices, rows or columns. Unnamed pages are slices, and then time."""
    roles = list(axes)
    free = [role for role in "ZT" if not any(own == role and n > 1 for own, n in zip(axes, shape, strict=True))]
    for axis in reversed(range(len(axes))):
        if shape[axis] == 1 and axes[axis] not in "YX":
            roles[axis] = "T"
        elif axes[axis] in "QI" and free:
            roles[axis] = free.pop(0)
        elif axes[axis] not in "TCSZYX":
            raise InputError(f"{path} has axes ({axes[1:]}) that are neither space, time nor channels.")
    return roles


def _voxel(file: Any, page: Any) -> dict[str, Any]:
    """The declared length of a voxel along X, Y and Z in mm, or 0."""
    if file.is_ome:
        image = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
        pixels = (image[0] if isinstance(image, list) else image)["Pixels"]
        sizes = {axis: pixels.get(f"PhysicalSize{axis}", 0) for axis in "XYZ"}
        units = {axis: pixels.get(f"PhysicalSize{axis}Unit", "um") for axis in "XYZ"}
    elif file.is_imagej:
        given = file.imagej_metadata
        sizes = {"Z": abs(given.get("spacing", 0))}
        for axis in "XY":
            count, per = page.tags.valueof(f"{axis}Resolution", (0, 1))
            sizes[axis] = per / count if count else 0
        units = {axis: given.get(f"{axis.lower()}unit", given.get("unit", "")) for axis in "XYZ"}
    else:
        return dict.fromkeys("XYZ", 0)
    return {axis: float(sizes[axis]) * (millimetres(str(units[axis])) or 0) for axis in "XYZ"}
