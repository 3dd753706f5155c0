"""Linear operators that act one axis at a time.

On grids of tens to hundreds of nodes a small dense matrix product beats both FFTs and stencils, serves any
dimension and device, and can be differentiated to any order. Matrices are built in NumPy and cached.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg import solve_banded
from torch import Tensor

from .fields import Field

Matrix: TypeAlias = NDArray[np.float64]

BLOCK, MOST_BLOCKS, WORTH_BLOCKS = 44, 8, 4_000_000
"""Of a banded matrix: the least side of a block, the most blocks, and the multiplications that repay their calls."""


@dataclass(frozen=True, eq=False)
class Banded:
    """A matrix whose entries fade away from its diagonal. A CPU applies a large one in blocks that skip the zeros."""

    dense: Tensor

    @classmethod
    def of(cls, matrix: Matrix, dtype: torch.dtype, device: torch.device) -> "Banded":
        return cls(*tensors([matrix], torch.empty(0, dtype=dtype, device=device)))

    @cached_property
    def mT(self) -> "Banded":
        return Banded(self.dense.mT)

    @cached_property
    def blocks(self) -> list[tuple[int, Tensor]]:
        """Each one's first column, and its entries."""
        floor, blocks = torch.finfo(self.dense.dtype).eps * self.dense.abs().max(), []
        for rows in self.dense.chunk(max(1, min(MOST_BLOCKS, max(self.dense.shape) // BLOCK))):
            used = np.flatnonzero(rows.abs().amax(0) > floor).tolist() or [0]
            blocks.append((used[0], rows[:, used[0] : used[-1] + 1].contiguous()))
        return blocks


def along(matrix: Field, field: Field, axis: int) -> Field:
    """Applies `matrix` `[new, old]` to one axis of `field`, counted from the end: -1 is the last."""
    if isinstance(matrix, Banded):
        dense = matrix.dense
        if not field.is_cpu or max(dense.shape) < 3 * BLOCK or field.numel() * dense.shape[0] < WORTH_BLOCKS:
            return along(dense, field, axis)
        return torch.cat([along(x, field.narrow(axis, first, x.shape[1]), axis) for first, x in matrix.blocks], axis)
    if axis == -1:
        return field @ matrix.T
    if axis == -2:
        return matrix @ field
    before, after = field.shape[:axis], field.shape[axis + 1 :]
    return (matrix @ field.reshape(*before, field.shape[axis], math.prod(after))).reshape(*before, len(matrix), *after)


def apply(matrices: Sequence[Field], field: Field) -> Field:
    """Applies one matrix to each of the last `len(matrices)` axes."""
    for axis in range(-len(matrices), 0):
        field = along(matrices[axis], field, axis)
    return field


def transposed(matrices: Sequence[Field]) -> list[Field]:
    """The matrices of the adjoint operator."""
    return [matrix.mT for matrix in matrices]


def partials(derivatives: Sequence[Field], field: Field) -> list[Field]:
    """The derivative of `field` along each axis, given each axis's derivative matrix."""
    return [along(derivatives[axis], field, axis) for axis in range(-len(derivatives), 0)]


def gram(
    weight: Tensor, left: Sequence[Tensor], right: Sequence[Tensor], rows: NDArray[np.intp], columns: NDArray[np.intp]
) -> Tensor:
    """sum(weight * f * h) over the points, `[..., l, r]` for a weight `[..., *points]`.

    Each f is a tensor product of one column of each of `left`, which `rows` `[d, l]` names; each h is likewise one of
    `right`, which `columns` `[d, r]` names.
    """
    sums = apply([(a[:, :, None] * b[:, None]).flatten(1).T for a, b in zip(left, right, strict=True)], weight)
    strides = np.append(np.cumprod(sums.shape[: -len(left) : -1])[::-1], 1)
    starts = (strides * [b.shape[1] for b in right]) @ rows
    index = torch.from_numpy(starts[:, None] + strides @ columns).to(weight.device)
    return sums.flatten(-len(left)).index_select(-1, index.flatten()).unflatten(-1, index.shape)


def tensors(matrices: Sequence[Matrix], like: Tensor) -> list[Tensor]:
    """The matrices on the dtype and device of `like`, less entries so small that they would breed slow denormals."""
    floor = 1e-3 * torch.finfo(like.dtype).eps
    return [torch.from_numpy(np.where(abs(m) > floor * abs(m).max(), m, 0)).to(like).contiguous() for m in matrices]


def banded(matrices: Sequence[Matrix], like: Tensor) -> list[Banded]:
    """As `tensors`, for blurs and splines on large images."""
    return [Banded(matrix) for matrix in tensors(matrices, like)]


def frequencies(count: int) -> NDArray[np.int64]:
    """The frequency of each row of `fourier`: 0, 1, 1, 2, 2, ..."""
    return (np.arange(count) + 1) // 2


def waves(count: int, turns: NDArray[np.float64]) -> Matrix:
    """The first `count` of 1, sin, cos, sin, ..., each of mean square 1, at `turns` shares of the period."""
    k, sine = frequencies(count)[:, None], np.arange(count)[:, None] % 2
    return np.asarray(np.where(k, 2**0.5, 1) * np.cos(2 * np.pi * (k * turns - sine / 4)))


@lru_cache(128)
def fourier(size: int, count: int | None = None) -> Matrix:
    """The first `count` rows of the orthonormal real Fourier transform of `size` cells."""
    rows = waves(size if count is None else count, (np.arange(size) + 0.5) / size)
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True))


@lru_cache(64)
def spectral_derivative(size: int) -> Matrix:
    """The derivative, per cell, of the trigonometric interpolant. It is skew-symmetric."""
    basis = fourier(size)
    sines, cosines = basis[1:-1:2], basis[2::2]
    half = cosines.T @ (2 * np.pi / size * np.arange(1, len(sines) + 1)[:, None] * sines)
    return np.asarray(half - half.T)


def fourier_resampling(new: int, old: int) -> Matrix:
    """Takes a periodic function from `old` cells to `new` ones, keeping the frequencies that both can hold."""
    if new == old:
        return np.eye(new)
    shared = min(new, old) - 1 | 1
    return np.asarray(fourier(new, shared).T @ fourier(old, shared) * (new / old) ** 0.5)


def fourier_reading(size: int, turns: NDArray[np.float64]) -> Matrix:
    """Reads the trigonometric interpolant of `size` cells, less any Nyquist wave, at `turns` shares of the period."""
    held = size - 1 | 1
    return np.asarray(waves(held, turns).T @ fourier(size, held) / size**0.5)


def natural_spline(size: int, points: NDArray[np.float64], derivative: bool = False) -> Matrix:
    """Reads the natural cubic spline through `size` nodes, or its slope, at `points` given in node indices.

    Past the ends the spline goes on as a straight line.
    """
    eye, curvature = np.eye(size), _curvature(size)
    inside = np.clip(points, 0, size - 1)
    cell = np.minimum(inside.astype(int), size - 2)
    t = (inside - cell)[:, None]
    s = 1 - t
    left, right = curvature[cell], curvature[cell + 1]
    slope = eye[cell + 1] - eye[cell] + ((1 - 3 * s**2) * left + (3 * t**2 - 1) * right) / 6
    value = s * eye[cell] + t * eye[cell + 1] + ((s**3 - s) * left + (t**3 - t) * right) / 6
    return np.asarray(slope if derivative else value + (points - inside)[:, None] * slope)


@lru_cache(32)
def _curvature(size: int) -> Matrix:
    """From values at the nodes to the natural spline's second derivative there."""
    bands, curvature = np.tile([[1.0], [4.0], [1.0]], size - 2), np.zeros((size, size))
    curvature[1:-1] = solve_banded((1, 1), bands, 6 * np.diff(np.eye(size), 2, axis=0))
    return curvature


def spline_within(size: int, points: NDArray[np.float64], ends: Sequence[float]) -> Matrix:
    """Reads the natural cubic spline through `size` nodes that span `ends`. Beyond them it is constant."""
    return natural_spline(size, np.interp(points, ends, [0, size - 1]))


def central_difference(size: int) -> Matrix:
    """Second-order differences per cell, one-sided at the ends."""
    return np.asarray(np.gradient(np.eye(size), axis=0))


def gaussian_blur(size: int, points: NDArray[np.float64], width: float) -> Matrix:
    """Gaussian-weighted means of `size` samples around `points`; `width` is the standard deviation in samples."""
    squares = (points[:, None] - np.arange(size)) ** 2
    weights = np.exp((squares.min(1, keepdims=True) - squares) / (2 * max(width, 1e-3) ** 2))  # The nearest has 1.
    return np.asarray(weights / weights.sum(1, keepdims=True))


def blurred(field: Tensor, widths: Sequence[float]) -> Tensor:
    """By Gaussians of these standard deviations in samples, along the last `len(widths)` axes."""
    sizes = field.shape[-len(widths) :]
    return apply([_blur(n, width, field.dtype, field.device) for n, width in zip(sizes, widths, strict=True)], field)


@lru_cache(32)
def _blur(size: int, width: float, dtype: torch.dtype, device: torch.device) -> Banded:
    return Banded.of(gaussian_blur(size, np.arange(float(size)), width), dtype, device)
