"""The Triton kernel behind `Spline` on CUDA: one pass, where gathering writes every tap to memory first."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .spline_loop import taps

BLOCK = 256
_taps = triton.jit(taps)


@triton.jit
def _locate(x: "Any", size: "Any", margin: "Any") -> "Any":
    """The first tap's index, the weights, their slopes, and whether the point is inside."""
    half, shifted = tl.full(x.shape, 0.5, x.dtype), x + margin
    held = tl.where(shifted > 1, tl.minimum(shifted, (size - 3).to(x.dtype)), half + half)
    cell = held.to(tl.int32)
    weights, slopes = _taps(held - cell.to(x.dtype), half / 3, half)
    return cell - 1, weights, slopes, held == shifted


@triton.jit
def _read(
    table: "Any", points: "Any", out: "Any", tables: "Any", size: "Any", slabs: "Any", rows: "Any", columns: "Any",
    MARGIN: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(size, BLOCK)
    n = (tl.program_id(0) // blocks).to(tl.int64)
    p = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    live = p < size
    table, points, out = (
        table + n % tables * slabs * rows * columns,
        points + n * D * size + p,
        out + n * (D + 1) * size + p,
    )
    j, v, dv, free_j = _locate(tl.load(points + (D - 2) * size, live, 0), rows, MARGIN)
    k, w, dw, free_k = _locate(tl.load(points + (D - 1) * size, live, 0), columns, MARGIN)
    first = j * columns + k
    if D == 3:
        i, u, du, free_i = _locate(tl.load(points, live, 0), slabs, MARGIN)
        first += i * rows * columns
    zero = tl.zeros_like(w[0])
    value, slope_i, slope_j, slope_k = zero, zero, zero, zero
    for a in tl.static_range(3 * D - 5):
        plane, plane_j, plane_k = zero, zero, zero
        for b in tl.static_range(4):
            line, line_k = zero, zero
            for c in tl.static_range(4):
                tap = tl.load(table + first + (a * rows + b) * columns + c)
                line, line_k = line + w[c] * tap, line_k + dw[c] * tap
            plane, plane_j, plane_k = plane + v[b] * line, plane_j + dv[b] * line, plane_k + v[b] * line_k
        if D == 3:
            value, slope_i = value + u[a] * plane, slope_i + du[a] * plane
            slope_j, slope_k = slope_j + u[a] * plane_j, slope_k + u[a] * plane_k
        else:
            value, slope_j, slope_k = plane, plane_j, plane_k
    tl.store(out, value, live)
    if D == 3:
        tl.store(out + size, tl.where(free_i, slope_i, zero), live)
    tl.store(out + (D - 1) * size, tl.where(free_j, slope_j, zero), live)
    tl.store(out + D * size, tl.where(free_k, slope_k, zero), live)


def read(coefficients: Tensor, points: Tensor, margin: int) -> Tensor:
    """As `spline_loop.read`, at the indices `points + margin`."""
    count, dim, size = points.shape
    out = points.new_empty(count, dim + 1, size)
    shape = (1, *coefficients.shape[1:])[-3:]
    with torch.cuda.device(points.device):
        arguments = coefficients.contiguous(), points.contiguous(), out, len(coefficients), size, *shape
        _read[(count * triton.cdiv(size, BLOCK),)](*arguments, margin, dim, BLOCK)
    return out
