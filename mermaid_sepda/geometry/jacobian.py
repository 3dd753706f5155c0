"""Determinants of maps, to measure stretching and find folds."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .grid import Grid


def determinant(rows: Sequence[Sequence[Tensor]]) -> Tensor:
    """The determinant of a small matrix whose entries are whole fields, by expansion along the first row."""
    if len(rows) == 1:
        return rows[0][0]
    terms = [entry * determinant([[*row[:j], *row[j + 1 :]] for row in rows[1:]]) for j, entry in enumerate(rows[0])]
    return sum(terms[2::2], terms[0]) - sum(terms[3::2], terms[1])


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
    rows = [_differences(maps.detach(), axis).unbind(-grid.dim - 1) for axis in range(-grid.dim, 0)]
    return determinant(rows).div_(math.prod(2 * h for h in grid.step))


def _differences(field: Tensor, axis: int) -> Tensor:
    """Over two voxels, or twice over one at the ends. This takes a third of the time of `torch.gradient`."""
    size, out = field.shape[axis], torch.empty_like(field)
    torch.sub(field.narrow(axis, 2, size - 2), field.narrow(axis, 0, size - 2), out=out.narrow(axis, 1, size - 2))
    for end, inner in ((0, 0), (size - 1, size - 2)):
        out.narrow(axis, end, 1).copy_(2 * field.narrow(axis, inner, 2).diff(dim=axis))
    return out
