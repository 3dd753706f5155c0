"""A search over all turns and all shifts.

Edges are compared by their directions alone (normalised gradient fields: Haber and Modersitzki, 2006), which neither
another contrast nor unmatched tissue disturbs. For each turn, one Fourier transform scores every shift.
"""

import math
from functools import cache
from itertools import combinations, permutations, product

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from scipy.fft import next_fast_len
from torch import Tensor

from ..geometry.grid import mesh, per_axis
from .affine import generators, identity
from .pair import Pair, View

PITCH = {2: 15, 3: 36}
"""In degrees, between turns: 24 of them in 2D and some 300 in 3D."""
CELLS = {2: 48, 3: 14}
"""Along the longest side. Half a pitch then moves a point at half the radius by a cell or two."""
PADDING = 1.25
"""Of the correlation, which then finds shifts of up to 5/8 of the side."""
FAINT_EDGE = 0.3
"""Of the mean squared gradient. Edges count alike once they are stronger."""
BATCH = 32
"""Turns at a time, which keeps the work in the processor's cache."""


@cache
def turns(dim: int) -> NDArray[np.float64]:
    """Rotation matrices: each turn by right angles, times a lattice of the small turns that are nearest to it."""
    square = [np.eye(dim)[list(p)] * s for p in permutations(range(dim)) for s in product((1, -1), repeat=dim)]
    right = np.array([x for x in square if np.linalg.det(x) > 0])
    axes = generators("rigid", np.zeros(dim))[dim:, :dim, :dim]
    angles = np.radians(PITCH[dim]) * np.array(list(product(range(-3, 4), repeat=len(axes))))
    small = torch.matrix_exp(torch.from_numpy(np.tensordot(angles, axes, 1))).numpy()
    nearest = np.einsum("rij,sij->sr", right, small).round(6).argmax(1) == 0
    return np.asarray((right[:, None] @ small[nearest & (abs(angles).max(1) < math.pi / 3)]).reshape(-1, dim, dim))


def ranked_turns(pair: Pair) -> Float[Tensor, "turns d+1 d+1"]:
    """For each turn the matrix with the best shift, from the best turn down."""
    grid, like, dim, cells = pair.grid, pair.source, pair.grid.dim, CELLS[pair.grid.dim]
    step, size = max(grid.period) / cells, [next_fast_len(round(PADDING * cells), real=True)] * dim
    centre = like.new_tensor(grid.extent) / 2
    around = mesh([(np.arange(cells) - (cells - 1) / 2) * step] * dim, like)
    spins = torch.from_numpy(turns(dim)).to(like)
    fixed = torch.fft.rfftn(_directions(pair.swapped.view(cells), around, torch.eye(dim).to(like)[None]), size).conj()
    scores, places = [], []
    for batch in spins.split(BATCH):
        moving = torch.fft.rfftn(_directions(pair.view(cells), around, batch), size)
        score, place = torch.fft.irfftn(moving.mul_(fixed).sum(1), size).flatten(1).max(1)
        scores.append(score)
        places.append(place)
    lags = torch.stack(torch.unravel_index(torch.cat(places), size), 1)
    shifts = ((lags + size[0] // 2) % size[0] - size[0] // 2).to(like) * step
    matrices = identity(dim, like).repeat(len(spins), 1, 1)
    matrices[:, :dim, :dim] = spins
    matrices[:, :dim, dim] = centre + (spins @ (shifts - centre)[..., None])[..., 0]
    return matrices[torch.cat(scores).argsort(descending=True)]


def _directions(view: View, around: Tensor, spins: Float[Tensor, "n d d"]) -> Float[Tensor, "n c *cells"]:
    """Of the turned source's gradient g: the traceless part of g g^T / (|g|^2 + its mean), flattened isometrically."""
    level, dim = view.images.level, len(around)
    points = (spins @ around.flatten(1)).unflatten(-1, around.shape[1:]) + per_axis(level.grid.extent, around) / 2
    slopes = (spins.mT @ view.images.source.value_and_gradient(points)[1].flatten(2)).view_as(points)
    slopes *= view.covered(points)[:, None]
    squares = slopes.square().sum(1, keepdim=True)
    slopes *= (squares + FAINT_EDGE * squares.mean() + 1e-20).rsqrt()
    diagonal = slopes.square()
    across = [2**0.5 * slopes[:, i] * slopes[:, j] for i, j in combinations(range(dim), 2)]
    along = [(diagonal[:, :k].sum(1) - k * diagonal[:, k]) / (k * k + k) ** 0.5 for k in range(1, dim)]
    return torch.stack(across + along, 1)
