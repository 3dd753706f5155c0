"""One step of scaling and squaring, u + u(id + u), and its adjoint.

Displacements `[n, d, *nodes]` are in steps between nodes. They are read linearly, and are constant beyond the outer
nodes. On a CPU a compiled loop stands in for `grid_sample`, which on volumes takes three times as long.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from .grid import mesh, per_axis
from .spline_loop import cached


def squared(moves: Tensor) -> Tensor:
    return _compiled(moves, None) if moves.is_cpu else read_linearly(moves, moves).add_(moves)


def squared_adjoint(moves: Tensor, forces: Tensor) -> Tensor:
    """The gradient in `moves` of the product of `squared(moves)` with `forces`."""
    if moves.is_cpu:
        return _compiled(moves, forces)
    with torch.enable_grad():
        moves = moves.detach().requires_grad_()
        return torch.autograd.grad(read_linearly(moves, moves), moves, forces)[0].add_(forces)


def read_linearly(fields: Tensor, moves: Tensor) -> Tensor:
    """At the nodes, each displaced by `moves`."""
    nodes = moves.shape[2:]
    corners, scale = (
        mesh([np.linspace(-1.0, 1.0, m) for m in nodes], moves),
        per_axis([2 / (m - 1) for m in nodes], moves),
    )
    where = torch.addcmul(corners, moves, scale).flip(1).movedim(1, -1)
    return grid_sample(fields, where, padding_mode="border", align_corners=True)


def _compiled(moves: Tensor, forces: Tensor | None) -> Tensor:
    out = (moves if forces is None else forces).detach().clone(memory_format=torch.contiguous_format)
    arrays = (None if x is None else x.detach().flatten().numpy() for x in (moves, forces, out))
    _loop(*arrays, tuple(moves.shape[2:]))
    return out


@numba.njit(inline="always")
def _cell(index: int, move: Any, size: int) -> Any:
    """The node below, the way on from it, and whether the point is within the nodes. NaN lands on the first."""
    kind = type(move)
    x = kind(index) + move
    held = min(x, kind(size - 1)) if x > 0 else kind(0)
    cell = min(np.int32(held), np.int32(size - 2))
    return cell, held - kind(cell), kind(held == x)


@numba.njit(inline="always")
def _plane(field: Any, at: Any, row: Any, ty: Any, tx: Any) -> Any:
    """The value, and its slopes along the last two axes."""
    one = np.uint64(1)
    near, far = field[at + one] - field[at], field[at + row + one] - field[at + row]
    low = field[at] + tx * near
    rise = field[at + row] + tx * far - low
    return low + ty * rise, rise, near + ty * (far - near)


@numba.njit(inline="always")
def _spread(field: Any, at: Any, row: Any, ty: Any, tx: Any, force: Any) -> None:
    one, far = np.uint64(1), force * ty
    near = force - far
    field[at] += near - near * tx
    field[at + one] += near * tx
    field[at + row] += far - far * tx
    field[at + row + one] += far * tx


@cached
@numba.njit(nogil=True, error_model="numpy", fastmath={"contract", "nsz"})
def _loop(moves: Any, forces: Any, out: Any, shape: Any) -> None:
    """Adds the reading to `out`, or with `forces` its adjoint. Which, and `len(shape)`, are fixed at compile time."""
    d, row, slab = len(shape), np.uint64(shape[-1]), np.uint64(shape[-1] * shape[-2])
    size = slab * np.uint64(shape[0] if d == 3 else 1)
    to_y, to_x = np.uint64(d - 2) * size, np.uint64(d - 1) * size
    for n in range(len(moves) // (d * np.int64(size))):
        p = first = np.uint64(n * d) * size
        for i in range(shape[0] if d == 3 else 1):
            for j in range(shape[-2]):
                for k in range(shape[-1]):
                    z, tz, free_z = _cell(i, moves[p], shape[0])
                    y, ty, free_y = _cell(j, moves[p + to_y], shape[-2])
                    x, tx, free_x = _cell(k, moves[p + to_x], shape[-1])
                    corner = first + np.uint64(z * (d == 3)) * slab + np.uint64(y) * row + np.uint64(x)
                    pull_z = pull_y = pull_x = tx - tx
                    for c in range(d):
                        own, at = p + np.uint64(c) * size, corner + np.uint64(c) * size
                        value, slope_y, slope_x = _plane(moves, at, row, ty, tx)
                        slope_z = tx - tx
                        if d == 3:
                            above, above_y, above_x = _plane(moves, at + slab, row, ty, tx)
                            slope_z = above - value
                            value += tz * slope_z
                            slope_y += tz * (above_y - slope_y)
                            slope_x += tz * (above_x - slope_x)
                        if forces is None:
                            out[own] += value
                        else:
                            force = forces[own]
                            pull_z, pull_y, pull_x = (
                                pull_z + force * slope_z,
                                pull_y + force * slope_y,
                                pull_x + force * slope_x,
                            )
                            if d == 3:
                                _spread(out, at + slab, row, ty, tx, force * tz)
                                force -= force * tz
                            _spread(out, at, row, ty, tx, force)
                    if forces is not None:
                        out[p] += pull_z * free_z
                        out[p + to_y] += pull_y * free_y
                        out[p + to_x] += pull_x * free_x
                    p += np.uint64(1)
