"""The inverse of a map, by Newton's method at each point."""

import torch
from jaxtyping import Float
from torch import Tensor

from .jacobian import stretch_gradient
from .spline import Spline

TOLERANCE = 2e-3
"""In voxels: a hundred times what float32 resolves across an image."""
MOST_STEPS = 40
"""Points take two or three, and those in a strong squeeze some ten."""
CHUNK = 2**18
"""Points at a time, which keeps the work in the processor's cache."""


def preimages(displacement: Float[Tensor, "d *grid"], points: Float[Tensor, "d ..."]) -> Float[Tensor, "d ..."]:
    """The x with x + displacement(x) = `points`, all in voxel indices. Past the border the displacement is constant."""
    spline = Spline(displacement, len(displacement))
    return torch.cat([_solved(spline, part) for part in points.flatten(1).split(CHUNK, 1)], 1).view_as(points)


def _solved(spline: Spline, goals: Float[Tensor, "d n"]) -> Tensor:
    """A step that does not bring its point nearer is halved."""
    dim, found = len(goals), goals.clone()
    index, step = torch.arange(goals.shape[1], device=goals.device), torch.zeros_like(goals)
    at, distance = goals, torch.full_like(goals[0], torch.inf)
    for _ in range(MOST_STEPS):
        trial = at - step
        values, slopes = spline.value_and_gradient(trial.expand(dim, -1, -1))
        miss = values + trial - goals
        size = miss.square().sum(0)
        nearer = size < distance
        at, distance = torch.where(nearer, trial, at), torch.minimum(size, distance)
        step = torch.where(nearer, _newton(slopes, miss), step / 2)
        found[:, index] = at
        (left,) = (distance > TOLERANCE**2).nonzero().T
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
