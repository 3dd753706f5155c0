"""Where a cohort is registered: the box around its structure, the basis on it, and the levels of its pyramid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import InputError
from ..geometry import separable
from ..geometry.basis import Basis
from ..geometry.grid import Grid
from ..geometry.pyramid import BLUR, Box, Level
from ..registration.shading import Shading
from ..registration.spline_velocity import SplineVelocity
from .stack import ImageStack

STRUCTURE_BLUR = 0.012
"""In units: enough to keep pixel noise from passing for structure."""
STRUCTURE_SHARE = 0.08
"""Of a strong edge's slope. Anything flatter holds under 1% of its information, and is background."""
MARGIN = 0.04
"""In units, around the structure: two standard deviations of a usual displacement."""
KNOTS_PER_WIDTH = 1.6
"""A spline with so many knots holds a Gaussian profile to better than 1%."""
LEAST_VOXELS_PER_KNOT = 1.5
USUAL_KNOTS, MOST_KNOTS = {2: 620, 3: 900}, {2: 4000, 3: 3000}
"""For a given layout, whose algebra is dense: what takes under a second, and what takes about a minute."""
FLOW_KNOTS, FLOW_VOXELS_PER_KNOT = {2: 1000, 3: 14_000}, 3.0
"""For learned noise. The first makes knots about 6 mm apart in a brain, which follows the ventricles."""
POINTS_PER_KNOT = {2: 3.0, 3: 2.6}
"""Along each axis of the finest level: four to five points for each unknown."""
COARSEST_POINTS = {2: 14, 3: 9}
"""Along the longest side. Coarser levels show only the outline."""
COARSE_BLUR = 1.4
"""Times the usual blur, on all levels but the finest, to widen their reach."""
LEAST_BLUR = 0.575
"""In voxels. It hides how interpolation smooths pixel noise between voxels."""
DENSE_UNKNOWNS = 1000, 600
"""Of a flow's preconditioner, on the finest level and on the others. More cost more than the steps that they save."""


@dataclass(frozen=True, eq=False)
class Scale:
    """One pyramid level, with the transform and the shading at its points. `dense` coefficients have a full Hessian."""

    level: Level
    transform: SplineVelocity
    shading: Shading
    dense: int

    @property
    def size(self) -> int:
        return self.transform.size + self.shading.size

    def observe(self, stack: ImageStack, subjects: Sequence[int]) -> tuple[Tensor, Float[Tensor, "#n *points"]]:
        """The standardised images at the points, and their weights."""
        return observe(self.level, stack, subjects)

    @cached_property
    def damping(self) -> Float[Tensor, " size"]:
        """Blurring the images blurs the displacement that they show: this is what is left of each coefficient."""
        basis = self.transform.basis
        left = np.exp(-((np.multiply(self.level.widths, basis.grid.step) ** 2) @ basis.waves**2) / 2)
        return torch.from_numpy(np.tile(left, basis.grid.dim)).float().to(basis.like.device)


def observe(level: Level, stack: ImageStack, subjects: Sequence[int]) -> tuple[Tensor, Float[Tensor, "#n *points"]]:
    parts = [(level.observe(*stack.read(batch)), batch) for batch in stack.batches(subjects)]
    images = torch.cat([stack.standardise(values, batch) for (values, _), batch in parts])
    if not any(stack.partial[i] for i in subjects):
        return images, parts[0][0][1]
    return images, torch.cat([weight.expand_as(values) for (values, weight), _ in parts])


def edge_strength(images: Tensor, grid: Grid) -> Tensor:
    """The length of the gradient of images `[n, *grid]`, after a blur that subdues pixel noise."""
    widths = [max(1.0, STRUCTURE_BLUR / h) for h in grid.step]
    blurred = separable.blurred(images, widths)
    slopes = torch.gradient(blurred, spacing=list(grid.step), dim=list(range(1, grid.dim + 1)))
    return torch.stack(slopes).square().sum(0).sqrt()


