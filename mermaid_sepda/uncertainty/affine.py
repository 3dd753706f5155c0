"""A first guess at the affine part: the best of a few turns, with and without the centres of mass aligned."""

import math
from itertools import combinations, product

import torch
from jaxtyping import Float
from torch import Tensor

from .deformation import transform
from .pair import Pair

TURNS = (15, -15, 30, -30, 45, -45)  # degrees
CLEARLY_BETTER = 0.8


def identity(dim: int, like: Tensor) -> Float[Tensor, "d 1+d"]:
    """The affine map that moves nothing."""
    return torch.eye(dim + 1).to(like)[1:]


def as_rows(square: Float[Tensor, "d+1 d+1"]) -> Float[Tensor, "d 1+d"]:
    """From a matrix that acts on (position, 1) to a shift followed by the matrix's columns."""
    return square[:-1].roll(1, 1)


def as_square(rows: Float[Tensor, "d 1+d"]) -> Float[Tensor, "d+1 d+1"]:
    """The reverse of `as_rows`."""
    return torch.cat([rows.roll(-1, 1), torch.eye(len(rows) + 1).to(rows)[-1:]])


def first_guess(pair: Pair) -> Float[Tensor, "d 1+d"]:
    """The identity, unless another guess leaves clearly less of the target unexplained."""
    dim, points = pair.grid.dim, pair.positions
    still = identity(dim, points)
    turns = [still[:, 1:]]
    for (i, j), degrees in product(combinations(range(dim), 2), TURNS):
        turn = still[:, 1:].clone()
        turn[i, i] = turn[j, j] = math.cos(math.radians(degrees))
        turn[i, j], turn[j, i] = -math.sin(math.radians(degrees)), math.sin(math.radians(degrees))
        turns.append(turn)
    middle = points.flatten(1).mean(1, keepdim=True)
    anchors = [(middle, middle), (_centroid(pair.source, points), _centroid(pair.target, points))]
    guesses = [torch.cat([to - turn @ origin, turn], 1) for (to, origin), turn in product(anchors, turns)]
    residuals = (pair.residual(transform(guess, points)) for guess in guesses)
    left = torch.stack([r.values.square().sum() for r in residuals])
    return guesses[int(left.argmin())] if left.min() < CLEARLY_BETTER * left[0] else still


def _centroid(image: Tensor, points: Tensor) -> Float[Tensor, "d 1"]:
    """Of what differs from the image's border, so that the background may be dark or bright."""
    border = torch.cat([image.select(axis, end).flatten() for axis in range(image.dim()) for end in (0, -1)])
    mass = (image - border.median()).abs().flatten() + torch.finfo(image.dtype).tiny
    return (points.flatten(1) @ (mass / mass.sum()))[:, None]
