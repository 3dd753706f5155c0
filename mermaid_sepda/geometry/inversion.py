"""The inverse of a map, by Newton's method at each point."""

from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..parallel import in_order
from .fields import squared_length
from .grid import mesh
from .jacobian import stretch_gradient
from .spline import Spline

TOLERANCE = 2e-3
"""In voxels: a hundred times what float32 resolves across an image."""
NEAR = 0.04
"""In voxels. So short a step lands within the tolerance wherever the map's slopes change by under 2 across a voxel."""
MOST_STEPS = 40
"""Points take one to three, and those in a strong squeeze some ten."""
STRIDE = 3
"""In voxels, of the lattice whose preimages start those of many points."""
CHUNK = 2**16
"""Points at a time, which keeps the work in the processor's cache."""


def preimages(displacement: Float[Tensor, "d *grid"], points: Float[Tensor, "d ..."]) -> Float[Tensor, "d ..."]:
    """The x with x + displacement(x) = `points`, all in voxel indices. Past the border the displacement is constant."""
    dim, shape, goals = len(displacement), displacement.shape[1:], points.flatten(1)
    spline, guess = Spline(displacement, dim), None
    lattice = mesh([np.arange(0.0, n + STRIDE - 1, STRIDE) for n in shape], goals)
    if goals.shape[1] > 4 * lattice[0].numel():
        back = _solved(spline, None, lattice.flatten(1)).view_as(lattice) - lattice
        guess = Spline(back, dim, [0.0] * dim, [STRIDE] * dim)
    parts = goals.split(CHUNK, 1)
    return torch.cat(list(in_order(partial(_solved, spline, guess), zip(parts), len(parts), goals)), 1).view_as(points)


def _solved(spline: Spline, guess: Spline | None, goals: Float[Tensor, "d n"]) -> Tensor:
    """A step that does not bring its point nearer is halved."""
    dim, found = len(goals), goals.clone()
    index, step = torch.arange(goals.shape[1], device=goals.device), torch.zeros_like(goals)
    at = goals if guess is None else goals + guess(goals.expand(dim, -1, -1))
    distance = torch.full_like(goals[0], torch.inf)
    for _ in range(MOST_STEPS):
        trial = at - step
        values, slopes = spline.value_and_gradient(trial.expand(dim, -1, -1))
        miss = values + trial - goals
        size = squared_length(miss, 0)
        nearer = size < distance
        at, distance = torch.where(nearer, trial, at), torch.minimum(size, distance)
        step = torch.where(nearer, _newton(slopes, miss), step / 2)
        landed = nearer & (squared_length(step, 0) < NEAR**2)
        found.index_copy_(1, index, torch.addcmul(at, step, landed.to(step), value=-1))
        (left,) = ((distance > TOLERANCE**2) & ~landed).nonzero().T
        if not len(left):
            break
        index, at, step, goals, distance = (x.index_select(-1, left) for x in (index, at, step, goals, distance))
    return found


def _newton(slopes: Float[Tensor, "d d n"], miss: Tensor) -> Tensor:
    """(I + slopes)^-1 miss by Cramer's rule, which is far quicker than a batch of small factorisations."""
    columns = slopes.unbind(1)
    cofactors = stretch_gradient([column.view(*column.shape, *[1] * (len(miss) - 1)) for column in columns])
    adjugate = torch.stack(cofactors).flatten(2)
    determinant = (adjugate[0] * columns[0]).sum(0) + adjugate[0, 0]
    return (adjugate * miss).sum(1) / determinant.clamp_min(0.05)
