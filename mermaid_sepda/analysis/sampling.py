"""New subjects from a fitted model."""

from dataclasses import replace
from typing import Any

import torch

from ..dynamics.sampler import Draws, simulate
from ..errors import InputError
from ..estimation.fit import FittedModel
from ..geometry.arrays import same_kind
from ..geometry.spline import Spline
from .subjects import atlas_of

LEARNED_TOLERANCE = 0.1
"""In voxels, for the maps of learned noise: far below the error of the registrations that it was learned from."""


def sample(fit: FittedModel, count: int, seed: int | None, appearance: bool, **options: Any) -> Draws:
    options = {"kernel": fit.kernel} | ({} if fit.rank is None else {"tolerance": LEARNED_TOLERANCE}) | options
    drawn = simulate(fit.template, fit.noise, fit.momentum, fit.grid.spacing, count, seed, **options)
    return with_appearance(fit, drawn, options.get("first", 0)) if appearance else drawn


def with_appearance(fit: FittedModel, drawn: Draws, first: int) -> Draws:
    """Each image gets a subject's gain and offset, and a texture that is deformed with it."""
    atlas, appearance, grid = atlas_of(fit), fit.appearance, fit.grid
    if appearance is None or drawn.seed is None:
        raise InputError("appearance needs draws from a seed, not from given increments.")
    images, maps, template = (torch.as_tensor(x) for x in (drawn.images, drawn.maps, fit.template))
    inside = template if atlas.mask is None else template[atlas.mask > 0]
    images = (images - float(inside.mean())) / float(inside.std())
    for i, (image, points) in enumerate(zip(images, maps, strict=True), first):
        (mean, deviation), texture = appearance.draw(grid, drawn.seed, i)
        texture = Spline(atlas.on_template(texture[None])[0].to(image))(grid.to_index(points)[None])[0]
        image.add_(texture).mul_(float(deviation)).add_(float(mean))
    return replace(drawn, images=same_kind(images, drawn.images))
