"""Checks of a coarse fit that need no ground truth: whether the images correspond, and whether the match is unique."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from .affine import moved
from .continuation import STEPS_A_ROUND, begin, enter, resolutions
from .matern import Matern
from .pair import Pair
from .search import ALIKE, affine_likeness, decoys, fit_affine, moments_under
from .stage import Run, Stage
from .stationary import Cosines
from .windows import weighted_quantile

DISTINCT = 1.9
"""Times the score of the best wrong turn. Unrelated images reach 1.5, and neighbouring tissue sections 2.3 and more."""
ROUND_TRIP = 0.05
"""In units: twice the largest among pairs of different people's hippocampi."""
MOST_STRETCH = 3.0
"""Of the affine part along any direction. Only a fit that has lost its way shrinks or enlarges so much."""
ROUGH = 0.09
"""The tolerance of the backward fit, which is needed only to a fraction of a coarse cell."""


@dataclass(frozen=True)
class Checks:
    """`likeness` runs from 0 to 1. `round_trip` is in units, and across the edges: along them any slide is as good."""

    likeness: float
    corresponds: bool
    round_trip: float
    stretch: float

    @property
    def failure(self) -> str | None:
        if not self.corresponds:
            return (
                f"The images do not correspond: the best alignment accounts for {self.likeness:.0%} of their local "
                "structure, and other turns do about as well. Check that both show the same anatomy."
            )
        if self.stretch > MOST_STRETCH:
            return f"The alignment changes lengths {self.stretch:.1f}-fold: check the voxel sizes, or give a start."
        if self.round_trip > ROUND_TRIP:
            return (
                f"The backward registration disagrees by {self.round_trip:.0%} of the image's side, so the match is "
                "not unique: mask what only one image shows, or give a start."
            )
        return None


def check(pair: Pair, stage: Stage) -> Checks:
    first, affine = resolutions(pair)[0], stage.deformation.affine
    coarse, finer = pair.view(first), pair.view(2 * first)
    matrix = affine.start if affine.motion == "affine" else fit_affine(coarse, affine.start, "affine")
    likeness = (2 * affine_likeness(pair, matrix) + finer.moments(stage.points(finer)).likeness) / 3

    modes, swapped = Cosines(pair.grid, rigid=not stage.deformation.count), pair.swapped
    undone = replace(affine, start=torch.linalg.inv(affine.start))
    if affine.motion == "none":  # One coarse level alone could not reach as far as the forward fit has.
        undone = replace(affine, start=torch.linalg.inv(matrix), motion="affine")
    backward = begin(swapped, undone, modes, stage.likelihood, Matern.bending(modes))
    backward = enter(swapped, backward, first).solved(Run(tolerance=ROUGH), 1, STEPS_A_ROUND)[0]
    moments = coarse.moments(points := stage.points(coarse))
    edges = swapped.view(first).images.source.value_and_gradient(coarse.positions[None])[1][0]
    across = ((returned(points[0], backward) - coarse.positions) * edges).sum(0)
    squares, strength = moments.windows.sum(torch.stack([across.square(), edges.square().sum(0)]))
    median = weighted_quantile((squares / strength.clamp_min(1e-12)).sqrt()[None], moments.structure, 0.5)

    stretches = torch.linalg.svdvals((affine.start if affine.motion == "none" else stage.matrix[None])[0, :-1, :-1])
    stretch = 1.0 if affine.motion == "none" else float(stretches.log().abs().max().exp())
    return Checks(
        likeness, likeness > ALIKE or (stretch < MOST_STRETCH and _stands_out(pair, matrix)), float(median), stretch
    )


def returned(points: Float[Tensor, "d *points"], backward: Stage) -> Float[Tensor, "d *points"]:
    """Where the `backward` map sends these `points` of the source."""
    dim, matrix = len(points), backward.matrix
    rest = backward.state.warp.points[0] - moved(matrix, backward.view.positions, dim)
    return backward.images.level.sampled(rest)(points.expand(dim, *points.shape)) + moved(matrix, points, dim)


def _stands_out(pair: Pair, matrix: Tensor) -> bool:
    """Faint texture corresponds if it matches far better than at any wrong turn, by two scores that chance
    lifts in different ways."""
    matrices, first = torch.cat([matrix, decoys(pair, matrix)]), resolutions(pair)[0]
    coarse, fine = (moments_under(pair.view(k * first), matrices) for k in (2, 4))
    return all(bool(x[0] > DISTINCT * x[1:].max()) for x in (coarse.information, fine.correlation))
