"""The cohort's mean-shape image: the mean of all subjects, carried back through their registrations."""

from collections.abc import Sequence
from functools import reduce

import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry.gaps import filled
from ..geometry.grid import per_axis
from ..geometry.pyramid import Level
from ..parallel import in_order
from ..registration.cauchy import OUTLYING
from ..registration.spline_velocity import SplineVelocity
from .space import Scale, observe
from .stack import ImageStack

OUTSIDE = 1e-3
"""The weight of a subject beyond its own border, whose values go on there: they count if nothing else does."""


def unwarped_mean(
    stack: ImageStack,
    scale: Scale,
    unknowns: Float[Tensor, "n size"],
    subjects: Sequence[int],
    strides: Sequence[int],
    around: tuple[Tensor, float] | None = None,
) -> Float[Tensor, "*grid"]:
    """Of the standardised `subjects`, each where it has data. It is worked out at every `strides`-th voxel.

    Given the last template and the residual variance `around` it, this is a step towards the most likely template
    under Cauchy residuals. That keeps edges sharp where a minority of subjects has other anatomy.
    """
    grid, size = scale.level.grid, scale.transform.size
    level = Level.strided(grid, [(0, n - 1) for n in grid.shape], strides, [(s - 1) / 3 for s in strides])
    transform = SplineVelocity(scale.transform.basis, level.axes, scale.transform.flows)
    last = 0.0 if around is None else level.reduce(around[0])

    def summed(moves: Tensor, images: Tensor, weight: Tensor) -> Tensor:
        images, weight = unwarp(level, images, weight, transform.inverse(moves))
        if around is not None:
            weight /= (images - last).square_().mul_(1 / (OUTLYING**2 * around[1])).add_(1)
        return torch.stack([images.mul_(weight).sum(0), weight.sum(0)])

    batches = stack.batches(subjects)
    tasks = ((unknowns[batch, :size], *observe(level, stack, batch)) for batch in batches)
    sums = reduce(Tensor.add_, in_order(summed, tasks, len(batches), unknowns))
    mean = filled(torch.where(sums[1] > 1e-9, sums[0] / sums[1], torch.nan))
    return mean if level.shape == grid.shape else level.at_voxels(mean)


def unwarp(level: Level, images: Tensor, weight: Tensor, points: Float[Tensor, "n d *points"]) -> tuple[Tensor, Tensor]:
    """Images that lie at the points of `level`, with their weights, read at other positions."""
    grid = level.grid
    beyond = (points - per_axis(grid.extent, points) / 2).abs_().sub_(per_axis(grid.period, points) / 2).amax(1)
    inside = beyond.le_(0).clamp_min_(OUTSIDE)
    if bool((weight < 1).any()):
        # A point without data holds no usable value, so the weighted image and the weight are read apart.
        weight, images = (level.sampled(x)(points) for x in (weight.expand_as(images), images * weight))
        return images / weight.clamp_min(0.1), inside.mul_(weight * (weight > 0.5))
    return level.sampled(images)(points), inside


def complete_images(stack: ImageStack, subjects: Sequence[int]) -> Float[Tensor, "n *grid"]:
    """The standardised images with their gaps filled, to serve as references."""
    images = stack.standardise(stack.raw(subjects), subjects)
    return torch.stack([filled(image) for image in images]) if any(stack.partial[i] for i in subjects) else images
