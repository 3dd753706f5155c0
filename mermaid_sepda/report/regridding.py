"""Carries noise that was fitted on one grid to another in the same world."""

import numpy as np
import torch

from ..errors import InputError
from ..geometry.grid import mesh
from ..geometry.spline import Spline
from ..noise.base import Noise
from ..noise.fields import FieldNoise
from ..plugin.image_io import Geometry, Placement


def regridded(noise: Noise, fitted_on: Geometry, geometry: Geometry) -> Noise:
    placement = Placement.between(fitted_on, geometry, "its noise")
    if placement.identical:
        return noise
    if not isinstance(noise, FieldNoise):
        raise InputError(f"noise of the family {noise.name} belongs to the grid that it was fitted on.")
    old, new, fields = fitted_on.grid, geometry.grid, torch.as_tensor(noise.fields)
    box = np.outer(old.extent, [0, 1]) if noise.box is None else noise.box
    gaps = np.diff(box)[:, 0] / (np.array(fields.shape[2:]) - 1)
    corners = np.stack(np.meshgrid(*box), -1).reshape(-1, old.dim) / old.step
    reached = placement.inverse(corners) * new.step
    bounds = np.stack([reached.min(0), reached.max(0)], 1)
    counts = np.round(np.diff(bounds)[:, 0] * new.scale / (gaps.min() * old.scale)).astype(int).clip(3) + 1
    knots = mesh([np.linspace(low, high, count) for (low, high), count in zip(bounds, counts, strict=True)], fields)
    there = placement(np.moveaxis(knots.numpy(), 0, -1) / new.step) * old.step
    points = torch.from_numpy(np.moveaxis(there, -1, 0)).to(fields).expand(len(fields) * old.dim, *knots.shape)
    read = Spline(fields, old.dim, box[:, 0].tolist(), gaps.tolist())(points).unflatten(0, fields.shape[:2])
    turn = np.linalg.inv(placement.matrix) * np.array(new.step)[:, None] / old.step
    turned = np.einsum("ij,kj...->ki...", turn.astype(np.float32), read.numpy())
    return FieldNoise(turned, noise.amplitudes, noise.duration, bounds)
