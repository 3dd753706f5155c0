"""Resamples uneven slices and sheared grids to the rectangular grids that the models need."""

from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from ...geometry.spline import Spline
from .placement import Placement
from .stored import Stored, check_size

SHEAR = 1e-2
"""Up to this cosine between two axes, a grid is kept as the file has it. Lengths on it are right to 0.5%."""
FINEST = 8  # evened slices are at most this many times as many
UNEVEN = "its slices are unevenly spaced, and were resampled"
MISSING = "it has missing slices, which were interpolated and do not count as data"
SHEARED = "its grid is sheared, as by gantry tilt, and was resampled"

Mask: TypeAlias = NDArray[np.bool_] | None


def rectified(stored: Stored, name: object, discrete: bool) -> tuple[Stored, Mask]:
    """`stored` itself if it needs nothing, and which voxels have data. `discrete` values take the nearest voxel."""
    measured = None
    if stored.depths is not None:
        stored, measured = _evened(stored, name, discrete)
    directions = stored.geometry.directions
    if abs(directions.T @ directions - np.eye(directions.shape[1])).max() > SHEAR:
        stored, measured = _squared(stored, measured, name, discrete)
    return stored, measured


def _evened(stored: Stored, name: object, discrete: bool) -> tuple[Stored, Mask]:
    """At the finest spacing that the series has, linearly: a spline would ring across a gap."""
    assert stored.depths is not None and stored.gaps is not None
    depths, own = stored.depths, stored.geometry
    count = round(depths[-1] / max(np.diff(depths).min(), 1 / FINEST)) + 1
    geometry = replace(own, size=(count, *own.size[1:]), steps=own.steps * [depths[-1] / (count - 1), 1, 1])
    check_size(name, (*geometry.size[::-1], len(stored.values)))
    wanted = np.linspace(0, depths[-1], count)
    index = np.interp(wanted, depths, np.arange(len(depths)))
    below, closest = np.minimum(index.astype(int), len(depths) - 2), index.round().astype(int)
    if discrete:
        values = stored.values[:, :, closest]
    else:
        share = (index - below).astype(np.float32)[:, None, None]
        values = stored.values[:, :, below] * (1 - share) + stored.values[:, :, below + 1] * share
    seen = ~stored.gaps[below] | (abs(wanted - depths[closest]) <= wanted[1] / 2)
    evened = replace(stored, values=values, geometry=geometry, notes=(*stored.notes, UNEVEN if seen.all() else MISSING))
    return evened, None if seen.all() else np.broadcast_to(seen[:, None, None], geometry.size).reshape(geometry.shape)


def _squared(stored: Stored, measured: Mask, name: object, discrete: bool) -> tuple[Stored, Mask]:
    """Keeps the direction of the rows and the planes of the slices, and widens the grid so that nothing is cut off."""
    own = stored.geometry
    turn, triangle = np.linalg.qr(own.basis[:, ::-1])
    basis = (turn * triangle.diagonal())[:, ::-1]
    reach = np.linalg.pinv(basis) @ own.basis * (np.array(own.shape) - 1)
    low, high = np.floor(reach.clip(max=0).sum(1) + 1e-3), np.ceil(reach.clip(min=0).sum(1) - 1e-3)
    size, steps, long = np.array(own.size), own.steps.copy(), np.array(own.size) > 1
    size[long], steps[:, long] = high - low + 1, basis
    check_size(name, (*size[::-1], len(stored.values)))
    geometry = replace(own, size=tuple(size.tolist()), origin=own.origin + basis @ low, steps=steps)
    placement = Placement(own, geometry, np.linalg.pinv(own.basis) @ basis, own.to_index(geometry.origin))
    inside = placement.covered(measured)
    images = stored.values.reshape(-1, *own.shape)
    moved = [placement.labels(image) if discrete else _sheared(image, placement) for image in images]
    values = np.reshape(moved, (*stored.values.shape[:2], *geometry.size))
    return replace(stored, values=values, geometry=geometry, notes=(*stored.notes, SHEARED)), inside


def _sheared(image: NDArray[Any], placement: Placement) -> NDArray[np.float32]:
    """By cubic spline within each slice. Beyond the file's own voxels it is as dark as the image gets."""
    grid = placement.common
    unknown = ~np.isfinite(image)
    darkest = image[~unknown].min() if not unknown.all() else 0
    slices = np.where(unknown, darkest, image).astype(np.float32).reshape(-1, *image.shape[-2:])
    points = np.tensordot(placement.matrix[-2:, -2:], np.indices(grid.shape[-2:]), 1)
    values = np.empty((len(slices), *grid.shape[-2:]), np.float32)
    for k, pixels in enumerate(slices):
        shift = placement.offset[-2:] + k * placement.matrix[-2:, 0]
        where = torch.from_numpy((points + shift[:, None, None]).astype(np.float32))
        values[k] = Spline(torch.from_numpy(pixels))(where[None])[0].numpy()
    values = values.reshape(grid.shape)
    values[~placement.covered()] = darkest
    if unknown.any():
        values[placement.labels(unknown)] = np.nan
    return values
