"""The compiled CPU loops behind `Exponential`, which take a sixth of the time of `grid_sample` on volumes.

Each takes fields `[n, d, nodes]` and the two rows of factors `scales`, for going in and coming out. Inside, fields are
in steps between nodes, and one that is read between them has a node's vector in one set of lanes. `stages`
`[1 or n, squarings, d, nodes]` are the displacements before each squaring. `len(shape)` is fixed at compile time.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..geometry.lanes import WIDTH, compiled, inlined, load, store, sums


def workspace(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[NDArray[Any], ...]:
    """The nodes' indices, room for what `_locate` finds, and room for three fields in lanes."""
    nodes = _indices(shape, dtype)
    count = nodes.shape[1]
    return nodes, np.empty(count, np.int32), np.empty((6, count), dtype), np.empty((3, WIDTH * count), dtype)


@lru_cache(16)
def _indices(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.indices(shape, dtype).reshape(len(shape), -1)


@compiled
def flow(velocity: Any, end: Any, scales: Any, stages: Any, shape: Any, work: Any) -> None:
    _, corners, ways, spare = work
    for n in range(len(velocity)):
        own, moves = stages[n], spare[0]
        _scale(velocity[n], scales[0], own[0])
        for s in range(len(own)):
            after = own[s + 1] if s + 1 < len(own) else end[n]
            _locate(own[s], shape, work)
            for i in range(len(corners)):
                _put(load(moves, WIDTH * i) + _read(moves, corners[i], ways, i, shape)[0], after, i, shape)
        _scale(end[n], scales[1], end[n])


@compiled
def tangent(changes: Any, ends: Any, scales: Any, stages: Any, shape: Any, work: Any) -> None:
    (_, corners, ways, spare), d = work, len(shape)
    for n in range(len(changes)):
        own, moves, before, after = stages[n % len(stages)], spare[0], spare[1], ends[n]
        _scale(changes[n], scales[0], after)
        for s in range(len(own)):
            _locate(own[s], shape, work)
            _to_lanes(after, before, shape)
            for i in range(len(corners)):
                (_, z, y, x), change = _read(moves, corners[i], ways, i, shape), load(before, WIDTH * i)
                total = change + _read(before, corners[i], ways, i, shape)[0] + y * change[d - 2] + x * change[d - 1]
                _put(total + z * change[0] if d == 3 else total, after, i, shape)
        _scale(after, scales[1], after)


@compiled
def adjoint(forces: Any, pulled: Any, scales: Any, stages: Any, shape: Any, work: Any) -> None:
    _, corners, ways, spare = work
    for n in range(len(forces)):
        own, moves, before, after, out = stages[n % len(stages)], spare[0], spare[1], spare[2], pulled[n]
        _scale(forces[n], scales[1], out)
        _to_lanes(out, after, shape)
        for s in range(len(own) - 1, -1, -1):
            _locate(own[s], shape, work)
            for i in range(len(corners)):
                (_, z, y, x), force = _read(moves, corners[i], ways, i, shape), load(after, WIDTH * i)
                pull = sums(force * z, force * y, force * x) if len(shape) == 3 else sums(force * y, force * x, x * 0)
                store(before, WIDTH * i, force + pull)
            for i in range(len(corners)):
                _spread(before, corners[i], ways, i, shape, load(after, WIDTH * i))
            before, after = after, before
        for i in range(len(corners)):
            _put(load(after, WIDTH * i), out, i, shape)
        _scale(out, scales[0], out)


@compiled
def _scale(field: Any, scales: Any, out: Any) -> None:
    for axis in range(len(field)):
        part, scaled, scale = field[axis], out[axis], scales[axis]
        for i in range(len(part)):
            scaled[i] = part[i] * scale


@compiled
def _to_lanes(field: Any, lanes: Any, shape: Any) -> None:
    first, second, third = field[0], field[1], field[-1]
    for i in range(len(first)):
        p = WIDTH * i
        lanes[p], lanes[p + 1], lanes[p + 2], lanes[p + 3] = first[i], second[i], third[i] if len(shape) == 3 else 0, 0


@inlined
def _put(vector: Any, field: Any, i: int, shape: Any) -> None:
    for axis in range(len(shape)):
        field[axis, i] = vector[axis]


@compiled
def _locate(moves: Any, shape: Any, work: Any) -> None:
    """Puts `moves` into the first spare field. For each moved node it finds where the node below lies, the ways on from
    there along z, y and x, and for each of those axes 1 if it stays within the nodes. NaN lands on the first node."""
    (nodes, corners, ways, spare), kind = work, moves.dtype.type
    _to_lanes(moves, spare[0], shape)
    for axis in range(len(shape)):
        row, size = axis + 3 - len(shape), np.int32(shape[axis])
        here, along, way, free, last = nodes[axis], moves[axis], ways[row], ways[row + 3], kind(size - 1)
        for i in range(len(corners)):
            point = here[i] + along[i]
            held = min(point, last) if point > 0 else kind(0)
            cell = np.int32(min(held, last - kind(1)))
            way[i], free[i] = held - kind(cell), held == point
            corners[i] = (corners[i] * size if axis else 0) + WIDTH * cell


@inlined
def _read(field: Any, at: int, ways: Any, i: int, shape: Any) -> Any:
    """The value, and its slopes along z, y and x. In 2D the first of those means nothing."""
    row, tz, ty, tx = WIDTH * shape[-1], ways[0, i], ways[1, i], ways[2, i]
    value, y, x = _plane(field, at, row, ty, tx)
    if len(shape) == 2:
        return value, value, y * ways[4, i], x * ways[5, i]
    above, above_y, above_x = _plane(field, at + row * shape[-2], row, ty, tx)
    z, y, x = above - value, y + (above_y - y) * tz, x + (above_x - x) * tz
    return value + z * tz, z * ways[3, i], y * ways[4, i], x * ways[5, i]


@inlined
def _plane(field: Any, at: int, row: int, ty: Any, tx: Any) -> Any:
    near, far = load(field, at + WIDTH) - load(field, at), load(field, at + row + WIDTH) - load(field, at + row)
    low = load(field, at) + near * tx
    rise = load(field, at + row) + far * tx - low
    return low + rise * ty, rise, near + (far - near) * ty


@inlined
def _spread(field: Any, at: int, ways: Any, i: int, shape: Any, force: Any) -> None:
    """The adjoint of reading the value."""
    row, tz, ty, tx = WIDTH * shape[-1], ways[0, i], ways[1, i], ways[2, i]
    if len(shape) == 3:
        _spread_plane(field, at + row * shape[-2], row, ty, tx, force * tz)
        force = force - force * tz
    _spread_plane(field, at, row, ty, tx, force)


@inlined
def _spread_plane(field: Any, at: int, row: int, ty: Any, tx: Any, force: Any) -> None:
    for start, part in ((np.int64(at), force - force * ty), (at + row, force * ty)):
        store(field, start, load(field, start) + (part - part * tx))
        store(field, start + WIDTH, load(field, start + WIDTH) + part * tx)
