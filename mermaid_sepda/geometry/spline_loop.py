"""The compiled CPU loop behind `Spline`, several times faster than gathering 4^d taps with torch."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

POINTS_PER_THREAD = 50_000


def taps(t: Any, sixth: Any, half: Any) -> tuple[tuple[Any, Any, Any, Any], tuple[Any, Any, Any, Any]]:
    """The four cubic B-spline weights at offset `t` in a cell, and their slopes, for numbers or tensors.

    The constants are arguments so that float32 input stays float32 in compiled code.
    """
    one = half + half
    s = one - t
    t2, s2 = t * t, s * s
    first, last = s2 * s * sixth, t2 * t * sixth
    second = half + sixth + t2 * (half * t - one)
    fall, rise = -half * s2, half * t2
    bend = t2 + rise - t - t
    return (first, second, one - first - second - last, last), (fall, bend, -fall - bend - rise, rise)


_taps = numba.njit(inline="always")(taps)


@numba.njit(inline="always")
def _locate(x: Any, size: int, margin: Any, sixth: Any, half: Any) -> Any:
    """The first tap's index, the weights and the slopes along one axis. NaN lands on the low edge."""
    one = half + half
    shifted, top = x + margin, type(half)(size - 3)
    held = min(shifted, top) if shifted > one else one
    cell = np.uint32(held)
    weights, slopes = _taps(held - type(half)(cell), sixth, half)
    return np.uint64(cell - np.uint32(1)), weights, slopes, one if held == shifted else one - one


@numba.njit(inline="always")
def _dot(w: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    return (w[0] * a + w[1] * b) + (w[2] * c + w[3] * d)


@numba.njit(inline="always")
def _line(c: Any, at: Any, w: Any, dw: Any) -> Any:
    c0, c1, c2, c3 = c[at], c[at + np.uint64(1)], c[at + np.uint64(2)], c[at + np.uint64(3)]
    return _dot(w, c0, c1, c2, c3), _dot(dw, c0, c1, c2, c3)


@numba.njit(inline="always")
def _plane(c: Any, at: Any, row: Any, v: Any, dv: Any, w: Any, dw: Any) -> Any:
    a0, b0 = _line(c, at, w, dw)
    a1, b1 = _line(c, at + row, w, dw)
    a2, b2 = _line(c, at + row + row, w, dw)
    a3, b3 = _line(c, at + row + row + row, w, dw)
    return _dot(v, a0, a1, a2, a3), _dot(dv, a0, a1, a2, a3), _dot(v, b0, b1, b2, b3)


@numba.njit(cache=True, nogil=True, fastmath={"contract", "nsz"})
def _read(table: Any, shape: Any, points: Any, out: Any, constants: Any, start: int, stop: int) -> None:
    """Fills `out[:, :, start:stop]` with the value and then the slopes. `len(shape)` is fixed at compile time."""
    margin, sixth, half = constants[0], constants[1], constants[2]
    d = len(shape)
    row = np.uint64(shape[-1])
    slab = row * np.uint64(shape[-2])
    for n in range(len(points)):
        c = table[n % len(table)]
        for p in range(np.uint64(start), np.uint64(stop)):
            j, v, dv, free_j = _locate(points[n, d - 2, p], shape[-2], margin, sixth, half)
            k, w, dw, free_k = _locate(points[n, d - 1, p], shape[-1], margin, sixth, half)
            at = j * row + k
            if d == 2:
                value, slope_j, slope_k = _plane(c, at, row, v, dv, w, dw)
            else:
                i, u, du, free_i = _locate(points[n, 0, p], shape[0], margin, sixth, half)
                at += i * slab
                a0, b0, c0 = _plane(c, at, row, v, dv, w, dw)
                a1, b1, c1 = _plane(c, at + slab, row, v, dv, w, dw)
                a2, b2, c2 = _plane(c, at + slab + slab, row, v, dv, w, dw)
                a3, b3, c3 = _plane(c, at + slab + slab + slab, row, v, dv, w, dw)
                value, slope_j, slope_k = _dot(u, a0, a1, a2, a3), _dot(u, b0, b1, b2, b3), _dot(u, c0, c1, c2, c3)
                out[n, 1, p] = _dot(du, a0, a1, a2, a3) * free_i
            out[n, 0, p], out[n, d - 1, p], out[n, d, p] = value, slope_j * free_j, slope_k * free_k


def read(coefficients: Tensor, points: Tensor, margin: int) -> Tensor:
    """Values and slopes `[n, 1 + d, p]` of splines `[1 or n, *padded]` at points `[n, d, p]`."""
    count, dim, size = points.shape
    out = points.new_empty(count, dim + 1, size)
    table = coefficients.flatten(1).contiguous().numpy()
    constants = np.array([margin, 1 / 6, 1 / 2], table.dtype)
    arguments = table, tuple(coefficients.shape[1:]), points.contiguous().numpy(), out.numpy(), constants
    threads = max(1, min(torch.get_num_threads(), count * size // POINTS_PER_THREAD))
    cuts = [size * i // threads for i in range(threads + 1)]
    with ThreadPoolExecutor(threads) as pool:
        others = [pool.submit(_read, *arguments, *cuts[i : i + 2]) for i in range(1, threads)]
        _read(*arguments, *cuts[:2])
        for job in others:
            job.result()
    return out
