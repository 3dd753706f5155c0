"""Finds where the images show structure, and sizes the basis and the pyramid to it."""

import math

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..geometry import separable
from ..geometry.grid import Grid
from .basis import Basis, Box
from .view import View

STRUCTURE_BLUR = 0.012
STRUCTURE_SHARE = 0.08
"""Of a strong edge's slope: anything flatter is background."""
MARGIN = 0.04
KNOTS_PER_WIDTH = 1.6
LEAST_VOXELS_PER_KNOT = 1.5
USUAL_KNOTS = {2: 620, 3: 900}
MOST_KNOTS = {2: 4000, 3: 3000}
POINTS_PER_KNOT = {2: 3.0, 3: 2.3}
COARSEST_POINTS = {2: 14, 3: 9}


def edge_strength(images: Tensor, grid: Grid) -> Tensor:
    """The length of the gradient of images `[n, *grid]`, after a blur that subdues pixel noise."""
    widths = [max(1.0, STRUCTURE_BLUR / h) for h in grid.step]
    blurs = separable.blurs(grid.shape, widths)
    blurred = separable.apply(separable.tensors(blurs, images), images)
    slopes = torch.gradient(blurred, spacing=list(grid.step), dim=list(range(1, grid.dim + 1)))
    return torch.stack(slopes).square().sum(0).sqrt()


def foreground(strength: Tensor, mask: Tensor | None) -> Tensor:
    """Where, inside the mask, the edges are not negligible."""
    strength = strength if mask is None else strength * mask
    strong = (strength**3).sum() / (strength**2).sum()
    if not strong > 0:
        raise InputError("The images show no structure inside the mask.")
    return strength > STRUCTURE_SHARE * strong


def bounding_box(region: Tensor, grid: Grid) -> Box:
    """The box around `region`, with room for its edges to move."""
    box = []
    for axis, (n, h) in enumerate(zip(grid.shape, grid.step, strict=True)):
        used = region.movedim(axis, 0).flatten(1).any(1).nonzero()
        margin = max(3, math.ceil(MARGIN / h))
        box.append((max(0, int(used.min()) - margin), min(n - 1, int(used.max()) + margin)))
    return box


def choose_basis(grid: Grid, box: Box, length: float | None, like: Tensor, coarseness: float = 1.0) -> Basis:
    """A basis that holds profiles of width `length`, or without one as fine a basis as is usual."""
    voxels = np.array([high - low for low, high in box])
    sides = voxels * np.array(grid.step)

    def knots(pitch: float) -> list[int]:
        return [max(4, math.ceil(gaps) + 1) for gaps in np.minimum(sides / pitch, voxels / LEAST_VOXELS_PER_KNOT)]

    if length is None:
        pitch = 2.5 * min(grid.step)
        while math.prod(knots(pitch)) > USUAL_KNOTS[grid.dim]:
            pitch *= 1.02
        return Basis(grid, box, knots(pitch * coarseness), like)
    pitch = min(coarseness * length / KNOTS_PER_WIDTH, sides.max() / 8)
    while math.prod(knots(pitch)) > USUAL_KNOTS[grid.dim] and pitch < length:
        pitch *= 1.02
    while math.prod(knots(pitch)) > MOST_KNOTS[grid.dim]:
        pitch *= 1.02
    if pitch > 1.25 * length or length < min(grid.step):
        raise InputError(
            f"The noise's width is too narrow to fit: its scale is {length:.3g}, and these images allow "
            f"{max(pitch / 1.25, min(grid.step)):.3g}. Raise the width, or give a mask around a smaller region."
        )
    return Basis(grid, box, knots(pitch), like)


def pyramid(basis: Basis, mask: Tensor | None) -> list[View]:
    """Views from coarse to fine; the last has a few points between knots."""
    grid = basis.grid
    voxels = np.array([high - low for low, high in basis.box])
    step = np.array(grid.step)
    gap = max(basis.pitch / POINTS_PER_KNOT[grid.dim], step.min())
    views: list[View] = []
    while not views or (voxels * step).max() / gap >= COARSEST_POINTS[grid.dim]:
        strides = np.clip(np.floor(gap / step + 0.35), 1, np.maximum(voxels // 3, 1)).astype(int)
        views.insert(0, View(basis, strides.tolist(), mask, softness=1.4 if views else 1.0))
        gap = 2 * (strides * step).min() if len(views) == 1 else 2 * gap
    return views
