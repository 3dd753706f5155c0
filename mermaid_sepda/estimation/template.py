"""Estimates the cohort's mean-shape image by carrying every subject back through its registration."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import grid_sample

from ..geometry import separable
from ..geometry.grid import mesh, per_axis
from ..geometry.spline import Spline
from .alignment import Alignment
from .basis import Basis
from .cohort import Cohort

INVERSION_STEPS = 8


def plain_mean(cohort: Cohort, subjects: Sequence[int] | None = None) -> Tensor:
    """The mean of the standardised images."""
    batches = cohort.batches(subjects)
    return sum(cohort.standardised(batch).sum(0) for batch in batches) / sum(map(len, batches))  # type: ignore[return-value]


def sharpen(alignment: Alignment, basis: Basis, subjects: Sequence[int], strides: Sequence[int]) -> None:
    """Replaces the reference by the mean of the unwarped `subjects`, placed so that they move by zero on average.

    It is worked out at every `strides`-th voxel.
    """
    grid, cohort = basis.grid, alignment.cohort
    moves = alignment.parameters[:, : grid.dim * len(basis)]
    moves -= moves[list(subjects)].mean(0)
    alignment.drift = torch.zeros_like(alignment.drift)
    voxels = [np.arange(0.0, n, stride) for n, stride in zip(grid.shape, strides, strict=True)]
    axes = list(zip(grid.shape, voxels, strides, strict=True))
    down = separable.tensors([separable.gaussian_blur(n, x, (stride - 1) / 3) for n, x, stride in axes], moves)
    up = separable.tensors([separable.natural_spline(len(x), np.arange(n) / stride) for n, x, stride in axes], moves)
    at, points = basis.at([x * h for x, h in zip(voxels, grid.step, strict=True)]), mesh(voxels, moves)
    total = torch.zeros_like(points[0])
    for batch in cohort.batches(subjects):
        back = grid.to_index(basis.evaluate(inverted(moves[batch].unflatten(1, (grid.dim, -1)), basis), at))
        images = cohort.raw(batch) if max(strides) == 1 else separable.apply(down, cohort.raw(batch))
        total += Spline(cohort.standardise(images, batch), grid.dim)(
            back.add_(points).div_(per_axis(strides, back))
        ).sum(0)
    alignment.references = separable.apply(up, total) / len(subjects)


def inverted(displacements: Float[Tensor, "n d k"], basis: Basis) -> Float[Tensor, "n d k"]:
    """The displacements of the inverse maps, by a damped fixed-point iteration."""
    forward = basis.evaluate(displacements, basis.at(basis.samples))
    low, high = (per_axis(ends, forward) for ends in zip(*basis.bounds, strict=True))
    points, back = mesh(basis.samples, forward), -forward
    for _ in range(INVERSION_STEPS):
        where = (2 * (points + back - low) / (high - low) - 1).movedim(1, -1).flip(-1)
        back = back.lerp(-grid_sample(forward, where, padding_mode="border", align_corners=True), 0.6)
    return basis.project(back)
