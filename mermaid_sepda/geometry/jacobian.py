"""Determinants of maps, to measure stretching and find folds."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .grid import Grid

SLAB = 2**20
"""Values of the maps that are differenced at a time, which keeps the work in the processor's cache."""


def determinant(rows: Sequence[Sequence[Tensor]]) -> Tensor:
    """The determinant of a small matrix whose entries are whole fields, by expansion along the first row."""
    if len(rows) == 1:
        return rows[0][0]
    minors = (determinant([[*row[:j], *row[j + 1 :]] for row in rows[1:]]) for j in range(len(rows)))
    total = rows[0][0] * next(minors)
    for j, minor in enumerate(minors, 1):
        total.addcmul_(rows[0][j], minor, value=(-1) ** j)
    return total


def stretch(slopes: Sequence[Tensor]) -> Tensor:
    """det(I + Du) from the derivatives of a displacement `[..., d, *grid]` along each axis."""
    return determinant(_plus_identity(slopes))


def stretch_gradient(slopes: Sequence[Tensor]) -> list[Tensor]:
    """The derivative of `stretch` in each of `slopes`: the cofactors."""
    rows, dim = _plus_identity(slopes), len(slopes)

    def cofactor(j: int, i: int) -> Tensor:
        return determinant([[*row[:i], *row[i + 1 :]] for row in [*rows[:j], *rows[j + 1 :]]]) * (-1.0) ** (i + j)

    return [torch.stack([cofactor(j, i) for i in range(dim)], -dim - 1) for j in range(dim)]


def _plus_identity(slopes: Sequence[Tensor]) -> list[list[Tensor]]:
    axis = -len(slopes) - 1
    return [[x + 1 if i == j else x for i, x in enumerate(s.unbind(axis))] for j, s in enumerate(slopes)]


def jacobian_determinant(maps: Tensor, grid: Grid) -> Tensor:
    """The determinant of maps `[..., d, *grid]` in units at the voxels, by central differences."""
    first, size, parts = -grid.dim, grid.shape[0], []
    thickness = max(8, SLAB * size // maps.numel())
    for start in range(0, size, thickness):
        low, high = max(0, start - 1), min(size, start + thickness + 1)
        slab, count = maps.detach().narrow(first, low, high - low), min(thickness, size - start)
        rows = [
            _differences(slab, axis).narrow(first, start - low, count).unbind(first - 1) for axis in range(first, 0)
        ]
        parts.append(determinant(rows))
    return torch.cat(parts, first).div_(math.prod(2 * h for h in grid.step))


def _differences(field: Tensor, axis: int) -> Tensor:
    """Over two voxels, or twice over one at the ends. This takes a third of the time of `torch.gradient`."""
    size, out = field.shape[axis], torch.empty_like(field)
    torch.sub(field.narrow(axis, 2, size - 2), field.narrow(axis, 0, size - 2), out=out.narrow(axis, 1, size - 2))
    for end, inner in ((0, 0), (size - 1, size - 2)):
        out.narrow(axis, end, 1).copy_(2 * field.narrow(axis, inner, 2).diff(dim=axis))
    return out
