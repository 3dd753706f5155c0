"""New subjects from a fitted model."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..dynamics.inputs import as_seed, positive, whole
from ..dynamics.paths import SeededPaths
from ..dynamics.sampler import Draws, simulate
from ..errors import InputError
from ..estimation.carrying import uncarried
from ..estimation.fit import FittedModel
from ..geometry.arrays import same_kind
from ..geometry.spline import Spline
from ..noise.base import Noise
from ..noise.fields import FieldNoise
from .cohort import CohortEffects
from .subjects import atlas_of

LEARNED_TOLERANCE = 0.1
"""In voxels, for the maps of learned noise: far below the error of the registrations that it was learned from."""


def sample(fit: FittedModel, count: int, seed: int | None, covariates: Any, appearance: bool, **options: Any) -> Draws:
    options = {"kernel": fit.kernel} | ({} if fit.rank is None else {"tolerance": LEARNED_TOLERANCE}) | options
    arguments = fit.momentum, fit.grid.spacing, count, seed
    if fit.change is not None and (covariates is not None or appearance):
        raise InputError("A longitudinal fit draws the template's change over time. For a person, use forecast.")
    if fit.change is not None:
        drawn = simulate(fit.template, _noise_over(fit, options.get("time", 1.0)), *arguments, **options)
    elif covariates is None and fit.covariates is None:
        drawn = simulate(fit.template, fit.noise, *arguments, **options)
    else:
        drawn = _with_covariates(CohortEffects(fit), count, seed, covariates, **options)
    return with_appearance(fit, drawn, options.get("first", 0)) if appearance else drawn


def _noise_over(fit: FittedModel, time: float) -> Noise:
    """People's own rates add variance as the square of the time, and noise only in proportion to it."""
    assert fit.change is not None
    if positive(time, "time") == 1:
        return fit.noise
    basis, (rate, brownian, _) = atlas_of(fit).basis, fit.change.variances.T
    return FieldNoise(
        basis.vectors(fit.change.modes, basis.at_knots), (rate * time + brownian).sqrt(), box=basis.bounds
    )


def _with_covariates(
    cohort: CohortEffects, count: int, seed: int | None, covariates: Any, first: int = 0, steps: int = 8, **options: Any
) -> Draws:
    """The fixed effects act as further fields, whose increments are the covariates."""
    fit, basis, count, first = cohort.fit, cohort.atlas.basis, whole(count, "count"), whole(first, "first", 0)
    seed, indices = as_seed(seed), range(first, first + count)
    if covariates is None:
        rows = [np.random.default_rng([seed, i, 1]).integers(len(cohort.velocities)) for i in indices]
        design = cohort.regression.design[np.array(rows).tolist()]
    else:
        design = cohort.design(covariates, count)
    model = replace(cohort.atlas.drift, noise=fit.noise, time=options.get("time", 1.0))
    random = SeededPaths(model, seed, whole(steps, "steps", 1, 4096), indices).draw(seed, indices)
    fixed = design[:, None, 1:].expand(-1, steps, -1) / steps
    effects = (cohort.coefficients + cohort.regression.coefficients(cohort.shrinkage))[1:]
    fields = uncarried(cohort.atlas.drift, basis, -basis.vectors(effects, basis.at_knots))[0]
    noise, increments = (
        fit.noise + FieldNoise(fields, box=basis.bounds),
        torch.cat([random * cohort.spread(design)[:, None, None], fixed], 2),
    )
    return replace(
        simulate(fit.template, noise, fit.momentum, fit.grid.spacing, increments=increments, **options), seed=seed
    )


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
