"""The affine start of a pair: the best few of all turns are fitted, and ranked by their local mutual information."""

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry.grid import mesh
from .affine import Motion, identity, moved
from .alignment import align
from .likelihood import Likelihood
from .local_correlation import LocalCorrelation
from .moments import Moments
from .pair import COARSEST, Pair, View
from .turns import ranked_turns

FITTED = {2: 4, 3: 6}
"""Turns that go on to be fitted. A head looks alike under 2 turns in 2D and 4 in 3D, and each may take two places."""
CLEARLY_BETTER = 1.1
"""Times the information, for a turn by more than 45 degrees. A symmetric shape ties with its turned self."""
ROUGH = 3.0
"""In nats: the tolerance of these fits, which the deformation goes on from."""
LOCAL = LocalCorrelation()
ALIKE = 0.46
"""Of `Moments.likeness`. Two organs reach 0.42, mostly by their outlines, and one organ in two people 0.5 and more."""


def find_start(pair: Pair, motion: Motion, likelihood: Likelihood) -> Float[Tensor, "1 d+1 d+1"]:
    """The matrix from target positions to source positions."""
    view = pair.view(COARSEST[pair.grid.dim])
    return _best(view, fit_affine(view, _guesses(pair), motion, likelihood), 1)


def refine_start(
    pair: Pair, matrix: Tensor, motion: Motion, likelihood: Likelihood, guesses: Tensor | None
) -> Float[Tensor, "1 d+1 d+1"]:
    """The best at twice the resolution, of `matrix` and of rigid fits, which a change of shape misleads less."""
    coarse, fine = (pair.view(k * COARSEST[pair.grid.dim]) for k in (1, 2))
    rigid = _best(coarse, fit_affine(coarse, _guesses(pair) if guesses is None else guesses, "rigid", likelihood), 3)
    return _best(fine, fit_affine(fine, torch.cat([matrix, rigid]), motion, likelihood), 1)


def decoys(pair: Pair, start: Float[Tensor, "1 d+1 d+1"]) -> Float[Tensor, "n d+1 d+1"]:
    """The best fits from turns far from `start`, which show what chance can do."""
    guesses = ranked_turns(pair)
    guesses = guesses[_far(guesses, start)][: FITTED[pair.grid.dim]]
    coarse, fine = (pair.view(k * COARSEST[pair.grid.dim]) for k in (1, 2))
    fits = fit_affine(fine, fit_affine(coarse, guesses, "rigid"), "affine")
    return torch.where(_far(fits, start)[:, None, None], fits, guesses)


def fit_affine(
    view: View, starts: Float[Tensor, "n d+1 d+1"], motion: Motion, likelihood: Likelihood = LOCAL
) -> Float[Tensor, "n d+1 d+1"]:
    points = moved(starts, view.positions, starts.shape[-1] - 1)
    return align(view.overlap(points), starts, motion, likelihood, ROUGH)


def moments_under(view: View, matrices: Float[Tensor, "n d+1 d+1"]) -> Moments:
    return view.moments(moved(matrices, view.positions, matrices.shape[-1] - 1))


def affine_likeness(pair: Pair, matrix: Float[Tensor, "1 d+1 d+1"]) -> float:
    """The mean over the two coarsest levels."""
    return sum(moments_under(pair.view(k * COARSEST[pair.grid.dim]), matrix).likeness for k in (1, 2)) / 2


def _guesses(pair: Pair) -> Tensor:
    return torch.cat([identity(pair.grid.dim, pair.source), ranked_turns(pair)[: FITTED[pair.grid.dim]]])


def _best(view: View, matrices: Tensor, count: int) -> Tensor:
    """At most `count`, no two of which have ended in one optimum. Any that have become mirror images come last."""
    dim, level = matrices.shape[-1] - 1, view.images.level
    handicap = torch.where(_far(matrices, identity(dim, matrices)), CLEARLY_BETTER, 1.0)
    scores = (moments_under(view, matrices).information / handicap).masked_fill(torch.linalg.det(matrices) <= 0, -1)
    ranked = matrices[scores.argsort(descending=True)]
    corners = moved(ranked, mesh([x[[0, -1]] for x in level.axes], ranked), dim).flatten(1)
    same = (corners[:, None] - corners).abs().amax(2) < max(level.step)
    return ranked[~same.tril(-1).any(1)][:count]


def _far(matrices: Tensor, other: Tensor) -> Tensor:
    """Whether each turns by more than 45 degrees from the other, which shows in the trace."""
    dim = other.shape[-1] - 1
    between = matrices[:, :dim, :dim] @ torch.linalg.inv(other[:, :dim, :dim])
    size = (between.square().sum((1, 2)) / dim).sqrt()
    return between.diagonal(dim1=1, dim2=2).sum(1) < size * (dim - 2 + 2**0.5)
