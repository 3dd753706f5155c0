"""Aligns a batch of images rigidly or affinely: a search for the start, and then a fit from there."""

import math
from itertools import combinations, product

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry.grid import mesh
from ..parallel import in_order
from ..solvers.cholesky import BlockCholesky
from ..solvers.descent import minimise
from ..solvers.lbfgs import Lbfgs
from .affine import Affine, Motion, identity, moved
from .likelihood import Likelihood
from .prior import DiagonalPrior
from .problem import Images, Problem
from .squared_differences import unexplained

TURNS = (15, -15, 30, -30, 45, -45)
"""In degrees. A fit reaches about half this spacing on either side."""
CLEARLY_BETTER = 0.8
"""Another start must leave less than this share of what the identity does, since ties are likelier to be wrong."""
ITERATIONS = 50


def search(images: Images) -> Float[Tensor, "n d+1 d+1"]:
    """The best of a few turns, with and without the centres of mass aligned."""
    dim, count = images.level.grid.dim, len(images.target)
    points = mesh(images.level.axes, images.target)
    turns = [identity(dim, points)]
    for (i, j), degrees in product(combinations(range(dim), 2), TURNS):
        turn = identity(dim, points)
        turn[:, i, i] = turn[:, j, j] = math.cos(math.radians(degrees))
        turn[:, i, j], turn[:, j, i] = -math.sin(math.radians(degrees)), math.sin(math.radians(degrees))
        turns.append(turn)
    middle = points.flatten(1).mean(1).expand(count, dim)
    sources = images.source(points.expand(count, *points.shape))
    anchors = (middle, middle), (_centroids(sources, points), _centroids(images.target, points))
    guesses = torch.stack([turn.repeat(count, 1, 1) for _ in anchors for turn in turns])
    for guess, ((to, origin), turn) in zip(guesses, product(anchors, turns), strict=True):
        guess[:, :dim, dim] = to - origin @ turn[0, :dim, :dim].T

    def left_by(guess: Tensor) -> Tensor:
        warped = images.source(moved(guess, points, dim))
        return unexplained(warped, images.target, images.weight)

    left = torch.stack(list(in_order(left_by, zip(guesses), len(guesses), points)))
    left[0] *= CLEARLY_BETTER
    return guesses.take_along_dim(left.argmin(0).view(1, -1, 1, 1), 0)[0]


def align(
    images: Images, start: Float[Tensor, "n d+1 d+1"], motion: Motion, likelihood: Likelihood, tolerance: float = 0.01
) -> Float[Tensor, "n d+1 d+1"]:
    """The most probable matrices, from target positions to source positions, to within `tolerance` nats."""
    transform = Affine(images.level.grid, images.level.axes, start, motion)
    still = start.new_zeros(len(start), transform.size)
    likelihood = likelihood.fitted(images.compare(transform(still).points), 0.0)
    problem = Problem(images, transform, likelihood, DiagonalPrior(transform.sd))
    state = problem(still)
    units = torch.eye(transform.size).to(still)[:, None].expand(-1, *still.shape)
    hessians = torch.stack([state.curvature(unit) for unit in units], 1).double()
    hessians.diagonal(dim1=1, dim2=2).mul_(1.001)  # against rounding
    direction = Lbfgs(BlockCholesky(hessians, still).solve, transform.size)
    return transform.expand(minimise(problem, state, direction, tolerance, ITERATIONS, patience=1).at.point)[0]


def _centroids(images: Float[Tensor, "n *points"], points: Tensor) -> Float[Tensor, "n d"]:
    """Of what differs from each image's border, so that the background may be dark or bright."""
    faces = [images.select(axis, end).flatten(1) for axis in range(1, images.dim()) for end in (0, -1)]
    mass = (images.flatten(1) - torch.cat(faces, 1).median(1, keepdim=True).values).abs() + 1e-20
    return mass / mass.sum(1, keepdim=True) @ points.flatten(1).T