def structured(strength: Tensor, known: Tensor) -> Tensor:
    """Where, among the `known` voxels, the edges are not negligible."""
    strength = strength * known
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


def layout_basis(grid: Grid, box: Box, length: float, like: Tensor, coarseness: float = 1.0) -> Basis:
    """A basis that holds profiles of width `length`."""
    pitch = min(coarseness * length / KNOTS_PER_WIDTH, float((np.diff(box)[:, 0] * grid.step).max()) / 8)
    while math.prod(_knots(grid, box, pitch)) > USUAL_KNOTS[grid.dim] and pitch < length:
        pitch *= 1.02
    pitch = _within(grid, box, pitch, MOST_KNOTS[grid.dim])
    if pitch > 1.25 * length or length < min(grid.step):
        raise InputError(
            f"The noise's width is too narrow to fit: its scale is {length:.3g}, and these images allow "
            f"{max(pitch / 1.25, min(grid.step)):.3g}. Raise the width, or give a mask around a smaller region."
        )
    return Basis(grid, box, _knots(grid, box, pitch), like)


def flow_basis(grid: Grid, box: Box, like: Tensor) -> Basis:
    """As fine a basis as the voxels and the time allow."""
    pitch = _within(grid, box, FLOW_VOXELS_PER_KNOT * min(grid.step), FLOW_KNOTS[grid.dim])
    return Basis(grid, box, _knots(grid, box, pitch), like)


def pyramid(basis: Basis, flows: bool) -> list[Scale]:
    """From coarse to fine; the last level has a few points between knots."""
    grid, voxels, step = basis.grid, np.diff(basis.box)[:, 0], np.array(basis.grid.step)
    gap = max(basis.pitch / POINTS_PER_KNOT[grid.dim], step.min())
    scales: list[Scale] = []
    while not scales or (voxels * step).max() / gap >= COARSEST_POINTS[grid.dim]:
        strides = np.clip(gap / step if flows else np.floor(gap / step + 0.35), 1, np.maximum(voxels // 3, 1))
        widths = np.maximum(BLUR * strides, LEAST_BLUR) * (COARSE_BLUR if scales else 1.0)
        level = Level.strided(grid, basis.box, strides.tolist(), widths.tolist())
        transform, shading = SplineVelocity(basis, level.axes, flows), Shading(level, basis.box, basis.like)
        dense = min(transform.shown, DENSE_UNKNOWNS[bool(scales)] // grid.dim) if flows else len(basis)
        scales.insert(0, Scale(level, transform, shading, dense))
        gap = 2 * (strides * step).min() if len(scales) == 1 else 2 * gap
    return scales


def _knots(grid: Grid, box: Box, pitch: float) -> list[int]:
    voxels = np.diff(box)[:, 0]
    return [max(4, math.ceil(x) + 1) for x in np.minimum(voxels * grid.step / pitch, voxels / LEAST_VOXELS_PER_KNOT)]


def _within(grid: Grid, box: Box, pitch: float, most: int) -> float:
    while math.prod(_knots(grid, box, pitch)) > most:
        pitch *= 1.02
    return pitch


def knot_level(basis: Basis) -> Level:
    """Gives local means around the knots."""
    axes, grid = basis.lattice(basis.knots), basis.grid
    gaps = tuple(float(x[1] - x[0]) for x in axes)
    return Level(grid, axes, gaps, tuple(gap / h / 2 for gap, h in zip(gaps, grid.step, strict=True)))


def coverage(stack: ImageStack, basis: Basis) -> Float[Tensor, "n *knots"] | None:
    """The share of each knot's surroundings where each subject has data; None if all have it everywhere."""
    if not any(stack.partial):
        return None
    level = knot_level(basis)
    return torch.cat([level.reduce((~stack.raw(batch).isnan()).to(stack.like)) for batch in stack.batches()])
