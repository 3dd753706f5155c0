"""Regular layouts of noise centres, in units where the image's longest side is 1."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from .base import MAX_PROFILES


def square_lattice(
    pitch: float, extent: Sequence[float] = (1.0, 1.0), margin: float | None = None
) -> NDArray[np.float64]:
    """A centred square or cubic lattice in a box of sides `extent`, at least `margin` (half a pitch) inside it."""
    room = _room(pitch, extent, margin)
    counts = np.floor(room / pitch + 1e-9).astype(int) + 1
    return _within_limit((np.indices(counts).reshape(len(counts), -1).T - (counts - 1) / 2) * pitch, extent, pitch)


def hexagonal_lattice(
    pitch: float, extent: Sequence[float] = (1.0, 1.0), margin: float | None = None
) -> NDArray[np.float64]:
    """As `square_lattice`, close-packed: neighbours are `pitch` apart, 6 of them in 2D and 12 in 3D."""
    room = _room(pitch, extent, margin)
    dim, root3 = len(room), math.sqrt(3)
    reach = np.ceil(room / pitch).astype(int) + 1
    *layers, row, column = np.indices(2 * reach + 1).reshape(dim, -1) - reach[:, None]
    shifted = layers[0] % 2 if layers else 0
    planar = [(row + shifted / 3) * root3 / 2, column + (row + shifted) % 2 / 2]
    points = np.stack([*[layer * math.sqrt(2 / 3) for layer in layers], *planar], 1) * pitch
    return _within_limit(points[(abs(points) <= room / 2 + 1e-9).all(1)], extent, pitch)


def _room(pitch: float, extent: Sequence[float], margin: float | None) -> NDArray[np.float64]:
    if not 0 < pitch < math.inf:
        raise InputError(f"pitch must be positive, not {pitch}.")
    if len(extent) not in (2, 3) or not all(0 < side < math.inf for side in extent):
        raise InputError(f"extent must be 2 or 3 positive side lengths, not {extent}.")
    room = np.clip(np.asarray(extent, float) - (pitch if margin is None else 2 * margin), 0, None)
    if np.prod(room / pitch + 1) > 8 * MAX_PROFILES:
        raise InputError(f"pitch {pitch} gives more than the limit of {MAX_PROFILES} profiles.")
    return room


def _within_limit(offsets: NDArray[np.float64], extent: Sequence[float], pitch: float) -> NDArray[np.float64]:
    if len(offsets) > MAX_PROFILES:
        raise InputError(f"pitch {pitch} gives {len(offsets)} profiles, past the limit of {MAX_PROFILES}.")
    return offsets + np.asarray(extent) / 2
