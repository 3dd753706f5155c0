"""The compiled CPU loop behind `Spline`, a hundred times faster than gathering 4^d taps with torch."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from .lanes import compiled, load, store

POINTS_PER_THREAD = 200_000
BLOCK = 128


def taps(t: "Any", sixth: "Any", half: "Any") -> "Any":
    """The four cubic B-spline weights at offset `t` in a cell, and their slopes, for numbers or tensors.

    The constants are arguments so that float32 stays float32 in compiled code. Triton needs the quoted annotations.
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
def _blend(source: Any, start: Any, stride: Any, w: Any) -> Any:
    """The sum of w[k] * source[start + k stride :][:4]. This is where the time goes."""
    near = load(source, start) * w[0] + load(source, start + stride) * w[1]
    return near + load(source, start + 2 * stride) * w[2] + load(source, start + 3 * stride) * w[3]


@numba.njit(inline="always")
def _four(block: Any, at: int) -> Any:
    i, gap = np.uint64(at), np.uint64(BLOCK)
    return block[i], block[i + gap], block[i + gap + gap], block[i + gap + gap + gap]


@numba.njit(inline="always")
def _keep(block: Any, at: int, four: Any, factor: Any) -> None:
    i, gap = np.uint64(at), np.uint64(BLOCK)
    block[i], block[i + gap] = four[0] * factor, four[1] * factor
    block[i + gap + gap], block[i + gap + gap + gap] = four[2] * factor, four[3] * factor


@compiled
def _read(table: Any, shape: Any, points: Any, out: Any, constants: Any, sloped: Any, start: int, stop: int) -> None:
    """Fills `out[:, :, start:stop]` with the value, and then the slopes unless `sloped` is None.

    Each block of points goes through three loops that all vectorise: weights, the leading axes, the last axis.
    Which it is, and `len(shape)`, are fixed at compile time.
    """
    sixth, half, one = constants[0], constants[1], constants[2]
    d, row, slab = len(shape), shape[-1], shape[-1] * shape[-2]
    weights, index = np.empty(8 * d * BLOCK, out.dtype), np.empty(BLOCK, np.int32)
    lines, planes = np.empty((d, BLOCK, 4), out.dtype), np.empty(32, out.dtype)
    for n in range(len(points)):
        c = table[n % len(table)]
        for first in range(start, stop, BLOCK):
            size = min(BLOCK, stop - first)
            index[:] = 0
            for axis in range(d):
                x, top, length = (
                    points[n, axis, first : first + size],
                    type(one)(shape[axis] - 3),
                    np.int32(shape[axis]),
                )
                mine, scale, offset = weights[8 * axis * BLOCK :], constants[3 + axis], constants[3 + d + axis]
                for p in range(size):
                    shifted = x[p] * scale + offset
                    held = min(shifted, top) if shifted > one else one  # NaN lands on the low edge.
                    cell = np.int32(held)
                    w, dw = _taps(held - type(one)(cell), sixth, half)
                    free = scale if held == shifted else one - one
                    index[p] = index[p] * length + cell - 1
                    _keep(mine, p, w, one)
                    if sloped is not None:
                        _keep(mine, 4 * BLOCK + p, dw, free)
            for p in range(size):
                v, dv = _four(weights, 8 * (d - 2) * BLOCK + p), _four(weights, (8 * d - 12) * BLOCK + p)
                if d == 2:
                    store(lines, 4 * p, _blend(c, index[p], row, v))
                    if sloped is not None:
                        store(lines, 4 * (BLOCK + p), _blend(c, index[p], row, dv))
                    continue
                for i in range(4):
                    value, slope = _blend(c, index[p] + i * slab, row, v), _blend(c, index[p] + i * slab, row, dv)
                    store(planes, 4 * i, value)
                    if sloped is not None:
                        store(planes, 16 + 4 * i, slope)
                u, du = _four(weights, p), _four(weights, 4 * BLOCK + p)
                store(lines, 4 * p, _blend(planes, 0, 4, u))
                if sloped is not None:
                    store(lines, 4 * (BLOCK + p), _blend(planes, 0, 4, du))
                    store(lines, 4 * (2 * BLOCK + p), _blend(planes, 16, 4, u))
            for channel in range(out.shape[1]):
                line, target = lines[channel % d], out[n, channel, first : first + size]
                last = weights[(8 * (d - 1) + 4 * (channel // d)) * BLOCK :]
                for p in range(size):
                    w = _four(last, p)
                    target[p] = (w[0] * line[p, 0] + w[1] * line[p, 1]) + (w[2] * line[p, 2] + w[3] * line[p, 3])


def read(coefficients: Tensor, points: Tensor, scales: list[float], offsets: list[float], sloped: bool) -> Tensor:
    """Values and any slopes `[n, 1 + d, p]` of splines `[1 or n, *padded]` at indices `points * scales + offsets`."""
    count, dim, size = points.shape
    out = points.new_empty(count, 1 + dim * sloped, size)
    table = coefficients.flatten(1).contiguous().numpy()
    constants = np.array([1 / 6, 1 / 2, 1, *scales, *offsets], table.dtype)
    arguments = (
        table,
        tuple(coefficients.shape[1:]),
        points.contiguous().numpy(),
        out.numpy(),
        constants,
        sloped or None,
    )
    threads = max(1, min(torch.get_num_threads(), count * size // POINTS_PER_THREAD))
    cuts = [size * i // threads for i in range(threads + 1)]
    if threads == 1:
        _read(*arguments, *cuts)
        return out
    with ThreadPoolExecutor(threads) as pool:
        others = [pool.submit(_read, *arguments, *cuts[i : i + 2]) for i in range(1, threads)]
        _read(*arguments, *cuts[:2])
        for job in others:
            job.result()
    return out
